"""Layers that shrink or enlarge the spatial axes of [batch, channels, *space].

An int stands for all of those axes.
"""

from fractions import Fraction
from typing import Any

from pumice import ops
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy.tape import Dims
from pumice.core.errors import InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.convolution import Sizes
from pumice.nn.modules import Module
from pumice.ops.shaping import move_axis
from pumice.ops.vision import filters, resizing

_FILTERS = {"nearest": None, "linear": filters.Triangle(), "cubic": filters.Cubic()}


def _spatial(layer: Module, given: Any) -> Array:
    checks.require_shape(
        layer, x := checks.floats(layer, given), "batch", "channels", "size", "..."
    )
    if 0 in x.shape[2:]:
        raise ShapeError(f"{type(layer).__name__}: a shape of {list(x.shape)} has no places")
    return x


def _hashable(sizes: Any) -> Any:
    return tuple(sizes) if isinstance(sizes, list) else sizes


class _Pool(Module):
    def __init__(
        self,
        kernel_size: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.padding = _hashable(kernel_size), _hashable(padding)
        self.stride = self.kernel_size if stride is None else _hashable(stride)
        self.ceil_mode = bool(ceil_mode)

    def _sliding(self, x: Array) -> ops.Sliding:
        rank = x.ndim - 2
        window = checks.counts(self, "kernel_size", self.kernel_size, rank)
        widths = checks.counts(self, "padding", self.padding, rank, 0)
        if any(2 * width > extent for width, extent in zip(widths, window, strict=True)):
            raise InputError(f"{type(self).__name__}: the padding is over half of the window")
        strides = checks.counts(self, "stride", self.stride, rank)
        padding = tuple((width, width) for width in widths)
        return ops.Sliding(window, strides, (1,) * rank, padding, self.ceil_mode)


class MaxPool(_Pool):
    """`stride` is the window's size unless it is given."""

    def forward(self, x: Any) -> Array:
        x = _spatial(self, x)
        return record(ops.max_pool, x, sliding=self._sliding(x), name="MaxPool")


class AvgPool(_Pool):
    """`stride` is the window's size unless it is given. The padding counts as zeros."""

    def forward(self, x: Any) -> Array:
        sliding = self._sliding(x := _spatial(self, x))
        return record(ops.average_pool, x, sliding=sliding, count_padding=True, name="AvgPool")


def _adaptive(x: Value, *, lengths: Dims) -> Value:
    whole = [axis for axis, length in enumerate(lengths, 2) if length == 1]
    x = ops.mean(x, whole) if whole else x
    for axis, length in enumerate(lengths, 2):
        if length > 1:
            size, bins = x.shape[axis], ops.positions(length, 0, 2)
            places = ops.positions(size, 1, 2) * length
            is_in = (places + length > bins * size) & (places < (bins + 1) * size)
            taken = ops.where(is_in, ops.expand_dims(move_axis(x, axis, -1), [-2]), 0)
            counts = ops.reduce("add", ops.convert(is_in, x.dtype), [1], keepdims=False)
            x = move_axis(ops.reduce("add", taken, [-1], keepdims=False) / counts, -1, axis)
    return x


class AdaptiveAvgPool(Module):
    """The means of `size` bins that cover each axis. With 1, the mean of the whole image."""

    def __init__(self, size: Sizes = 1) -> None:
        self.size = _hashable(size)

    def forward(self, x: Any) -> Array:
        lengths = checks.counts(self, "size", self.size, (x := _spatial(self, x)).ndim - 2)
        return record(_adaptive, x, lengths=lengths, name="AdaptiveAvgPool")


def _upsample(x: Value, *, scales: Any, lengths: Any, mode: str, corners: bool) -> Value:
    axes = {}
    for i, size in enumerate(x.shape[2:]):
        new, old = (lengths[i], size) if lengths else scales[i].as_integer_ratio()
        length: Size = new if lengths else size * new // old
        placement: resizing.Alignment = "corners" if corners else "edges"
        scale = resizing.Scale(length, size) if corners else resizing.Scale(new, old)
        axes[2 + i] = resizing.Resampling(length, scale, placement if _FILTERS[mode] else "starts")
    if kernel := _FILTERS[mode]:
        return resizing.resize(x, axes, kernel)
    return resizing.resize_nearest(x, axes, "floor")


class Upsample(Module):
    """By `scale`, or to `size`. `mode` is "nearest", "linear" or "cubic"."""

    def __init__(
        self,
        scale: float | tuple[float, ...] | None = None,
        *,
        size: Sizes | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        if (scale is None) == (size is None):
            raise InputError("Upsample takes either a scale or a size")
        if align_corners and mode == "nearest":
            raise InputError("Upsample: align_corners needs a mode that interpolates")
        self.scale, self.size = _hashable(scale), _hashable(size)
        self.mode, self.align_corners = checks.choice(self, "mode", mode, _FILTERS), align_corners

    def forward(self, x: Any) -> Array:
        rank, scales, lengths = (x := _spatial(self, x)).ndim - 2, None, None
        if self.scale is None:
            lengths = checks.counts(self, "size", self.size, rank)
        else:
            given = self.scale if isinstance(self.scale, tuple) else (self.scale,) * rank
            numbers = (checks.real(self, "scale", number) for number in given)
            scales = tuple(Fraction(number).limit_denominator(1 << 12) for number in numbers)
            pairs = zip(scales, x.shape[2:], strict=False)
            sizes = [size * scale.numerator // scale.denominator for scale, size in pairs]
            if len(scales) != rank or 0 in sizes:
                raise ShapeError(f"Upsample: a scale of {self.scale} does not fit {list(x.shape)}")
        how: dict[str, Any] = {"mode": self.mode, "corners": bool(self.align_corners)}
        return record(_upsample, x, scales=scales, lengths=lengths, name="Upsample", **how)
