"""The pixels around each pixel, as tensors of the graph."""

from collections.abc import Callable

from pumice import ops
from pumice.graph import primitives as p
from pumice.graph.loops import repeat
from pumice.graph.value import Value, apply, identity
from pumice.image.arguments import Pair
from pumice.image.images import Axes
from pumice.ops.borders import Border, extend

LONGEST_LINE = 4095
"""For a filter that goes down and then across."""
LONGEST_SQUARE = 255
"""For the side of any other."""
_MOST_AT_ONCE = 25


def framed(x: Value, axes: Axes, window: Pair, border: Border | None, fill: float = 0) -> Value:
    """With room for a window on each pixel. An even one reaches further up and left."""
    widths = axes.padding(x.ndim, [(side // 2, (side - 1) // 2) for side in window])
    return ops.pad(x, widths, fill) if border is None else extend(x, widths, border)


def windows(x: Value, axes: Axes, window: Pair) -> Value:
    """Each that fits into `x`, along two new last axes."""
    return apply(p.Window(axes.space, window, (1, 1), (1, 1)), x)


def folded(function: str, term: Callable[..., Value], *tensors: Value) -> Value:
    """Reduces `term(*tensors)` over its last two axes, which are a window's.

    A large one goes row by row: `cpu` stores each term, and a GPU must not run one kernel for long.
    """
    terms = term(*tensors)
    *shape, rows, columns = terms.shape
    if rows * columns <= _MOST_AT_ONCE:
        return ops.reduce(function, terms, [-2, -1], keepdims=False)

    def step(number: Value, totals: list[Value]) -> tuple[list[Value], list[Value]]:
        row = term(*(ops.gather(x, [ops.reshape(number, (1,))], x.ndim - 2) for x in tensors))
        part = ops.reduce(function, row, [-2, -1], keepdims=False)
        return [ops.elementwise(function, totals[0], part)], []

    nothing = ops.full(tuple(shape), identity(function, terms.dtype), terms.dtype)
    return repeat(rows, [nothing], step)[0][0]


def pooled(function: str, x: Value, axes: Axes, window: Pair) -> Value:
    """Reduces each window that fits into `x`, down and then across."""
    for line in ((window[0], 1), (1, window[1])):
        x = ops.reduce(function, windows(x, axes, line), [-2, -1], keepdims=False)
    return x
