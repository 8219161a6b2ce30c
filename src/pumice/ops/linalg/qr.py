"""Householder's QR factorisation, with LAPACK's signs.

Each reflection is `I - tau v v*`. Those of one panel act together as `I - V T V*`.
"""

from pumice.core.dtypes import INT32
from pumice.core.sizes import Size
from pumice.graph.value import Value, constant, elementwise, permute
from pumice.ops.arithmetic import equal, maximum, sqrt, where
from pumice.ops.complex.tensor import Complex, as_dtype, by_parts
from pumice.ops.complex.vjps import closed_form
from pumice.ops.indexing import gather, positions
from pumice.ops.linalg.lu import solve
from pumice.ops.linalg.matrices import (
    COLUMNS,
    ROWS,
    WIDTH,
    Matrices,
    Panel,
    adjoint,
    choose,
    conjugate,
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
    summed,
    upper,
)
from pumice.ops.linalg.scaling import exponent_of, largest_part, power_of_two, squared_length
from pumice.ops.linalg.triangular import over_adjoint, solve_lower
from pumice.ops.reduction import reduce


def _vjp(
    of_q: Matrices, of_r: Matrices, q: Matrices, r: Matrices, x: Matrices, steps: Size, inner: Size
) -> list[Matrices]:
    """The signs of the diagonal of R count as constants. They jump where a column is clear."""
    _, height, width = x.shape
    if inner > steps:
        q, (of_q, of_rest) = resized(q, height, steps), split(of_q, COLUMNS, steps)
        of_q += _completion_vjp(of_rest, q)
    r, of_r = resized(r, steps, width), upper(resized(of_r, steps, width))
    overlaps = matmul(adjoint(q), of_q)
    turn = overlaps - matmul(of_r, adjoint(r))
    moved = matmul(q, lower(turn - adjoint(turn), on_diagonal=0.5))
    if height > steps:
        moved += of_q - matmul(q, overlaps)
    moved = over_adjoint(moved, resized(r, steps, steps))
    return [matmul(q, of_r) + resized(moved, height, width)]


def _completion_vjp(g: Matrices, q: Matrices) -> Matrices:
    """The gradient of the first columns of Q, from that of the others, which follow from them.

    With `Y = q - I` and its top square K, the whole Q is `I + Y inverse(K*) Y*`. K is singular
    where a column was clear, and there the other columns jump.
    """
    steps = q.shape[COLUMNS]
    y = q - identity(q, steps)
    top, bottom = split(y, ROWS, steps)
    z, w = solve(adjoint(top), adjoint(bottom))[0], adjoint(solve(top, matmul(adjoint(y), g))[0])
    found = matmul(g, adjoint(z)) + joined(-matmul(z, w), w, ROWS)
    is_unused = reduce("minimum", is_zero(g), [ROWS, COLUMNS])
    return choose(is_unused & ~is_zero(found), 0, found)


@closed_form(_vjp)
def qr(x: Matrices, steps: Size, inner: Size) -> tuple[Matrices, Matrices]:
    """Q with `inner` columns, and R. `steps` is the lesser of the rows and the columns of `x`."""
    _, height, width = x.shape
    if steps <= WIDTH:
        x, vectors, weights = _reflect(x, 0, steps)
        q = _reflected(identity(x, inner), vectors, adjoint(weights))
        return q, upper(resized(x, inner, width))
    count, spare = panels(steps)

    def factor(number: Value, x: Matrices) -> list[Matrices]:
        panel = Panel(number)
        own, vectors, weights = _reflect(panel.of(x, COLUMNS), panel.start, WIDTH)
        right = choose(grid(x)[0] < panel.start, x, _reflected(x, vectors, weights))
        return [panel.between(x, own, right, COLUMNS), vectors, weights]

    x, *stacks = iterate(count, [resized(x, height + spare, width + spare)], factor)

    def gather_q(number: Value, q: Matrices) -> list[Matrices]:
        last = constant(count - 1, INT32) - number
        vectors, weights = (by_parts(lambda part: gather(part, [last]), x) for x in stacks)
        return [_reflected(q, vectors, adjoint(weights))]

    (q,) = iterate(count, [identity(x, inner)], gather_q)
    return resized(q, height, inner), upper(resized(x, inner, width))


def _reflected(x: Matrices, vectors: Matrices, weights: Matrices) -> Matrices:
    return x - matmul(vectors, matmul(weights, matmul(adjoint(vectors), x)))


def _reflect(x: Matrices, start: Value | int, steps: Size) -> tuple[Matrices, Matrices, Matrices]:
    """`x` with R on and above the diagonal that begins in row `start`; V; and the adjoint of T."""
    (batch, height, _), (rows, columns) = x.shape, grid(x)

    def step(k: Value, x: Matrices) -> list[Matrices]:
        row = k + start
        vector, tau, top = _reflection(pick(x, COLUMNS, k), row)
        overlaps = summed(conjugate(vector) * x, [ROWS])
        updated = x - vector * (conjugate(tau) * overlaps)
        changed = choose(equal(columns, k), choose(equal(rows, row), top, vector), updated)
        return [choose((rows >= row) & (columns >= k), changed, x), reshaped(tau, (batch, 1))]

    x, taus = iterate(steps, [x], step)
    taus = conjugate(by_parts(lambda part: permute(part, (1, 0, 2)), taus))
    below = rows - positions(steps, COLUMNS, 3) - start
    ones = as_dtype(equal(below, 0), real_part(x).dtype)
    vectors = choose(below > 0, resized(x, height, steps), ones)
    # The inverse of T* is the lower triangle of V* V with 1 / tau* on its diagonal. Each row is
    # multiplied by its tau*, which may be 0.
    system = taus * matmul(adjoint(vectors), vectors)
    return x, vectors, solve_lower(system, choose(equal(*grid(system)), taus, 0), unit=True)


def _reflection(column: Matrices, row: Value) -> tuple[Matrices, Matrices, Value]:
    """The v and tau that clear `column` below `row`, and the real number that they leave there."""
    rows, head = grid(column)[0], pick(column, ROWS, row)
    peak = reduce("maximum", where(rows > row, largest_part(column), 0), [ROWS])
    exponent = exponent_of(maximum(peak, largest_part(head)))
    shrink = power_of_two(-exponent, peak.dtype)
    scaled, alpha = column * shrink, head * shrink
    length = sqrt(reduce("add", where(rows >= row, squared_length(scaled), 0), [ROWS]))
    beta = -elementwise("copysign", length, real_part(alpha))
    is_clear = equal(peak, 0) & equal(head.imag, 0) if isinstance(head, Complex) else equal(peak, 0)
    gap = choose(is_clear, 1, alpha - beta)
    ones = as_dtype(equal(rows, row), peak.dtype)
    return (
        choose(rows > row, quotient(scaled, gap), ones),
        choose(is_clear, 0, quotient(gap, -beta)),
        where(is_clear, real_part(head), beta * power_of_two(exponent, peak.dtype)),
    )
