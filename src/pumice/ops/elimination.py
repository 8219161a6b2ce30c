"""Gaussian elimination with partial pivoting, and what follows from it."""

import math
from typing import NamedTuple

from pumice.core import dtypes
from pumice.core.dtypes import INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.value import Value, broadcast_to, elementwise, full
from pumice.ops import complex_functions
from pumice.ops.arithmetic import absolute, convert, equal, log, maximum, sign, where
from pumice.ops.complex import Complex, Tensor, as_dtype, by_parts
from pumice.ops.exponents import exponent_of, largest_part, ldexp, power_of_two
from pumice.ops.extrema import argmax
from pumice.ops.indexing import gather, positions
from pumice.ops.matrices import (
    COLUMNS,
    ROWS,
    WIDTH,
    Matrices,
    Panel,
    choose,
    diagonal,
    grid,
    is_zero,
    panels,
    pick,
    product,
    quotient,
    real_part,
    reshaped,
    resized,
    stacked,
    sweep,
)
from pumice.ops.shaping import concat, slice_axis, squeeze
from pumice.ops.substitution import solve_lower, solve_upper


class Factors(NamedTuple):
    """Of [batch, rows, columns]."""

    packed: Matrices
    """U, and below the diagonal L, whose own diagonal is all ones."""
    order: Value
    """As a column, the row of the matrix that each row of `L @ U` is."""
    parity: Value
    """1 or -1, as [batch, 1, 1]."""


def lu(x: Matrices, steps: Size) -> Factors:
    """`steps` is the lesser of the rows and the columns. A zero pivot is left in U."""
    _, height, width = x.shape
    if steps <= WIDTH:
        return _eliminate(x, 0, steps, height)
    count, spare = panels(steps)

    def step(number: Value, x: Matrices, order: Value, parity: Value) -> Factors:
        panel = Panel(number)
        own = _eliminate(panel.of(x, COLUMNS), panel.start, WIDTH, height)
        x = _reordered(x, own.order)
        top = solve_lower(panel.of(own.packed, ROWS), panel.of(x, ROWS), unit=True)
        right = panel.between(x, top, x - product(own.packed, top), ROWS)
        packed = panel.between(x, own.packed, right, COLUMNS)
        return Factors(packed, _reordered(order, own.order), parity * own.parity)

    packed, order, parity = sweep(count, _start(resized(x, height + spare, width + spare)), step)
    return Factors(resized(packed, height, width), resized(order, height, 1), parity)


def _start(x: Matrices) -> Factors:
    batch, height, _ = x.shape
    return Factors(x, broadcast_to(grid(x)[0], (batch, height, 1)), full((batch, 1, 1), 1, INT32))


def _reordered(x: Matrices, order: Value) -> Matrices:
    places = [positions(x.shape[0], 0, 2), squeeze(order, [COLUMNS])]
    return by_parts(lambda part: gather(part, places), x)


def _eliminate(x: Matrices, start: Value | int, steps: Size, height: Size) -> Factors:
    """The diagonal of `x` begins in row `start`. Rows from `height` on are padding."""
    rows, columns = grid(x)

    def step(k: Value, x: Matrices, order: Value, parity: Value) -> Factors:
        row, column = k + start, pick(x, COLUMNS, k)
        merits = where((rows >= row) & (rows < height), _merit(column), -1)
        best = maximum(convert(argmax(merits, ROWS), INT32), row)
        swap = where(equal(rows, row), best, where(equal(rows, best), row, rows))
        top, pivot = _reordered(x, best), _reordered(column, best)
        column, x = _reordered(column, swap), _reordered(x, swap)
        factors = choose(is_zero(pivot), column, quotient(column, pivot))
        below = choose(equal(columns, k), factors, x - factors * top)
        packed = choose((rows > row) & (columns >= k), below, x)
        return Factors(packed, _reordered(order, swap), where(equal(best, row), parity, -parity))

    return Factors(*sweep(steps, _start(x), step))


def _merit(x: Tensor) -> Value:
    """LAPACK's measure of a pivot."""
    return absolute(x.real) + absolute(x.imag) if isinstance(x, Complex) else absolute(x)


def solve(a: Matrices, b: Matrices) -> tuple[Matrices, Matrices]:
    """The solutions, and the pivots as a column. Eliminating in `[a b]` also applies L to `b`."""
    _, size, width = b.shape
    packed = lu(by_parts(lambda *parts: concat(parts, COLUMNS), a, b), size).packed
    upper = resized(packed, size, size)
    right = by_parts(lambda part: slice_axis(part, COLUMNS, size, size + width), packed)
    return solve_upper(upper, right), diagonal(upper)


def _split(x: Matrices) -> tuple[Matrices, Value]:
    """A fraction near 1, and an exponent of two."""
    exponent = exponent_of(largest_part(x))
    return x * power_of_two(-exponent, real_part(x).dtype), exponent


def _split_determinant(x: Matrices) -> tuple[Matrices, Value]:
    """As `_split`. A plain product of the pivots could leave the range on its way."""
    batch, size = x.shape[:-2], x.shape[-1]
    packed, _, parity = lu(stacked(x), size)
    fractions, exponents = _split(diagonal(packed))

    def step(k: Value, total: Matrices, exponent: Value) -> list[Matrices]:
        total, carry = _split(total * pick(fractions, ROWS, k))
        return [total, exponent + carry + pick(exponents, ROWS, k)]

    first = [as_dtype(parity, x.dtype), full(parity.shape, 0, INT32)]
    total, exponent = sweep(size, first, step)
    return reshaped(total + 0.0, batch), reshaped(exponent, batch)  # -0 + 0 is 0


def determinant(x: Matrices) -> Matrices:
    """Of each matrix in the last two axes."""
    is_inexact = isinstance(x, Complex) or dtypes.is_float(x.dtype)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not is_inexact:
        raise ShapeError(f"{x.dtype} {describe(x.shape)} holds no square matrices of floats")
    dtype = real_part(x).dtype
    if real_part(x).is_empty:
        return as_dtype(full(x.shape[:-2], 1, dtype), x.dtype)
    wide = by_parts(lambda part: convert(part, dtypes.working(dtype)), x)
    fraction, exponent = _split_determinant(wide)
    return by_parts(lambda part: convert(ldexp(part, exponent), dtype), fraction)


def log_determinant(x: Matrices) -> tuple[Matrices, Value]:
    """The sign, and the logarithm of the absolute value. `x` is not empty."""
    fraction, exponent = _split_determinant(x)
    is_complex = isinstance(fraction, Complex)
    length = elementwise("hypot", *fraction.parts) if is_complex else absolute(fraction)
    logarithm = log(length) + convert(exponent, length.dtype) * math.log(2)
    return (complex_functions.sign(fraction) if is_complex else sign(fraction)), logarithm
