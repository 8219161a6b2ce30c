"""Boxes, as (left, top, right, bottom) along a last axis."""

from typing import NamedTuple

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import common_shape, integer
from pumice.array.core.conversion import ArrayLike, promoted
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record, record_many
from pumice.array.lazy import tracing
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT32, INT64
from pumice.core.errors import InputError, ShapeError, TracingError
from pumice.core.sizes import Size
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.image.arguments import bounded, real, scalar
from pumice.image.images import real_array
from pumice.ops.arithmetic import equal
from pumice.ops.indexing import along_axis
from pumice.ops.shaping import move_axis
from pumice.ops.sorting import argsort
from pumice.ops.vision.nms import intersection_over_union, settle

_MOST_PADDED = 10_000  # each is a step of a recorded loop


def corners(name: str, boxes: ArrayLike) -> Array:
    """As float32 at least, since the area of a box overflows float16."""
    boxes = real_array(name, boxes, "iuf")
    if boxes.shape[-1:] != (4,):
        raise ShapeError(f"{name}: boxes have a last axis of 4, not the shape {boxes.shape}")
    return xp.astype(boxes, FLOAT64 if boxes.dtype == FLOAT64 else FLOAT32, copy=False)


def box_iou(boxes: ArrayLike, others: ArrayLike) -> Array:
    """The intersection over the union of each pair: [..., n, m], of [..., n, 4] and [..., m, 4]."""
    a, b = promoted(corners("box_iou", boxes), corners("box_iou", others))
    if min(a.ndim, b.ndim) < 2:
        raise ShapeError(f"box_iou: shapes {a.shape} and {b.shape} must both be [..., boxes, 4]")
    common_shape("box_iou", a.shape[:-2], b.shape[:-2])
    return record(intersection_over_union, a, b, name="box_iou")


def nms(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    *,
    classes: ArrayLike | None = None,
    score_threshold: float | None = None,
    limit: int | None = None,
) -> Array:
    """The numbers of the boxes that no better one that is kept overlaps, from the best down.

    Boxes of different `classes` never overlap. A score must exceed `score_threshold`, and not be
    NaN. The count is read back, so under `jit` use `nms_padded`.
    """
    if tracing.active.get() is not None:
        raise TracingError("nms: its size depends on data, which a trace lacks; use `nms_padded`")
    if (boxes := corners("nms", boxes)).ndim != 2:
        raise ShapeError(
            f"nms: boxes are [boxes, 4], not {boxes.shape}; `nms_padded` takes batches"
        )
    ranked = _ranked("nms", boxes, scores, iou_threshold, classes, score_threshold)
    if (limit := len(boxes) if limit is None else integer("nms", limit)) < 0:
        raise InputError(f"nms: limit cannot be {limit}")
    # Those that pass come first, and often are few.
    count = int(xp.count_nonzero(ranked.passes)) if limit else 0
    order, boxes, pending = (x[None, None, :count].compute() for x in ranked[:3])
    labels = None if ranked.classes is None else ranked.classes[None, None, :count].compute()
    kept, most = xp.zeros_like(pending).compute(), xp.asarray(min(limit, count), INT32)
    go_on: Array | int = count
    while go_on:
        go_on, pending, kept = record_many(
            settle, boxes, labels, pending, kept, most, ranked.overlap, name="nms"
        )
    return xp.astype(order[kept][:limit], INT64)


def nms_padded(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou_threshold: float,
    limit: int,
    *,
    classes: ArrayLike | None = None,
    score_threshold: float | None = None,
) -> Array:
    """As `nms`, for [..., boxes, 4], and lazy: it gives [..., limit], filled up with -1."""
    boxes = corners("nms_padded", boxes)
    ranked = _ranked("nms_padded", boxes, scores, iou_threshold, classes, score_threshold)
    limit = bounded("nms_padded", "limit", limit, 0, _MOST_PADDED)
    if not limit or not boxes.size:
        return xp.full_like(boxes, -1, INT64, shape=(*boxes.shape[:-2], limit))
    return record(_nms_padded, *ranked, limit)


class _Ranked(NamedTuple):
    """From the best score down."""

    order: Array
    boxes: Array
    passes: Array
    classes: Array | None
    overlap: Array


def _ranked(
    name: str,
    boxes: Array,
    scores: ArrayLike,
    iou_threshold: float,
    classes: ArrayLike | None,
    score_threshold: float | None,
) -> _Ranked:
    def for_each_box(what: str, given: ArrayLike) -> Array:
        x = real_array(name, given, "iuf")
        if boxes.ndim < 2 or x.shape != boxes.shape[:-1]:
            raise ShapeError(f"{name}: {what} of shape {x.shape} do not fit boxes {boxes.shape}")
        return x

    if (overlap := real(name, "iou_threshold", iou_threshold, least=0)) > 1:
        raise InputError(f"{name}: iou_threshold must be at most 1, not {overlap}")
    scores = for_each_box("scores", scores)
    labels = None if classes is None else for_each_box("classes", classes)
    passes = ~xp.isnan(scores)
    if score_threshold is not None:
        passes = scores > real(name, "score_threshold", score_threshold)
    order, *parts = record_many(_sorted, scores, boxes, passes, labels, name=name)
    labels = None if labels is None else parts[2]
    return _Ranked(order, parts[0], parts[1], labels, scalar(overlap, boxes.dtype))


def _sorted(scores: Value, *others: Value | None) -> tuple[Value, ...]:
    """Of equal scores the first comes first, and NaN comes last."""
    is_float = dtypes.is_float(scores.dtype)
    order = argsort(-scores if is_float else scores, -1, descending=not is_float)
    places = along_axis(scores, order, -1)
    return order, *(ops.gather(x, places) for x in others if x is not None)


def _nms_padded(
    order: Value, boxes: Value, passes: Value, classes: Value | None, overlap: Value, limit: Size
) -> Value:
    count = order.shape[-1]
    ranks = ops.arange(count)

    def step(_: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        (pending,) = states
        first = ops.reduce("minimum", ops.where(pending, ranks, count), [-1])
        place = along_axis(order, ops.minimum(first, count - 1), -1)
        shares = intersection_over_union(boxes, ops.gather(boxes, place))
        covered = ops.squeeze(shares, [-1]) > overlap
        if classes is not None:
            covered &= equal(classes, ops.gather(classes, place))
        chosen = ops.where(first < count, ops.gather(order, place), -1)
        return [pending & (ranks > first) & ~covered], [ops.squeeze(chosen, [-1])]

    _, (chosen,) = repeat(limit, [passes], step)
    return ops.cast(move_axis(chosen, 0, -1), INT64)
