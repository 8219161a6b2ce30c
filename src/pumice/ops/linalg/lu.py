"""LU factorisation with partial pivoting, and the solver and determinant that use it."""

import math
from typing import NamedTuple

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, broadcast_to, elementwise, full
from pumice.ops.arithmetic import absolute, convert, equal, log, maximum, sign, where
from pumice.ops.complex import elementary
from pumice.ops.complex.tensor import AnyValue, Complex, as_dtype, by_parts
from pumice.ops.complex.vjps import closed_form
from pumice.ops.extrema import argmax
from pumice.ops.indexing import gather, positions, scatter
from pumice.ops.linalg.matmul import transpose
from pumice.ops.linalg.matrices import (
    COLUMNS,
    ROWS,
    WIDTH,
    Matrices,
    Panel,
    adjoint,
    choose,
    conjugate,
    diagonal,
    grid,
    identity,
    is_zero,
    iterate,
    joined,
    lower,
    matmul,
    panels,
    pick,
    quotient,
    real_part,
    reshaped,
    resized,
    split,
    stacked,
    summed,
    upper,
)
from pumice.ops.linalg.scaling import exponent_of, largest_part, ldexp, power_of_two
from pumice.ops.linalg.triangular import over_adjoint, solve_lower, solve_upper
from pumice.ops.shaping import squeeze


class Factors(NamedTuple):
    """Of [batch, rows, columns]."""

    packed: Matrices
    """U, and below the diagonal L, whose own diagonal is all ones."""
    order: Value
    """As a column, the row of the matrix that each row of `L @ U` is."""
    parity: Value
    """1 or -1, as [batch, 1, 1]."""


def _factors_vjp(g: Matrices, *values: Matrices) -> list[Matrices]:
    _, _, packed, order, _, x, steps = values
    if x.shape[ROWS] == steps:
        return [_restored(_wide_vjp(g, packed), order)]
    (top, bottom), (of_top, of_bottom) = (split(y, ROWS, steps) for y in (packed, g))
    of_bottom = over_adjoint(of_bottom, top)
    of_top = _wide_vjp(of_top - upper(matmul(adjoint(bottom), of_bottom)), top)
    return [_restored(joined(of_top, of_bottom, ROWS), order)]


def _wide_vjp(g: Matrices, packed: Matrices) -> Matrices:
    """The gradient of `L @ U`, which has no more rows than columns."""
    _, size, width = packed.shape
    square = resized(packed, size, size)
    left = adjoint(lower(square, on_diagonal=0) + identity(square, size))
    of_left = lower(resized(g, size, size), on_diagonal=0)
    inner = matmul(left, of_left) - matmul(upper(g), adjoint(upper(packed)))
    rows, columns = grid(square)
    divisors = choose((rows >= size - 1) & equal(rows, columns), 1, square)  # the last may be 0
    moved = over_adjoint(lower(inner, on_diagonal=0), divisors)
    return solve_upper(left, upper(g) + resized(moved, size, width), unit=True)


@closed_form(_factors_vjp)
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
        right = panel.between(x, top, x - matmul(own.packed, top), ROWS)
        packed = panel.between(x, own.packed, right, COLUMNS)
        return Factors(packed, _reordered(order, own.order), parity * own.parity)

    packed, order, parity = iterate(count, _start(resized(x, height + spare, width + spare)), step)
    return Factors(resized(packed, height, width), resized(order, height, 1), parity)


def _start(x: Matrices) -> Factors:
    batch, height, _ = x.shape
    return Factors(x, broadcast_to(grid(x)[0], (batch, height, 1)), full((batch, 1, 1), 1, INT32))


def _reordered(x: Matrices, order: Value) -> Matrices:
    places = [positions(x.shape[0], 0, 2), squeeze(order, [COLUMNS])]
    return by_parts(lambda part: gather(part, places), x)


def _restored(x: Matrices, order: Value) -> Matrices:
    """The reverse of `_reordered`."""
    places = [positions(x.shape[0], 0, 2), squeeze(order, [COLUMNS])]
    return by_parts(lambda part: scatter(full(x.shape, 0, part.dtype), places, part), x)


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

    return Factors(*iterate(steps, _start(x), step))


def _merit(x: AnyValue) -> Value:
    """LAPACK's measure of a pivot."""
    return absolute(x.real) + absolute(x.imag) if isinstance(x, Complex) else absolute(x)


def _solution_vjp(
    g: Matrices, _: Matrices, x: Matrices, pivots: Matrices, a: Matrices, b: Matrices
) -> list[Matrices]:
    of_b = solve(adjoint(a), g)[0]
    return [-matmul(of_b, adjoint(x)), of_b]


@closed_form(_solution_vjp)
def solve(a: Matrices, b: Matrices) -> tuple[Matrices, Matrices]:
    """The solutions, and the pivots as a column, which pass no gradient on.

    Eliminating in `[a b]` also applies L to `b`.
    """
    size = b.shape[ROWS]
    packed = lu(joined(a, b, COLUMNS), size).packed
    left, right = resized(packed, size, size), split(packed, COLUMNS, size)[1]
    return solve_upper(left, right), diagonal(left)


def _inverse(x: Matrices) -> Matrices:
    return solve(x, identity(x, x.shape[COLUMNS]))[0]


def _split(x: Matrices) -> tuple[Matrices, Value]:
    """A fraction near 1, and an exponent of two."""
    exponent = exponent_of(largest_part(x))
    return x * power_of_two(-exponent, real_part(x).dtype), exponent


def _split_product(pivots: Matrices, parity: Value) -> list[Matrices]:
    """As `_split`. A plain product of the pivots could leave the range on its way."""
    fractions, exponents = _split(pivots)

    def step(k: Value, total: Matrices, exponent: Value) -> list[Matrices]:
        total, carry = _split(total * pick(fractions, ROWS, k))
        return [total, exponent + carry + pick(exponents, ROWS, k)]

    first = [as_dtype(parity, pivots.dtype), full(parity.shape, 0, INT32)]
    return iterate(pivots.shape[ROWS], first, step)


def _split_determinant(x: Matrices) -> tuple[Matrices, Value]:
    batch, size = x.shape[:-2], x.shape[-1]
    packed, _, parity = lu(stacked(x), size)
    total, exponent = _split_product(diagonal(packed), parity)
    return reshaped(total + 0.0, batch), reshaped(exponent, batch)  # -0 + 0 is 0


def _cofactors_vjp(g: Matrices, _: Matrices, x: Matrices) -> list[Matrices]:
    """A determinant is linear in each row, so `g` replaces each in turn.

    The formula with the inverse is quicker, but its terms cancel as `x` nears a singular matrix.
    """
    batch, size = x.shape[:COLUMNS]
    is_swapped = equal(positions(size, 1, 4), positions(size, 2, 4))
    swapped = choose(is_swapped, *(reshaped(y, (batch, 1, size, size)) for y in (conjugate(g), x)))
    each = reshaped(_cofactors(stacked(swapped)), swapped.shape)
    return [conjugate(reshaped(summed(choose(is_swapped, 0, each), [1]), x.shape))]


@closed_form(_cofactors_vjp)
def _cofactors(x: Matrices) -> Matrices:
    """Of singular matrices too: the rows of U are divided only by pivots that are not 0."""
    packed, order, parity = lu(x, x.shape[ROWS])
    is_null = is_zero(diagonal(packed))
    pivots = choose(is_null, 1, diagonal(packed))
    (total, exponent), (fractions, exponents) = _split_product(pivots, parity), _split(pivots)
    others = by_parts(lambda part: ldexp(part, exponent - exponents), quotient(total, fractions))
    of_upper = _triangle_cofactors(quotient(packed, pivots), is_null) * others
    return _restored(solve_upper(by_parts(transpose, packed), of_upper, unit=True), order)


def _triangle_cofactors(x: Matrices, is_null: Value) -> Matrices:
    """Of an upper triangle with a diagonal of ones, but for zeros where `is_null`.

    Each step goes from a leading square to the next larger one, and divides by nothing.
    """
    rows, columns = grid(x)
    above = by_parts(transpose, choose(rows < columns, x, 0))

    def step(k: Value, found: Matrices, is_singular: Value) -> list[Matrices]:
        last = -matmul(pick(above, ROWS, k), found)
        last = choose(equal(columns, k) & ~is_singular, 1, last)
        is_cleared = pick(is_null, ROWS, k)
        return [
            choose(equal(rows, k), last, choose(is_cleared, 0, found)),
            is_singular | is_cleared,
        ]

    zeros = as_dtype(full(x.shape, False, BOOL), x.dtype)
    return iterate(x.shape[ROWS], [zeros, full((x.shape[0], 1, 1), False, BOOL)], step)[0]


def _scaled_each(matrices: Matrices, factors: Matrices, shape: Shape) -> Matrices:
    return reshaped(matrices * reshaped(factors, (matrices.shape[0], 1, 1)), shape)


def _determinant_vjp(g: Matrices, _: Matrices, x: Matrices) -> list[Matrices]:
    return [_scaled_each(conjugate(_cofactors(stacked(x))), g, x.shape)]


@closed_form(_determinant_vjp)
def _determinant(x: Matrices) -> Matrices:
    fraction, exponent = _split_determinant(x)
    return by_parts(lambda part: ldexp(part, exponent), fraction)


def determinant(x: Matrices) -> Matrices:
    """Of each matrix in the last two axes."""
    is_inexact = isinstance(x, Complex) or dtypes.is_float(x.dtype)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not is_inexact:
        raise ShapeError(f"{x.dtype} {describe(x.shape)} holds no square matrices of floats")
    dtype = real_part(x).dtype
    if real_part(x).is_empty:
        return as_dtype(full(x.shape[:-2], 1, dtype), x.dtype)
    wide = by_parts(lambda part: convert(part, dtypes.working(dtype)), x)
    return by_parts(lambda part: convert(part, dtype), _determinant(wide))


def _logarithm_vjp(
    of_sign: Matrices, g: Value, unit: Matrices, _: Value, x: Matrices
) -> list[Matrices]:
    factors = Complex(g, (of_sign * unit.conj()).imag) if isinstance(x, Complex) else g
    return [_scaled_each(adjoint(_inverse(stacked(x))), factors, x.shape)]


@closed_form(_logarithm_vjp)
def log_determinant(x: Matrices) -> tuple[Matrices, Value]:
    """The sign, and the logarithm of the absolute value. `x` is not empty."""
    fraction, exponent = _split_determinant(x)
    is_complex = isinstance(fraction, Complex)
    length = elementwise("hypot", *fraction.parts) if is_complex else absolute(fraction)
    logarithm = log(length) + convert(exponent, length.dtype) * math.log(2)
    return (elementary.sign(fraction) if is_complex else sign(fraction)), logarithm
