"""Triangular systems, by substitution. An inverted block would be quicker, but less stable."""

from functools import partial

from pumice.graph.value import Value
from pumice.ops.complex.tensor import by_parts
from pumice.ops.complex.vjps import closed_form
from pumice.ops.linalg.matrices import (
    COLUMNS,
    ROWS,
    WIDTH,
    Matrices,
    Panel,
    adjoint,
    choose,
    diagonal,
    grid,
    iterate,
    lower,
    matmul,
    panels,
    pick,
    quotient,
    resized,
)
from pumice.ops.shaping import flip


def _solution_vjp(
    g: Matrices, x: Matrices, a: Matrices, b: Matrices, *, unit: bool = False
) -> list[Matrices]:
    of_b = solve_upper(adjoint(a), g, unit=unit)
    return [-lower(matmul(of_b, adjoint(x)), on_diagonal=0 if unit else 1), of_b]


@closed_form(_solution_vjp)
def solve_lower(a: Matrices, b: Matrices, *, unit: bool = False) -> Matrices:
    """What lies above the diagonal of `a` is ignored, and with `unit` the diagonal too."""
    _, size, width = b.shape
    if size <= WIDTH:
        return _substitute(a, b, unit)
    count, spare = panels(size)
    a, b = resized(a, size + spare, size + spare), resized(b, size + spare, width)

    def step(number: Value, x: Matrices) -> list[Matrices]:
        panel = Panel(number)
        columns = panel.of(a, COLUMNS)
        solved = _substitute(panel.of(columns, ROWS), panel.of(x, ROWS), unit)
        return [panel.between(x, solved, x - matmul(columns, solved), ROWS)]

    return resized(iterate(count, [b], step)[0], size, width)


def solve_upper(a: Matrices, b: Matrices, *, unit: bool = False) -> Matrices:
    upside_down = partial(by_parts, partial(flip, axis=ROWS))
    turned = by_parts(partial(flip, axis=COLUMNS), upside_down(a))
    return upside_down(solve_lower(turned, upside_down(b), unit=unit))


def over_adjoint(x: Matrices, upper: Matrices) -> Matrices:
    """`x` times the inverse of the adjoint of an upper triangle."""
    return adjoint(solve_upper(upper, adjoint(x)))


def _substitute(a: Matrices, b: Matrices, unit: bool) -> Matrices:
    """A finished row stays undivided until the end, so that a step has one case fewer."""
    rows, pivots = grid(b)[0], diagonal(a)

    def step(k: Value, x: Matrices) -> list[Matrices]:
        solved = pick(x, ROWS, k) if unit else quotient(pick(x, ROWS, k), pick(pivots, ROWS, k))
        return [choose(rows > k, x - pick(a, COLUMNS, k) * solved, x)]

    (x,) = iterate(b.shape[ROWS], [b], step)
    return x if unit else quotient(x, pivots)
