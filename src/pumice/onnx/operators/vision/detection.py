"""Operators on boxes."""

from collections.abc import Callable

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import INT32, INT64
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import describe
from pumice.onnx.attributes import choice
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.vision import regions
from pumice.ops.vision.nms import suppress


def _scalar(x: Value | None) -> Value | None:
    return None if x is None or x.is_empty else ops.reshape(x, ())


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    if boxes.shape[2:] != (4,):
        raise ShapeError(f"boxes must be [batch, boxes, 4], not {describe(boxes.shape)}")
    a, b = ops.slice_axis(boxes, 2, 0, 2), ops.slice_axis(boxes, 2, 2, 4)
    corners = (
        [a - b * 0.5, a + b * 0.5] if center_point_box else [ops.minimum(a, b), ops.maximum(a, b)]
    )
    limit = _scalar(max_output_boxes_per_class) or ops.constant(0, INT64)
    return suppress(
        ops.concat(corners, 2),
        scores,
        ops.cast(ops.clip(limit, 0, dtypes.limits(INT32)[1]), INT32),
        _scalar(iou_threshold) or ops.constant(0, boxes.dtype),
        _scalar(score_threshold),
    )


def _roi_align(default_mode: str) -> Callable[..., Value]:
    def roi_align(
        x: Value,
        rois: Value,
        batch_indices: Value,
        *,
        coordinate_transformation_mode: str = default_mode,
        mode: str = "avg",
        output_height: int = 1,
        output_width: int = 1,
        sampling_ratio: int = 0,
        spatial_scale: float = 1,
    ) -> Value:
        if sampling_ratio < 0:
            raise ModelError(f"sampling_ratio cannot be {sampling_ratio}")
        shifts = {"half_pixel": 0.5, "output_half_pixel": 0}
        shift = choice("coordinate_transformation_mode", coordinate_transformation_mode, shifts)
        return regions.align(
            x,
            _scaled(rois, spatial_scale) - shift,
            batch_indices,
            (output_height, output_width),
            sampling_ratio,
            least=None if shift else 1,
            average=choice("mode", mode, {"avg": True, "max": False}),
        )

    return roi_align


operator("RoiAlign", since=10, until=15)(_roi_align("output_half_pixel"))
operator("RoiAlign", since=16)(_roi_align("half_pixel"))


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Ints, spatial_scale: float = 1) -> Value:
    if rois.shape[1:] != (5,):
        raise ShapeError(f"rois must be [boxes, 5], not {describe(rois.shape)}")
    images = ops.cast(ops.take(rois, ops.constant(0), 1), INT32)
    height, width = pooled_shape
    boxes = _scaled(ops.slice_axis(rois, 1, 1, 5), spatial_scale)
    return regions.max_pool(x, boxes, images, (height, width))


def _scaled(boxes: Value, scale: float) -> Value:
    return ops.convert(boxes, dtypes.working(boxes.dtype)) * scale
