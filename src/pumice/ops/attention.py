"""The steps of attention, on tensors of [batch, heads, sequence, features]."""

import math

from pumice.core import dtypes
from pumice.core.dtypes import BOOL
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.value import Value, broadcast_to, elementwise, reshape
from pumice.ops.arithmetic import convert, where
from pumice.ops.linalg import matmul, transpose
from pumice.ops.normalization import softmax
from pumice.ops.reduction import reduce
from pumice.ops.shaping import concat, expand_dims, slice_axis


def attention_scores(queries: Value, keys: Value, scale: float | None = None) -> Value:
    """Scores are at least float32: softmax turns their absolute error into a relative one."""
    scale = 1 / math.sqrt(int(queries.shape[-1])) if scale is None else scale
    return convert(_grouped_matmul(queries, transpose(keys)), dtypes.working(queries.dtype)) * scale


def mask_scores(scores: Value, mask: Value) -> Value:
    """A bool mask is true where a key takes part. Any other is added."""
    if mask.dtype == BOOL:
        return where(broadcast_to(mask, scores.shape), scores, -math.inf)
    return scores + broadcast_to(convert(mask, scores.dtype), scores.shape)


def attend(scores: Value, values: Value) -> tuple[Value, Value]:
    """`values` averaged by the softmax of `scores`, and that softmax.

    A wholly masked row gives zeros. The product has the dtype of the scores: weights that are
    rounded to float16 put the result outside the tolerance of ONNX's own tests.
    """
    is_masked = elementwise("equal", reduce("maximum", scores, [-1]), -math.inf)
    weights = where(is_masked, 0, softmax(scores, [-1]))
    return convert(_grouped_matmul(weights, convert(values, scores.dtype)), values.dtype), weights


def _grouped_matmul(a: Value, b: Value) -> Value:
    """Each head of `b` serves a run of the heads of `a`, which become more rows of one product."""
    if a.ndim != 4 or b.ndim != 4 or a.shape[0] != b.shape[0] or a.shape[1] % b.shape[1] != 0:
        raise ShapeError(f"cannot share the heads of {describe(b.shape)} among {describe(a.shape)}")
    batch, heads, rows, depth = a.shape
    stacked = reshape(a, (batch, b.shape[1], heads // b.shape[1] * rows, depth))
    return reshape(matmul(stacked, b), (batch, heads, rows, b.shape[-1]))


def rotary_embedding(x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Value:
    """Rotates a pair of features by each angle, and leaves the features after those as they are.

    A pair is two neighbours if `interleaved`, and otherwise one from each half.
    """
    last, count = x.ndim - 1, cos.shape[-1]
    if 2 * count > x.shape[-1]:
        raise ShapeError(f"{describe(x.shape)} has too few features for {describe(cos.shape)}")
    axis, pairing = (last + 1, (count, 2)) if interleaved else (last, (2, count))
    rotated = slice_axis(x, last, 0, 2 * count)
    pairs = reshape(rotated, (*x.shape[:-1], *pairing))
    turned = concat([-slice_axis(pairs, axis, 1, 2), slice_axis(pairs, axis, 0, 1)], axis)
    cos, sin = (expand_dims(broadcast_to(t, (*x.shape[:-1], count)), [axis]) for t in (cos, sin))
    rotated = reshape(pairs * cos + turned * sin, rotated.shape)
    return concat([rotated, slice_axis(x, last, 2 * count, x.shape[-1])], last)
