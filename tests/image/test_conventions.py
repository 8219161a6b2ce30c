"""What holds for every function: layouts, batches, laziness, and errors."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import image
from tests.support.pictures import assert_near, on, picture
from tests.support.running import measured, model, normal, reference

MAPS = picture(2, 4, 6, dtype="float32") * 8
CALLS = [
    ("resize", [(4, 9)], {}),
    ("resize", [(4, 9)], {"mode": "area"}),
    ("resize", [(4, 9)], {"mode": "bicubic", "antialias": True}),
    ("upsample", [], {}),
    ("upsample", [], {"mode": "nearest"}),
    ("crop", [1, 2, 3, 4], {}),
    ("center_crop", [(9, 3)], {}),
    ("flip", [], {}),
    ("pad", [2], {"fill": 1}),
    ("pad", [2], {"border": "wrap"}),
    ("letterbox", [(12, 10)], {}),
    ("rotate", [30.0], {}),
    ("warp_affine", [[[1, 0.1, 2], [0, 1, 0]]], {"mode": "nearest"}),
    ("warp_perspective", [np.eye(3) + 0.01], {"mode": "bicubic"}),
    ("remap", [*MAPS], {}),
    ("normalize", [], {"per_channel": True, "gain": 2.0}),
    ("normalize", [0.5, 0.25], {}),
    ("gaussian_blur", [0.8], {}),
    ("box_blur", [3], {}),
    ("filter2d", [MAPS[0] / 99], {}),
    ("sobel", [], {"dy": 1}),
    ("laplacian", [], {}),
    ("median_blur", [3], {}),
    ("median_blur", [(1, 5)], {}),
    ("bilateral_filter", [1e9, 1.0], {}),
    ("erode", [], {}),
    ("dilate", [np.eye(3)], {}),
    ("morphology", ["top_hat"], {}),
    ("threshold", [0.5], {}),
    ("adaptive_threshold", [3, 0.1], {"method": "gaussian"}),
    ("otsu_level", [], {}),
]
every_call = pytest.mark.parametrize(("name", "args", "options"), CALLS, ids=[c[0] for c in CALLS])


@every_call
def test_layouts_batches_and_jit_change_nothing(name, args, options):
    function, x = getattr(image, name), picture(2, 1, 3, 7, 8, dtype="float32")

    def call(x, layout, function=function):
        return function(on("cpu", x), *args, layout=layout, **options)

    planes = np.asarray([call(plane, "HWC") for plane in x.reshape(-1, 7, 8)])
    expected = planes.reshape(*x.shape[:3], *planes.shape[1:])
    assert_near(call(x, "HW"), expected, 1e-6)
    assert_near(call(x, "CHW", pumice.jit(function)), expected, 1e-5)
    assert_near(call(np.moveaxis(x, 2, -1), "HWC"), np.moveaxis(expected, 2, -1), 1e-6)
    assert_near(call(x[:0], "CHW"), expected[:0])
    assert call(x.astype(np.float16), "CHW").dtype == np.float16


def test_nothing_runs_or_is_read_until_it_is_needed(unchecked):
    x = on(unchecked, picture(7, 8, 3))
    with measured() as changes:
        for name, args, options in CALLS:
            getattr(image, name)(x, *args, **options)
        image.rotate(x, xp.mean(x))
        image.warp_affine(x, x[0, :2])
        image.nms_padded(x[0, :4].T, x[0, 0], 0.5, 2)
    assert changes["dispatches"] == changes["bytes_downloaded"] == 0


def test_other_sizes_and_numbers_compile_nothing(unchecked):
    def run(size, target, number):
        x = on(unchecked, picture(2, *size, 3))
        for result in (
            image.letterbox(x, target, fill=int(number * 9)),
            image.normalize(x, epsilon=number, gain=number),
            image.rotate(x, 20 * number),
            image.gaussian_blur(x, number, 5),
            image.upsample(x),
        ):
            result.compute()

    run((20, 24), (35, 36), 1.5)
    with measured() as changes:
        run((300, 404), (50, 48), 2.5)
    assert changes["kernels_compiled"] == 0


def test_pictures_reach_a_network_with_one_upload_and_one_download(unchecked):
    text = """(float[n,3,32,32] x) => (float[n,8] y) {
        a = Conv<pads=[1,1,1,1]>(x, first)  b = Relu(a)  c = Conv<pads=[1,1,1,1]>(b, second)
        d = Add(b, c)  e = GlobalAveragePool(d)  y = Flatten(e)
    }"""
    source = model(text, first=normal(8, 3, 3, 3), second=normal(8, 8, 3, 3))
    session = pumice.InferenceSession(source, device=unchecked, precision="exact")
    frames = picture(2, 90, 120, 3)

    def prepared(device):
        small = image.resize(on(device, frames), (32, 32))
        return xp.moveaxis(image.normalize(small, (124, 116, 104), (58, 57, 57)), -1, 1)

    session.run(None, {"x": prepared(unchecked)})
    with measured() as changes:
        logits = np.asarray(session.run(None, {"x": prepared(unchecked)})[0])
    assert 0 <= changes["bytes_uploaded"] - frames.nbytes <= 24  # the six statistics
    assert changes["bytes_downloaded"] == logits.nbytes
    (expected,) = reference(source, {"x": np.asarray(prepared("cpu"))})
    np.testing.assert_allclose(logits, expected, atol=1e-2)


X, BOXES = picture(5, 6, 3), np.zeros((2, 4))
MISTAKES = [
    ("resize", [X, (2, 2)], {"layout": "NHWC"}, "the layout is"),
    ("resize", [X[0, 0], (2, 2)], {}, "2 to 16 axes"),
    ("resize", [None, (2, 2)], {}, "NoneType is no array"),
    ("resize", [X[:0], (2, 2)], {}, "no pixels"),
    ("resize", [X * 1j, (2, 2)], {}, "complex"),
    ("resize", [X.astype(int), (2, 2)], {}, "up to 16 bits, not int64"),
    ("resize", [X, 2], {}, r"\(height, width\)"),
    ("resize", [X, (0, 2)], {}, r"\(height, width\)"),
    ("resize", [X, (2**20, 2**20)], {}, "pixels"),
    ("resize", [X, (2.5, 2)], {}, "an integer"),
    ("resize", [X, (2, 2)], {"scale": 2}, "exactly one"),
    ("resize", [X, (2, 2)], {"mode": "lanczos"}, "mode is one of"),
    ("resize", [X, (2, 2)], {"mode": "nearest", "antialias": True}, "antialias"),
    ("resize", [X, (2, 2)], {"mode": "area", "align_corners": True}, "align_corners"),
    ("upsample", [X, np.nan], {}, "finite"),
    ("upsample", [X, 10**400], {}, "finite"),
    ("upsample", [X, 1e30], {}, "longer than"),
    ("upsample", [X, "2"], {}, "a number"),
    ("crop", [X, -1, 0, 2, 2], {}, "leaves an image"),
    ("crop", [X, 0, 5, 2, 2], {}, "leaves an image"),
    ("flip", [X, 1], {}, "direction is one of"),
    ("pad", [X, 10**6], {}, "pixels"),
    ("pad", [X, -1], {}, "widths"),
    ("pad", [X, (1, 2, 3, 4)], {}, "widths"),
    ("pad", [X, 1], {"fill": 256}, "cannot hold"),
    ("pad", [X, 1], {"fill": np.nan}, "cannot hold"),
    ("pad", [X, 1], {"fill": (1, 2)}, "3 channels"),
    ("rotate", [X, np.inf], {}, "finite"),
    ("rotate", [X, [1, 2]], {}, "does not fit"),
    ("rotate", [X, 1], {"expand": True, "center": (0, 0)}, "no center"),
    ("warp_affine", [X, [[0.1, 0.3, 5], [0.3, 0.9, 7]]], {}, "singular"),
    ("warp_affine", [X, np.eye(3)], {}, "2 x 3"),
    ("warp_perspective", [X, np.arange(9).reshape(3, 3) / 10], {}, "singular"),
    ("warp_perspective", [X, np.eye(3) * np.nan], {}, "finite"),
    ("remap", [X, MAPS[0], MAPS[0].T], {}, "both be"),
    ("remap", [X, *MAPS], {"border": "mirror"}, "border is one of"),
    ("normalize", [X, 0.5], {}, "both mean and std"),
    ("normalize", [X, 0, (1, 0, 1)], {}, "positive"),
    ("normalize", [X, (0, 0, 0), 1], {"layout": "CHW"}, "5 channels"),
    ("normalize", [X], {"epsilon": -1}, "at least 0"),
    ("normalize", [X], {"dtype": "uint8"}, "floats"),
    ("convert_dtype", [X, "int32"], {}, "up to 16 bits"),
    ("convert_color", [X, "rgba", "gray"], {}, "4 channels"),
    ("convert_color", [X, "rgb", "cmyk"], {}, "target is one of"),
    ("gaussian_blur", [X, 0], {}, "positive"),
    ("gaussian_blur", [X, 1e6], {}, "a window of over"),
    ("gaussian_blur", [X, 1, 4], {}, "odd"),
    ("box_blur", [X, 10**6], {}, "from 1 to 4095"),
    ("filter2d", [X, [1, 2]], {}, "a matrix"),
    ("filter2d", [X, np.ones((256, 2))], {}, "a matrix"),
    ("sobel", [X], {}, "not both 0"),
    ("sobel", [X], {"dx": 3}, "from 0 to 2"),
    ("median_blur", [X, 257], {}, "from 1 to 255"),
    ("bilateral_filter", [X, 1, 1000], {}, "too wide"),
    ("erode", [X, np.zeros((3, 3))], {}, "marks no pixel"),
    ("dilate", [X], {"iterations": -1}, "iterations"),
    ("threshold", [X, np.zeros((2, 5, 6, 3))], {}, "do not fit"),
    ("box_iou", [BOXES, BOXES.T], {}, "last axis of 4"),
    ("nms", [BOXES, [1.0], 0.5], {}, "do not fit"),
    ("nms", [BOXES, [1.0, 2.0], 1.5], {}, "at most 1"),
    ("nms", [BOXES[None], [[1.0, 2.0]], 0.5], {}, "nms_padded"),
    ("nms_padded", [BOXES, [1.0, 2.0], 0.5, 10**6], {}, "limit"),
]


@pytest.mark.parametrize(
    ("name", "args", "options", "cause"), MISTAKES, ids=[m[0] for m in MISTAKES]
)
def test_a_mistake_names_the_function_and_the_cause(name, args, options, cause):
    with pytest.raises(pumice.Error, match=rf"^{name}\b.*{cause}"):
        getattr(image, name)(*args, **options)
