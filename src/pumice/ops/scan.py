"""Scans: cumulative sums and products."""

from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, identity
from pumice.ops.shaping import flip, normalize_axis, pad


def scan(
    function: str, x: Value, axis: int, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """With `exclusive`, an element is not part of its own total."""
    axis = normalize_axis(axis, x.ndim)
    if reverse:
        return flip(scan(function, flip(x, axis), axis, exclusive=exclusive), axis)
    if exclusive:
        widths = [(1, -1) if other == axis else (0, 0) for other in range(x.ndim)]
        x = pad(x, widths, identity(function, x.dtype))
    return apply(p.Scan(function, axis), x)
