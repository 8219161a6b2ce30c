"""The norms. `weight` and `bias` scale and shift the result, unless `affine` is false."""

import math
from typing import Any

from pumice import ops
from pumice.array.core import views
from pumice.array.core.arguments import integers
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record, record_many
from pumice.core.errors import InputError, ShapeError
from pumice.core.sizes import product
from pumice.graph.custom_vjp import Values, stop_gradient, with_vjp
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.checks import fixed
from pumice.nn.init import constant, parameter
from pumice.nn.modules import Module


def _scaled(x: Value, weight: Value | None, bias: Value | None, trailing: int = 0) -> Value:
    """The parameters end `trailing` axes before the last of `x`."""

    def spread(vector: Value) -> Value:
        return ops.expand_dims(fixed(vector), range(-trailing, 0))

    x = x if weight is None else x * spread(weight)
    return x if bias is None else x + spread(bias)


class _Norm(Module):
    def __init__(self, shape: Any, epsilon: float, affine: bool, bias: bool = True) -> None:
        name = type(self).__name__
        self.shape = tuple(checks.count(self, "a size", n) for n in integers(name, shape))
        self.epsilon = checks.real(self, "epsilon", epsilon)
        self.weight = parameter(constant(1), *self.shape) if affine else None
        self.bias = parameter(constant(0), *self.shape) if affine and bias else None

    def _record(self, build: Any, x: Array, *more: Array, **static: Any) -> Array:
        static |= {"epsilon": float(self.epsilon), "name": type(self).__name__}
        return record(build, x, self.weight, self.bias, *more, **static)

    def _channels(self, given: Any) -> Array:
        x = checks.floats(self, given, self.weight)
        checks.require_shape(self, x, "batch", *self.shape, "...")
        return x

    def _over_last(self, build: Any, given: Any) -> Array:
        x = checks.floats(self, given, self.weight)
        checks.require_shape(self, x, "...", *self.shape)
        return self._record(build, x, axes=range(-len(self.shape), 0))


def _layer_norm(x: Value, *affine: Value | None, axes: range, epsilon: float) -> Value:
    return _scaled(ops.layer_norm(x, axes, epsilon)[0], affine[0], affine[1])


class LayerNorm(_Norm):
    """Over the last axes, which have `shape`."""

    def __init__(
        self, shape: Any, *, epsilon: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        super().__init__(shape, epsilon, affine, bias)

    def forward(self, x: Any) -> Array:
        return self._over_last(_layer_norm, x)


def _rms_norm(x: Value, weight: Value | None, _: None, *, axes: range, epsilon: float) -> Value:
    return _scaled(ops.rms_norm(x, axes, epsilon), weight, None)


class RMSNorm(_Norm):
    """Divides by the root of the mean square over the last axes, which have `shape`."""

    def __init__(self, shape: Any, *, epsilon: float = 1e-6, affine: bool = True) -> None:
        super().__init__(shape, epsilon, affine, bias=False)

    def forward(self, x: Any) -> Array:
        return self._over_last(_rms_norm, x)


def _group_norm(x: Value, *affine: Value | None, groups: int, epsilon: float) -> Value:
    return _scaled(ops.group_norm(x, groups, epsilon), affine[0], affine[1], x.ndim - 2)


class GroupNorm(_Norm):
    """Over each group of the channels of [batch, channels, ...], in each item of the batch."""

    def __init__(
        self, groups: int, channels: int, *, epsilon: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__(checks.count(self, "channels", channels), epsilon, affine)
        self.groups = checks.count(self, "groups", groups)
        if channels % groups:
            raise InputError(f"GroupNorm: {groups} groups do not divide {channels} channels")

    def forward(self, x: Any) -> Array:
        return self._record(_group_norm, self._channels(x), groups=self.groups)


def _by_batch(x: Value, *operands: Any, momentum: float, epsilon: float) -> tuple[Value, ...]:
    weight, bias, *running = operands
    axes = (0, *range(2, x.ndim))
    standard, average, factor = ops.layer_norm(x, axes, epsilon)
    centered, count = x - average, ops.constant(product(x.shape[i] for i in axes), x.dtype)
    variance = ops.mean(centered * centered, axes) * (count / (count - 1))
    moved = []
    for old, new in zip(running, (average, variance), strict=True):
        taken = ops.convert(stop_gradient(ops.squeeze(new, axes)), old.dtype)
        moved.append(fixed(old) * (1 - momentum) + taken * momentum)
    if weight is None or bias is None:
        return _scaled(standard, weight, bias, x.ndim - 2), *moved

    def vjp(seeds: Values, _: Values, now: Values) -> Values:
        """The sums that are the parameters' gradients serve that of `x` too, which saves a pass."""
        g, weight, standard, factor = seeds[0], now[1], now[3], now[4]
        of_weight, total = (ops.reduce("add", y, axes) for y in (g * standard, g))
        share = 1 / ops.constant(product(g.shape[i] for i in axes), g.dtype)
        scale = _scaled(factor, weight, None, g.ndim - 2)
        rest = g - total * share - standard * (of_weight * share)
        return [scale * rest, ops.squeeze(of_weight, axes), ops.squeeze(total, axes)]

    result = _scaled(standard, weight, bias, x.ndim - 2)
    return *with_vjp([result], [x, weight, bias, standard, factor], vjp), *moved


def _by_statistics(x: Value, *operands: Any, epsilon: float) -> Value:
    weight, bias, *running = operands
    average, variance = (
        ops.expand_dims(ops.convert(fixed(y), x.dtype), range(1, x.ndim - 1)) for y in running
    )
    return _scaled(ops.standardize(x, average, variance, epsilon)[0], weight, bias, x.ndim - 2)


class BatchNorm(_Norm):
    """Over each channel of [batch, channels, ...].

    In training it takes the batch's statistics, and moves `running_mean` and `running_var` towards
    them by `momentum`. Otherwise it takes those.
    """

    running_mean: Array
    running_var: Array

    def __init__(
        self, channels: int, *, epsilon: float = 1e-5, momentum: float = 0.1, affine: bool = True
    ) -> None:
        super().__init__(checks.count(self, "channels", channels), epsilon, affine)
        self.momentum = checks.real(self, "momentum", momentum, 0, math.nextafter(1, 2))
        zeros, ones = (parameter(constant(value), channels) for value in (0, 1))
        self.set_statistics(running_mean=zeros, running_var=ones)

    def forward(self, x: Any) -> Array:
        running = self.running_mean, self.running_var
        x = self._channels(x)
        if not self.training:
            return self._record(_by_statistics, x, *running)
        if x.size <= self.shape[0]:
            raise ShapeError(
                f"BatchNorm: in training, each channel needs over one value, and {list(x.shape)} "
                "has fewer; call `eval()`"
            )
        static = {"momentum": float(self.momentum), "epsilon": float(self.epsilon)}
        result, *moved = record_many(
            _by_batch, x, self.weight, self.bias, *running, name="BatchNorm", **static
        )
        views.assign_all(list(zip(running, moved, strict=True)))
        return result
