"""Non-maximum suppression: from the best score down, keep each box that no kept one overlaps."""

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT32, INT64
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_number, host_sizes, keeping
from pumice.graph.loops import iterate
from pumice.graph.value import Value, constant, full, reshape
from pumice.ops.arithmetic import cast, clip, equal, maximum, minimum, where
from pumice.ops.indexing import (
    along_axis,
    arange,
    gather,
    positions,
    scatter,
    take_along_axis,
    unstack,
)
from pumice.ops.linalg.matmul import transpose
from pumice.ops.reduction import reduce
from pumice.ops.scan import scan
from pumice.ops.selection import nonzero
from pumice.ops.shaping import concat, expand_dims, slice_axis
from pumice.ops.sorting import argsort

_BLOCK = 64  # a turn settles at most this many boxes of a class, and compares them with the rest
_GROWTH = 4


def suppress(
    boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value | None
) -> Value:
    """The batch, class and number of each kept box, as int64 [kept, 3], in the order of `scores`.

    `boxes` are [batch, boxes, 4], the lower corner and then the upper. `scores` are [batch,
    classes, boxes], and must exceed `threshold`. Boxes overlap where their intersection over their
    union exceeds `overlap`. Each class keeps `limit` at most. These three are scalars.
    """
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(
            f"scores {describe(scores.shape)} do not fit boxes {describe(boxes.shape)}"
        )
    numbers, pending = _candidates(scores, threshold)
    if numbers.is_empty:
        return full((0, 3), 0, INT64)
    with keeping(lambda: [numbers, pending]):
        places = transpose(nonzero(_kept(boxes, numbers, pending, limit, overlap)))
    chosen = expand_dims(gather(numbers, unstack(places)), [1])
    return concat([slice_axis(places, 1, 0, 2), cast(chosen, INT64)], 1)


def _kept(boxes: Value, numbers: Value, pending: Value, limit: Value, overlap: Value) -> Value:
    """A box depends only on better ones, so the rest are ignored if the best reach the limit."""
    count, width = numbers.shape[2], host_sizes(limit)[0] + _BLOCK
    while True:
        width = min(_GROWTH * width, count)
        best, start = (slice_axis(x, 2, 0, width) for x in (numbers, pending))
        ranked = gather(boxes, [positions(boxes.shape[0], 0, 3), best])
        states = [start, full(start.shape, False, BOOL)]
        (_, kept), _ = iterate(states, [ranked, limit, overlap], _turn)
        if width == count or not host_number(_falls_short(kept, pending, width, limit)):
            return kept & (_ranks(kept) <= limit)


def _falls_short(kept: Value, pending: Value, width: Size, limit: Value) -> Value:
    has_more = slice_axis(pending, 2, width, width + 1)
    return reduce("maximum", has_more & (reduce("add", cast(kept, INT32), [2]) < limit), range(3))


def _candidates(scores: Value, threshold: Value | None) -> tuple[Value, Value]:
    """The boxes of each class from the best down, and which of these places hold one."""
    if threshold is None or scores.is_empty:
        return argsort(scores, 2, descending=True), full(scores.shape, True, BOOL)
    passes = scores > threshold
    counts = reduce("add", cast(passes, INT32), [2])
    with keeping(lambda: [counts]):
        (most,) = host_sizes(reduce("maximum", counts, [0, 1]))
    numbers, filled = _first(passes, most), arange(most) < counts
    keys = where(filled, take_along_axis(scores, numbers, 2), dtypes.limits(scores.dtype)[0])
    return take_along_axis(numbers, argsort(keys, 2, descending=True), 2), filled


def _turn(
    _: Value, states: list[Value], context: list[Value]
) -> tuple[Value, list[Value], list[Value]]:
    boxes, limit, overlap = context
    pending, kept = (reshape(state, boxes.shape[:3]) for state in states)
    go_on, pending, kept = settle(boxes, None, pending, kept, limit, overlap)
    return go_on, [pending, kept], []


def settle(
    boxes: Value, labels: Value | None, pending: Value, kept: Value, limit: Value, overlap: Value
) -> tuple[Value, Value, Value]:
    """One turn: whether another is needed, and the next `pending` and `kept`.

    All are [batch, classes, boxes from the best down]. Boxes with different `labels` never overlap.
    No kept box overlaps a pending one. So keep each that no earlier pending box overlaps.
    """
    ranks, places = _ranks(pending), along_axis(pending, _first(pending, _BLOCK), 2)
    block = gather(boxes, places)
    earlier = positions(_BLOCK, 1, 2) < positions(_BLOCK, 0, 2)
    alike = constant(True)
    if labels is not None:
        own = gather(labels, places)
        earlier &= equal(expand_dims(own, [3]), expand_dims(own, [2]))
        alike = equal(expand_dims(labels, [3]), expand_dims(own, [2]))
    filled = arange(_BLOCK) < slice_axis(ranks, 2, ranks.shape[2] - 1, ranks.shape[2])
    clear = filled & ~_any_overlaps(block, block, overlap, earlier)

    slots = clip(ranks, 1, _BLOCK) - 1
    kept = kept | (pending & (ranks <= _BLOCK) & take_along_axis(clear, slots, 2))
    covered = _any_overlaps(boxes, block, overlap, expand_dims(clear, [2]) & alike)
    pending = pending & ~kept & ~covered & (_ranks(kept) < limit)
    return reduce("maximum", pending, range(3)), pending, kept


def _ranks(mask: Value) -> Value:
    return scan("add", cast(mask, INT32), 2)


def _first(mask: Value, count: Size) -> Value:
    """Where the first `count` marks of each row are. A row with fewer ends in zeros."""
    ranks, zeros = _ranks(mask), full((*mask.shape[:2], count), 0, INT32)
    if zeros.is_empty:
        return zeros
    targets, places = along_axis(zeros, ranks - 1, 2), arange(mask.shape[2])
    return scatter(zeros, targets, places, mask=mask & (ranks <= count))


def _any_overlaps(boxes: Value, others: Value, overlap: Value, among: Value) -> Value:
    """For each of `boxes`, whether one of `others` overlaps it. `among` is [..., boxes, others]."""
    overlaps = intersection_over_union(boxes, others) > maximum(overlap, 0)
    return reduce("maximum", overlaps & among, [3], keepdims=False)


def intersection_over_union(boxes: Value, others: Value) -> Value:
    """[..., boxes, others], of [..., boxes, 4] and [..., others, 4]. An empty box gives 0."""
    a, b = unstack(expand_dims(boxes, [-2])), unstack(expand_dims(others, [-3]))
    height, width = (maximum(minimum(a[i + 2], b[i + 2]) - maximum(a[i], b[i]), 0) for i in (0, 1))
    shared = height * width
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return shared / where(equal(shared, 0), 1, first + second - shared)
