"""The losses. 16-bit floats give float32.

`mask` has bools that broadcast to the losses. Where it is false, a loss is 0 and is not counted,
whatever its operands are. `reduction` is "mean", "sum" or "none". The mean of nothing is 0.
"""

from typing import Any

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import axis_of, common_shape, require_kind
from pumice.array.core.conversion import converted
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.core import dtypes
from pumice.core.errors import ShapeError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.ops.arithmetic import chain, equal
from pumice.ops.nn.activation import softplus
from pumice.ops.nn.attention import look_up


def _wide(name: str, x: Any) -> Array:
    x = checks.floats(name, x)
    return converted(x, dtypes.working(x.dtype))


def _pair(name: str, x: Any, target: Any) -> tuple[Array, Array]:
    """They do not broadcast: [n, 1] against [n] would compare each with all."""
    x, target = _wide(name, x), xp.asarray(target)
    require_kind(name, target.dtype, "biuf")
    if x.shape != target.shape:
        raise ShapeError(f"{name}: the shapes {x.shape} and {target.shape} are not the same")
    return x, converted(target, x.dtype)


def _mask(name: str, mask: Any, shape: tuple[int, ...]) -> Array | None:
    if mask is None:
        return None
    require_kind(f"{name}'s mask", (chosen := xp.asarray(mask)).dtype, "b")
    if common_shape(name, chosen.shape, shape) != shape:
        raise ShapeError(f"{name}: a mask of shape {chosen.shape} does not fit losses of {shape}")
    return xp.broadcast_to(chosen, shape)


def _reduced(name: str, losses: Array, mask: Any, reduction: str) -> Array:
    checks.choice(name, "reduction", reduction, ("mean", "sum", "none"))
    if (mask := _mask(name, mask, losses.shape)) is not None:
        losses = xp.where(mask, losses, 0)
    if reduction != "mean":
        return xp.sum(losses) if reduction == "sum" else losses
    if mask is None:
        return xp.sum(losses) / max(losses.size, 1)
    return xp.sum(losses) / xp.maximum(xp.sum(mask, dtype=losses.dtype), 1)


def mse_loss(x: Any, target: Any, *, mask: Any = None, reduction: str = "mean") -> Array:
    return _reduced("mse_loss", xp.subtract(*_pair("mse_loss", x, target)) ** 2, mask, reduction)


def l1_loss(x: Any, target: Any, *, mask: Any = None, reduction: str = "mean") -> Array:
    return _reduced("l1_loss", abs(xp.subtract(*_pair("l1_loss", x, target))), mask, reduction)


def smooth_l1_loss(
    x: Any, target: Any, *, beta: float = 1.0, mask: Any = None, reduction: str = "mean"
) -> Array:
    """Quadratic up to a distance of `beta`."""
    name = "smooth_l1_loss"
    distance, beta = abs(xp.subtract(*_pair(name, x, target))), checks.real(name, "beta", beta)
    losses = xp.where(distance < beta, distance**2 / (2 * beta), distance - beta / 2)
    return _reduced(name, losses, mask, reduction)


def _binary(logits: Value, target: Value, weight: Value) -> Value:
    return chain(weight * target, softplus(-logits)) + chain(1 - target, softplus(logits))


def binary_cross_entropy(
    logits: Any,
    target: Any,
    *,
    positive_weight: Any = 1.0,
    mask: Any = None,
    reduction: str = "mean",
) -> Array:
    """Of `sigmoid(logits)`, for targets from 0 to 1."""
    name = "binary_cross_entropy"
    logits, target = _pair(name, logits, target)
    weight = xp.asarray(positive_weight, logits.dtype)
    if common_shape(name, weight.shape, logits.shape) != logits.shape:
        raise ShapeError(f"{name}: weights of shape {weight.shape} do not fit {logits.shape}")
    return _reduced(name, record(_binary, logits, target, weight, name=name), mask, reduction)


def _cross_entropy(logits: Value, target: Value, *, axis: int, smoothing: float) -> Value:
    classes = logits.shape[axis]
    if not dtypes.is_float(target.dtype):
        labels = ops.expand_dims(look_up(ops.arange(classes), target), [axis])
        target = ops.convert(equal(labels, ops.positions(classes, axis, logits.ndim)), logits.dtype)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / ops.constant(classes, logits.dtype)
    surprises = chain(target, -ops.log_softmax(logits, [axis]))
    return ops.reduce("add", surprises, [axis], keepdims=False)


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    axis: int = -1,
    smoothing: float = 0.0,
    mask: Any = None,
    reduction: str = "mean",
) -> Array:
    """Of the softmax along `axis`.

    `target` has each class as an integer and lacks that axis, or has probabilities along it.
    `smoothing` spreads that share of the target over all classes.
    """
    name = "cross_entropy"
    logits, target = _wide(name, logits), xp.asarray(target)
    axis, smoothing = (
        axis_of(name, axis, logits.ndim),
        checks.real(name, "smoothing", smoothing, 0, 1),
    )
    shape = (*logits.shape[:axis], *logits.shape[axis + 1 :])
    if kind(target.dtype) == "f" and target.shape == logits.shape:
        target = converted(target, logits.dtype)
    elif kind(target.dtype) not in "iu" or target.shape != shape:
        raise ShapeError(
            f"{name}: logits of shape {logits.shape} take integers of shape {shape} or floats of "
            f"their own, not {target.dtype} of {target.shape}"
        )
    else:
        target = target if target.itemsize >= 4 else xp.astype(target, xp.int32)
        if (chosen := _mask(name, mask, shape)) is not None:
            target = xp.where(chosen, target, 0)
    losses = record(_cross_entropy, logits, target, axis=axis, smoothing=smoothing)
    return _reduced(name, losses, mask, reduction)
