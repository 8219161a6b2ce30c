"""Folds a scale and a shift for each channel, as batch norm leaves them, into a convolution."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from pumice.core import dtypes, sizes
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, constant, reshape

_MOST_SCALES = 8  # in one convolution; to check one, all those before it are applied again


@dataclass(frozen=True)
class _Affine:
    """`conv + shift`, where nothing else uses the convolution."""

    conv: Value
    shift: Value
    scales: int = 0

    def value(self) -> Value:
        return self.conv + self.shift


def fold_channel_scales(outputs: Sequence[Value]) -> list[Value]:
    users = Counter([*outputs, *(operand for value in nodes(outputs) for operand in value.inputs)])
    affines: dict[Value, _Affine] = {}

    def fold(value: Value, inputs: list[Value]) -> Value | None:
        if (
            isinstance(value.primitive, p.Convolution)
            and inputs[1].folds
            and dtypes.is_float(value.dtype)
        ):
            affines[value] = _Affine(apply(value.primitive, *inputs), constant(0, value.dtype))
            return None
        if not isinstance(value.primitive, p.Elementwise) or len(inputs) != 2:
            return None
        for side, operand in enumerate(value.inputs):
            factor = _per_channel(inputs[1 - side])
            if operand in affines and users[operand] == 1 and factor is not None:
                affine = _extend(affines[operand], value.primitive.function, factor, side == 0)
                if affine is not None:
                    affines[value] = affine
                    return affine.value()
        return None

    return rewrite(outputs, fold)


def _per_channel(value: Value) -> Value | None:
    source = value.inputs[0] if isinstance(value.primitive, p.Broadcast) else value
    if source.folds and all(size == 1 for size in sizes.terms(source.shape[:-1])):
        return reshape(source, source.shape[-1:])
    return None


def _extend(affine: _Affine, function: str, factor: Value, on_left: bool) -> _Affine | None:
    match function, on_left:
        case "add", _:
            return replace(affine, shift=affine.shift + factor)
        case "subtract", True:
            return replace(affine, shift=affine.shift - factor)
        case "multiply", _:
            x, weights = affine.conv.inputs
            if affine.scales < _MOST_SCALES and _stays_in_range(weights, factor):
                conv = apply(affine.conv.primitive, x, weights * factor)
                return _Affine(conv, affine.shift * factor, affine.scales + 1)
    return None


def _stays_in_range(weights: Value, factor: Value) -> bool:
    """Whether each scaled filter is stored as precisely as it was: no overflow, no subnormals."""
    filters, scale = (array.astype(np.float64) for array in evaluate([weights, factor], {}))
    limits = ml_dtypes.finfo(weights.dtype)  # type: ignore[no-untyped-call]
    with np.errstate(all="ignore"):
        peaks = np.abs(filters).reshape(-1, filters.shape[-1]).max(axis=0) * np.abs(scale)
    fits = (peaks >= 16 * float(limits.smallest_normal)) & (peaks <= float(limits.max))
    return bool(np.all(fits | (peaks == 0)))
