"""The steps of attention, on tensors of [batch, heads, sequence, features]."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, FLOAT16, INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.custom_vjp import Values, with_vjp
from pumice.graph.value import Value, broadcast_to, elementwise, permute, reshape
from pumice.ops.arithmetic import chain, convert, exp, maximum, remainder, where
from pumice.ops.indexing import positions, scatter, take
from pumice.ops.linalg.matmul import matmul, transpose
from pumice.ops.nn.normalization import softmax
from pumice.ops.reduction import reduce
from pumice.ops.shaping import concat, expand_dims, slice_axis


def split_heads(x: Value, heads: Size) -> Value:
    """[batch, heads, sequence, features], from that or from [batch, sequence, all features]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise ShapeError(f"cannot split {describe(x.shape)} into {heads} heads")
    return permute(reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return reshape(permute(x, (0, 2, 1, 3)), (batch, length, heads * features))


class Attended(NamedTuple):
    """The result of attention, and its scores after each stage."""

    result: Value
    scores: Value
    capped: Value
    masked: Value
    weights: Value


def attention(
    queries: Value,
    keys: Value,
    values: Value,
    masks: Iterable[Value | None] = (),
    *,
    scale: float | None = None,
    softcap: float = 0,
    sink: Value | None = None,
    narrows: bool = False,
) -> Attended:
    """With `narrows`, the weights of float16 values may be rounded to that, as in PyTorch."""
    scores = attention_scores(queries, keys, scale)
    masked = capped = softcap * elementwise("tanh", scores / softcap) if softcap else scores
    for mask in filter(None, masks):
        masked = mask_scores(masked, mask)
    result, weights = attend(masked, values, sink, narrows=narrows)
    return Attended(result, scores, capped, masked, weights)


def attention_scores(queries: Value, keys: Value, scale: float | None = None) -> Value:
    """Scores are at least float32: softmax turns their absolute error into a relative one."""
    scale = 1 / math.sqrt(int(queries.shape[-1])) if scale is None else scale
    return convert(_grouped_matmul(queries, transpose(keys)), dtypes.working(queries.dtype)) * scale


def mask_scores(scores: Value, mask: Value) -> Value:
    """A bool mask is true where a key takes part. Any other is added."""
    if mask.dtype == BOOL:
        return where(broadcast_to(mask, scores.shape), scores, -math.inf)
    return scores + broadcast_to(convert(mask, scores.dtype), scores.shape)


def attend(
    scores: Value, values: Value, sink: Value | None = None, *, narrows: bool = False
) -> tuple[Value, Value]:
    """`values` averaged by the softmax of `scores`, and that softmax.

    A wholly masked row gives zeros. `sink` is the score of one more key, whose value is 0.
    """
    top = reduce("maximum", scores, [-1])
    if sink is None:
        weights = softmax(scores, [-1])
    else:
        sink = convert(sink, scores.dtype)
        shift = maximum(top, sink)
        weights = exp(scores - shift)
        weights = weights / (reduce("add", weights, [-1]) + exp(sink - shift))
    weights = where(elementwise("equal", top, -math.inf), 0, weights)
    used = convert(weights, FLOAT16) if narrows and values.dtype == FLOAT16 else weights
    result = weigh(used, values)
    if sink is None and result.footprint is None:
        (result,) = with_vjp([result], [scores, values, weights, used], _attend_vjp)
    return result, weights


def _attend_vjp(gradients: Values, results: Values, operands: Values) -> Values:
    """The softmax's gradient has a sum along each row. This finds it without the row's weights."""
    (g,), (result,), (_, values, weights, used) = gradients, results, operands
    average = reduce("add", convert(g, weights.dtype) * convert(result, weights.dtype), [-1])
    g, heads = convert(g, used.dtype), values.shape[1]
    of_weights = _grouped_matmul(g, transpose(convert(values, used.dtype)))
    of_values = matmul(transpose(_stacked(used, heads)), _stacked(g, heads))
    of_scores = chain(weights, convert(of_weights, weights.dtype) - average)
    return [of_scores, convert(of_values, values.dtype)]


def weigh(weights: Value, values: Value) -> Value:
    """The matmul has the dtype of the weights: if they are rounded to float16, the result is
    outside the tolerance of ONNX's own tests.
    """
    return convert(_grouped_matmul(weights, convert(values, weights.dtype)), values.dtype)


def _grouped_matmul(a: Value, b: Value) -> Value:
    """Each head of `b` serves a run of the heads of `a`, which become more rows of one matmul."""
    if a.ndim != 4 or b.ndim != 4 or a.shape[0] != b.shape[0] or a.shape[1] % b.shape[1] != 0:
        raise ShapeError(f"cannot share the heads of {describe(b.shape)} among {describe(a.shape)}")
    return reshape(matmul(_stacked(a, b.shape[1]), b), (*a.shape[:-1], b.shape[-1]))


def _stacked(x: Value, groups: Size) -> Value:
    batch, heads, rows, k = x.shape
    return reshape(x, (batch, groups, heads // groups * rows, k))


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


def look_up(table: Value, rows: Value) -> Value:
    """Rows of `table`. Unlike in `take`, a negative one is out of range."""
    return take(table, where(rows < 0, table.shape[0], rows), 0)


def write_cache(
    cache: Value, update: Value, starts: Value, axis: int = 2, *, wrap: bool = False
) -> Value:
    """A copy of `cache` with `update` laid along `axis`, from a start for each of the batch.

    What runs past the end goes to the beginning with `wrap`, and is otherwise out of range.
    """
    room, length = cache.shape[axis], update.shape[axis]
    fitting = (*cache.shape[:axis], length, *cache.shape[axis + 1 :])
    if update.shape != fitting or length > room:
        raise ShapeError(f"cannot write {describe(update.shape)} into {describe(cache.shape)}")
    starts = expand_dims(broadcast_to(starts, cache.shape[:1]), range(1, axis + 1))
    if wrap:
        starts = remainder(starts, room)
    else:
        starts = where((starts < 0) | (starts > room), room, starts)
    *before, steps = (positions(update.shape[i], i, axis + 1) for i in range(axis + 1))
    places = convert(starts, INT32) + steps
    return scatter(cache, [*before, remainder(places, room) if wrap else places], update)
