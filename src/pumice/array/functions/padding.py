"""`pad`. Axes are padded in order, so a later one decides the corners."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import axis_of
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise, reductions
from pumice.array.functions.checking import sizes_on_host
from pumice.array.functions.creation import asarray
from pumice.array.functions.grids import linspace
from pumice.array.functions.manipulation import along, broadcast_to, concat, moveaxis
from pumice.array.functions.statistics.quantiles import median
from pumice.core.errors import ArgumentError, InputError, ShapeError, UnsupportedError
from pumice.core.sizes import Size
from pumice.ops.borders import Border, extend
from pumice.ops.complex.tensor import AnyValue, by_parts

_Widths = Sequence[tuple[Size, Size]]
_STATISTICS: dict[str, Callable[..., Array]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": median,
}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("empty", "edge", "wrap")),
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def _filled(x: AnyValue, fill: AnyValue, widths: _Widths) -> AnyValue:
    return by_parts(lambda part, value: ops.pad(part, widths, value), x, fill)


def _extended(x: AnyValue, widths: _Widths, *, border: Border) -> AnyValue:
    return by_parts(lambda part: extend(part, widths, border), x)


def _as_pairs(what: str, x: Any, rank: int) -> Any:
    """[rank, before and after], of an array of either library."""
    if x.ndim > 2 or any(n not in (1, m) for n, m in zip(x.shape[::-1], (2, rank), strict=False)):
        raise ShapeError(f"pad: {what} of shape {x.shape} is no pair for each of {rank} axes")
    return np.broadcast_to(x, (rank, 2))


def _lengths(what: str, given: Any, rank: int) -> list[tuple[int, int]]:
    numbers = sizes_on_host("pad", given)
    if numbers.dtype.kind not in "iuO":
        raise ArgumentError(f"pad: {what} must be integers, not {numbers.dtype}")
    if (numbers < 0).any():
        raise InputError(f"pad: {what} cannot be {numbers.min()}")
    return [(before, after) for before, after in _as_pairs(what, numbers, rank).tolist()]


def _widths(given: Any, rank: int) -> list[tuple[int, int]]:
    if not isinstance(given, dict):
        return _lengths("pad_width", given, rank)
    named = {axis_of("pad", i, rank): _lengths("pad_width", x, 1)[0] for i, x in given.items()}
    return [named.get(axis, (0, 0)) for axis in range(rank)]


def _statistic(mode: str, x: Array, axis: int, length: int, is_after: bool) -> Array:
    part = x[
        along(axis, slice(max(x.shape[axis] - length, 0), None) if is_after else slice(length))
    ]
    if not length and mode in ("maximum", "minimum"):
        raise InputError(f"pad: a stat_length of 0 has no {mode}")
    function = _STATISTICS[mode]
    value = function(part, axis, keepdims=True)
    return astype(elementwise.round(value) if x.dtype.kind in "iu" else value, x.dtype, copy=False)


def _side(mode: str, x: Array, axis: int, width: int, is_after: bool, option: Any) -> Array:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if mode == "constant":
        return broadcast_to(astype(option, x.dtype, copy=False), shape)
    if mode in _STATISTICS:
        return broadcast_to(_statistic(mode, x, axis, option, is_after), shape)
    edge = x[along(axis, -is_after)]
    ramp = linspace(option, edge, width, endpoint=False, dtype=x.dtype, device=x.device)
    return moveaxis(ramp[::-1] if is_after else ramp, 0, axis)


@keeps_float64
def pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", **options: Any) -> Array:
    """Each mode takes its option of NumPy's, except `reflect_type="odd"`."""
    x = asarray(x)
    if callable(mode):
        raise UnsupportedError("pad: a mode cannot be a function")
    if mode not in _OPTIONS:
        raise InputError(f"pad: the mode is one of {', '.join(_OPTIONS)}, not {mode!r}")
    option = options.pop(_OPTIONS[mode] or "", None)
    if options:
        raise InputError(f"pad: mode {mode!r} takes no {' or '.join(options)}")
    if mode in ("reflect", "symmetric") and option not in (None, "even"):
        raise UnsupportedError(f"pad: reflect_type can only be 'even', not {option!r}")
    widths = _widths(pad_width, x.ndim)
    if mode not in ("constant", "empty") and not x.size:
        if any(pair != (0, 0) and not size for size, pair in zip(x.shape, widths, strict=True)):
            raise ShapeError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}")
        mode, option = "empty", None
    if mode in ("edge", "wrap", "reflect", "symmetric"):
        return record(_extended, x, widths, border=mode, name="pad")

    if mode in _STATISTICS:
        whole = [(size, size) for size in x.shape]
        pairs: Any = whole if option is None else _lengths("stat_length", option, x.ndim)
    else:
        values = asarray(
            0 if option is None else option, None if mode == "linear_ramp" else x.dtype
        )
        if mode != "linear_ramp" and not values.ndim:
            return record(_filled, x, values, widths, name="pad")
        pairs = _as_pairs(str(_OPTIONS[mode]), values, x.ndim)
    for axis, (before, after) in enumerate(widths):
        head = [_side(mode, x, axis, before, False, pairs[axis][0])] if before else []
        tail = [_side(mode, x, axis, after, True, pairs[axis][1])] if after else []
        x = concat([*head, x, *tail], axis)
    return x.copy()
