"""Convolutions over [batch, channels, *space], with any number of spatial axes."""

import math
from typing import Any

from pumice import ops
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy.tape import Dims
from pumice.core.errors import InputError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.checks import fixed
from pumice.nn.init import Initializer, around_zero, parameter
from pumice.nn.modules import Module

Sizes = int | tuple[int, ...]


def _conv(
    x: Value, weight: Value, bias: Value | None, *, layer: Any, sliding: ops.Sliding, groups: int
) -> Value:
    result: Value = layer(
        ops.reshape(x, (x.shape[0], int(x.shape[1]), *x.shape[2:])), fixed(weight), sliding, groups
    )
    return result if bias is None else result + ops.expand_dims(fixed(bias), range(1, x.ndim - 1))


class _Convolution(Module):
    weight: Array
    bias: Array | None

    def _set(self, kernel_size: Any, stride: Any, dilation: Any, groups: Any, *ends: Any) -> Dims:
        """Returns the window."""
        rank = len(kernel_size) if hasattr(kernel_size, "__len__") else 2
        self.groups = checks.count(self, "groups", groups)
        if any(checks.count(self, "channels", channels) % self.groups for channels in ends):
            raise InputError(
                f"{type(self).__name__}: {groups} groups do not divide {ends} channels"
            )
        checks.count(self, "the length of kernel_size", rank)
        self.stride = checks.counts(self, "stride", stride, rank)
        self.dilation = checks.counts(self, "dilation", dilation, rank)
        return checks.counts(self, "kernel_size", kernel_size, rank)

    def _apply(self, layer: Any, x: Any, channels: int, padding: Any) -> Array:
        x, window = checks.floats(self, x, self.weight), self.weight.shape[2:]
        checks.require_shape(self, x, "batch", channels, *["size"] * len(window))
        sliding = ops.Sliding(window, self.stride, self.dilation, padding)
        static = {"layer": layer, "sliding": sliding, "groups": self.groups}
        return record(_conv, x, self.weight, self.bias, name=type(self).__name__, **static)


class Conv(_Convolution):
    """An int for `kernel_size` means two spatial axes, and a tuple as many as it has sizes.

    With `padding="same"`, a size of n becomes `ceil(n / stride)`, and any odd zero goes last.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Initializer | None = None,
    ) -> None:
        window = self._set(kernel_size, stride, dilation, groups, inputs, outputs)
        if isinstance(padding, str):
            checks.choice(self, "padding", padding, ["same"])
            spans = [(n - 1) * d for n, d in zip(window, self.dilation, strict=True)]
            self.padding = tuple((span // 2, span - span // 2) for span in spans)
        else:
            widths = checks.counts(self, "padding", padding, len(window), 0)
            self.padding = tuple((width, width) for width in widths)
        usual = around_zero(inputs // groups * math.prod(window))
        self.weight = parameter(init or usual, outputs, inputs // groups, *window)
        self.bias = parameter(usual, outputs) if bias else None

    def forward(self, x: Any) -> Array:
        return self._apply(ops.conv, x, self.weight.shape[1] * self.groups, self.padding)


class ConvTranspose(_Convolution):
    """The transpose of `Conv`. `output_padding` lengthens the result at its end."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel_size: Sizes,
        *,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        init: Initializer | None = None,
    ) -> None:
        window = self._set(kernel_size, stride, dilation, groups, inputs, outputs)
        cuts = checks.counts(self, "padding", padding, len(window), 0)
        extras = checks.counts(self, "output_padding", output_padding, len(window), 0)
        self.padding = tuple((cut, cut - extra) for cut, extra in zip(cuts, extras, strict=True))
        usual = around_zero(outputs // groups * math.prod(window))
        self.weight = parameter(init or usual, inputs, outputs // groups, *window)
        self.bias = parameter(usual, outputs) if bias else None

    def forward(self, x: Any) -> Array:
        return self._apply(ops.conv_transpose, x, self.weight.shape[0], self.padding)
