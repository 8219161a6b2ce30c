"""Operators that repeat, move or mask elements by their position."""

from pumice import ops
from pumice.core import dtypes
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import describe
from pumice.graph.host import host_number, host_sizes
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value, borders, masks, rearranging


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return rearranging.tile(x, host_sizes(repeats))


def _is_channel_major(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"mode must be DCR or CRD, not {mode!r}")
    return mode == "CRD"


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return rearranging.depth_to_space(x, blocksize, channel_major=_is_channel_major(mode))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    return rearranging.space_to_depth(x, blocksize, channel_major=_is_channel_major(mode))


@operator("Trilu", since=14)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return masks.triangle(x, 0 if k is None else k, upper=bool(upper))


@operator("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    if x.ndim != 2:
        raise ShapeError(f"a tensor of shape {describe(x.shape)} is not a matrix")
    return masks.eye(x.shape[0], x.shape[1], x.dtype if dtype is None else dtype_of(dtype), k)


@operator("OneHot", since=11)
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    return _one_hot(indices, depth, values, axis, from_end=True)


@operator("OneHot", since=9, until=10)
def one_hot_from_start(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    """Before opset 11, a negative index is out of range."""
    return _one_hot(indices, depth, values, axis, from_end=False)


def _one_hot(indices: Value, depth: Value, values: Value, axis: int, *, from_end: bool) -> Value:
    if values.shape != (2,):
        raise ShapeError(f"values must be [off, on], not of shape {describe(values.shape)}")
    (count,) = [int(host_number(depth))] if dtypes.is_float(depth.dtype) else host_sizes(depth)
    off, on = (ops.reshape(ops.slice_axis(values, 0, i, i + 1), ()) for i in (0, 1))
    return ops.where(masks.one_hot(indices, count, axis, from_end=from_end), on, off)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Value, shape: Value, *, axes: Ints | None = None) -> Value:
    axes, lengths = axes or range(x.ndim), host_sizes(shape)
    if len(ops.normalize_axes(axes, x.ndim)) != len(lengths) or any(n < 0 for n in lengths):
        raise ShapeError(f"cannot bring axes {list(axes)} to the sizes {describe(lengths)}")
    wanted = list(x.shape)
    for axis, length in zip(axes, lengths, strict=True):
        wanted[axis] = length
    return borders.center_crop_or_pad(x, wanted)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("one of batch_axis and time_axis must be 0, and the other 1")
    return rearranging.reverse_sequences(x, lengths, batch_first=batch_axis == 0)
