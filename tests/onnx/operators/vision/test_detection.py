"""Operators on boxes and on patches, against onnxruntime."""

import numpy as np
import pytest

import pumice
from tests.support.nodes import BOTH, check, ints, onnx_reference, run, symbolic
from tests.support.running import assert_close, normal


def uniform(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def detections(count, limit, threshold, *, centred=False):
    """Crowded boxes, some of them flipped or flat, with many equal scores."""
    places, sides = uniform(2, count, 2) * 60, np.round(normal(2, count, 2) * 5 + 10)
    return {
        "b": np.concatenate([places, sides if centred else places + sides], 2),
        "s": np.round(uniform(2, 3, count) * np.float32([[1], [0.6], [0.2]]), 2),
        "m": ints(limit),
        "o": np.float32([0.3]),
        "t": np.float32([threshold]),
    }


NMS = {"outputs": "int64 y", "fixed": ["b2"]}


@pytest.mark.parametrize(("profile", "centred"), [("cpu", False), ("cpu", True), ("gpu", True)])
def test_suppression(profile, centred):
    calls = [(300, 500, 0.25), (420, 70, 0.1), (350, 2**63 - 1, 0.5), (90, 0, 0.3), (90, 9, 2)]
    first, second, *rare = (detections(*call, centred=centred) for call in calls)
    body = f"y = NonMaxSuppression<center_point_box={int(centred)}>(b, s, m, o, t)"
    check(body, profile, first, second, rare=rare, **NMS)


@pytest.mark.parametrize("copies", [1, 700])
def test_suppression_looks_as_far_as_the_limit_needs(copies):
    feeds = detections(2000, 5, 0)
    feeds["b"][0, :copies], feeds["s"][0, 1, :copies] = [0, 0, 9, 9], 2
    check("y = NonMaxSuppression(b, s, m, o)", "cpu", feeds, **NMS)


def test_suppression_along_a_chain_with_no_threshold():
    """Each box overlaps the next, so the fate of the last hangs on all the others."""
    boxes = np.float32([[[0, i, 1, i + 1.5] for i in range(150)]])
    feeds = {"b": boxes, "s": -np.arange(150, dtype="f").reshape(1, 1, -1)}
    empty = {"b": boxes[:, :0], "s": feeds["s"][..., :0]}
    check("y = NonMaxSuppression(b, s, m)", "cpu", feeds, rare=[empty], m=ints(99), **NMS)


def regions(count, height, width):
    """Boxes of all sizes, some across the border or outside."""
    corners, sides = uniform(count, 2) * 50 - 10, uniform(count, 2, 1)[..., 0] ** 2 * 60
    boxes = np.concatenate([corners, corners + sides], 1)
    return {"x": normal(2, 3, height, width), "r": boxes, "i": np.arange(count) % 2}


@BOTH
@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (16, "sampling_ratio=0"),
        (10, "sampling_ratio=2"),
        (16, 'mode="max"'),
        (10, 'mode="max", sampling_ratio=3'),
    ],
)
def test_roi_align(profile, opset, attributes):
    body = (
        f"y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, {attributes}>(x, r, i)"
    )
    calls = regions(20, 14, 17), regions(33, 19, 12)
    vast = {**calls[0], "r": calls[0]["r"] * 16 - 128}
    rare = [regions(0, 5, 6), vast]
    check(body, profile, *calls, rare=rare, opset=opset, fixed=["r1"], tolerance=1e-5)


@BOTH
def test_absurd_boxes_cost_no_more_than_the_picture(profile):
    boxes = np.float32([[0, 0, 1e5, 1e5], [0, 0, np.inf, 4], [np.nan] * 4, [5, 5, 1, 1]])
    feeds = {"x": np.ones((1, 1, 8, 8), "f"), "r": boxes, "i": ints(0, 0, 0, 0)}
    assert_close(run("y = RoiAlign(x, r, i)", profile, feeds).ravel(), [81e-10, 0, 0, 0])


@BOTH
def test_max_roi_pool(profile):
    def feeds(*sizes):
        x, boxes, images = regions(*sizes).values()
        return {"x": x, "r": np.float32(np.column_stack([images, np.round(boxes)]))}

    body = "y = MaxRoiPool<pooled_shape=[3, 7], spatial_scale=0.5>(x, r)"
    check(body, profile, feeds(40, 14, 17), feeds(63, 19, 12), fixed=["r1"])


@BOTH
def test_deformable_conv(profile):
    def feeds(batch, height, width):
        steps = (height // 2 + 1, width - 1)
        return {
            "x": normal(batch, 6, height, width),
            "o": normal(batch, 36, *steps) * 2,
            "m": normal(batch, 18, *steps),
        }

    attributes = "group=2, offset_group=3, strides=[2,1], dilations=[1,2], pads=[1,0,2,1]"
    body, weights = (
        f"y = DeformConv<{attributes}>(x, w, o, b, m)",
        {"w": normal(4, 3, 3, 2), "b": normal(4)},
    )
    check(body, profile, feeds(2, 6, 5), feeds(3, 9, 8), fixed=["x1", "o1", "m1"], **weights)


def test_deformable_conv_in_three_axes_with_whole_offsets():
    x, w = normal(1, 2, 4, 5, 6), normal(3, 2, 2, 2, 2)
    offsets = np.tile(np.float32([0, 1, 0]), 8).reshape(1, 24, 1, 1, 1) * np.ones((3, 4, 5), "f")
    shifted = np.pad(x[:, :, :, 1:], [(0, 0)] * 3 + [(0, 1), (0, 0)])
    (expected,) = onnx_reference(symbolic("y = Conv(x, w)", {"x": x}, w=w), {"x": shifted})
    assert_close(run("y = DeformConv(x, w, o)", "cpu", {"x": x, "o": offsets}, w=w), expected)


@BOTH
def test_col2im(profile):
    def feeds(height, width):
        count = ((height + 3 - 5) // 2 + 1) * ((width + 1 - 2) // 3 + 1)
        return {"x": normal(2, 12, count), "s": ints(height, width)}

    body = "y = Col2Im<strides=[2,3], dilations=[2,1], pads=[1,0,2,1]>(x, s, k)"
    check(body, profile, feeds(9, 8), feeds(12, 13), fixed=["x1"], k=ints(3, 2))


@BOTH
@pytest.mark.parametrize("shape", ["", ", s"])
def test_unpooling_undoes_pooling(profile, shape):
    window = "<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>"
    body = f"p, i = MaxPool{window}(x) s = Shape(x) y = MaxUnpool{window}(p, i{shape})"
    check(body, profile, {"x": normal(2, 3, 7, 8)}, {"x": normal(3, 2, 11, 6)})


@BOTH
@pytest.mark.parametrize(
    ("body", "feeds", "message"),
    [
        ("RoiAlign(x, r, i)", {"r": uniform(1, 4), "i": ints(1)}, "out of range"),
        ("RoiAlign(x, r, i)", {"r": uniform(2, 4), "i": ints(0)}, "cannot pool"),
        ("MaxRoiPool<pooled_shape=[1,1]>(x, r)", {"r": uniform(2, 4)}, "rois must be"),
        ("NonMaxSuppression(b, s)", {"b": uniform(1, 3, 4), "s": uniform(1, 1, 2)}, "do not fit"),
        ("MaxUnpool<kernel_shape=[2,2]>(x, i)", {"i": np.full((1, 1, 2, 2), -1)}, "out of range"),
        ("Col2Im(c, s, s)", {"c": uniform(1, 4, 2), "s": ints(2, 2)}, "does not hold"),
        ("DeformConv(x, x, x)", {}, "do not fit"),
    ],
)
def test_bad_input(profile, body, feeds, message):
    with pytest.raises(pumice.Error, match=f"node 'y'.*{message}"):
        run(f"y = {body}", profile, {"x": normal(1, 1, 2, 2), **feeds})
