"""Cholesky's factorisation."""

import math

from pumice.graph.value import Value
from pumice.ops.arithmetic import equal, sqrt, where
from pumice.ops.complex.vjps import closed_form
from pumice.ops.indexing import arange
from pumice.ops.linalg.matrices import (
    COLUMNS,
    ROWS,
    WIDTH,
    Matrices,
    Panel,
    adjoint,
    choose,
    grid,
    iterate,
    lower,
    matmul,
    panels,
    pick,
    quotient,
    real_part,
    resized,
)
from pumice.ops.linalg.triangular import over_adjoint, solve_upper


def _vjp(g: Matrices, factor: Matrices, x: Matrices) -> list[Matrices]:
    upper = adjoint(factor)
    inner = lower(matmul(upper, g), on_diagonal=0.5)
    half = over_adjoint(solve_upper(upper, inner), upper)
    return [lower(half + adjoint(half), on_diagonal=0.5)]


@closed_form(_vjp)
def cholesky(x: Matrices) -> Matrices:
    """The lower factor, from the lower triangle of [batch, size, size].

    Its diagonal ends in NaN where a matrix is not positive definite.
    """
    size, (rows, columns) = x.shape[ROWS], grid(x)
    if size <= WIDTH:
        return choose(rows >= columns, _factor(x, 0), 0)
    count, spare = panels(size)

    def step(number: Value, x: Matrices) -> list[Matrices]:
        panel = Panel(number)
        own = _factor(panel.of(x, COLUMNS), panel.start)
        return [panel.between(x, own, x - matmul(own, adjoint(own)), COLUMNS)]

    (x,) = iterate(count, [resized(x, size + spare, size + spare)], step)
    return choose(rows >= columns, resized(x, size, size), 0)


def _factor(x: Matrices, start: Value | int) -> Matrices:
    """The diagonal of `x` begins in row `start`. What lies above it means nothing afterwards."""
    width, (rows, columns) = x.shape[COLUMNS], grid(x)

    def step(k: Value, x: Matrices) -> list[Matrices]:
        column = pick(x, COLUMNS, k)
        square = real_part(pick(column, ROWS, k + start))
        root = sqrt(where(square > 0, square, math.nan))
        column = choose(equal(rows, k + start), root, quotient(column, root))
        updated = x - column * adjoint(pick(column, ROWS, arange(width) + start))
        return [choose(columns < k, x, choose(equal(columns, k), column, updated))]

    return iterate(width, [x], step)[0]
