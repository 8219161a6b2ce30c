"""What the passes, fusion and lowering ask about a node."""

from collections.abc import Sequence

from pumice.core import algebra, dtypes, sizes
from pumice.graph import primitives as p
from pumice.graph.value import Value, is_plain_view, keeps_order
from pumice.kernels import depthwise

_THIN, _MOST_CPU_TAPS = 4, 63


def base(value: Value) -> Value:
    """The node whose memory `value` is: reshaping moves nothing."""
    while keeps_order(value) and not value.folds:
        value = value.inputs[0]
    return value


def source(value: Value) -> Value:
    """The node that `value` is a view of."""
    while is_plain_view(value) and not value.folds:
        value = value.inputs[0]
    return value


def is_stored(value: Value) -> bool:
    """Whether `value` is in memory before any kernel runs."""
    return isinstance(value.primitive, p.Input) or (value.folds and not is_scalar(value))


def is_scalar(value: Value) -> bool:
    return value.folds and sizes.fixed_count(value.shape) == 1


def are_alike(a: Value, b: Value) -> bool:
    """Whether their shapes differ only in how they name their sizes. Only a yes adds guards."""
    return [*map(sizes.current, a.shape)] == [*map(sizes.current, b.shape)] and a.shape == b.shape


def is_transpose(x: Value) -> bool:
    return x.primitive == p.Permute((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def is_matmul(value: Value) -> bool:
    return isinstance(value.primitive, p.Matmul | p.Convolution | p.Attention) and not value.folds


def factors(matmul: Value) -> Sequence[Value]:
    """The inputs that are multiplied. Those of attention's scores follow them."""
    own = matmul.primitive
    return own.split(matmul.inputs)[0] if isinstance(own, p.Attention) else matmul.inputs


def is_thin(side: algebra.Term) -> bool:
    """Whether a matmul with so few rows or columns would leave a tile nearly empty."""
    return isinstance(side, int) and side <= _THIN


def blocks_of(matmul: Value) -> p.Unpack | None:
    """If it is for the matvec template, what unpacks its weights."""
    return matvec_weights(matmul.inputs[1]) if isinstance(matmul.primitive, p.Matmul) else None


def matvec_weights(x: Value) -> p.Unpack | None:
    while isinstance(x.primitive, p.View | p.Cast):
        x = x.inputs[0]
    own = x.primitive
    return own if isinstance(own, p.Unpack) and own.is_for_matvecs else None


def has_small_groups(anchor: Value, lanes: int) -> bool:
    """Whether it is for the depthwise template."""
    if not isinstance(conv := anchor.primitive, p.Convolution):
        return False
    depth, features = sizes.terms(anchor.inputs[1].shape[-2:])
    if not (isinstance(depth, int) and isinstance(features, int) and conv.window.extents):
        return False
    is_small = max(depth, features // conv.groups) <= depthwise.MOST_CHANNELS
    is_short = conv.window.extents[-1] <= (_MOST_CPU_TAPS if lanes else depthwise.MOST_TAPS)
    return (
        conv.groups > 1
        and is_small
        and is_short
        and dtypes.working(anchor.dtype) in (dtypes.FLOAT32, dtypes.INT32)
    )
