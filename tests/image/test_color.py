import cv2
import numpy as np
import pytest

from pumice import image
from tests.support.pictures import assert_near, on, picture

NAMES = {"ycrcb": "YCrCb", "lab": "Lab"}
LEVELS = np.uint8([0, 1, 2, 9, 31, 64, 100, 127, 128, 170, 201, 254, 255])
CUBE = np.stack(np.meshgrid(LEVELS, LEVELS, LEVELS), -1).reshape(-1, len(LEVELS), 3)


def opencv(x, source, target):
    first, second = (NAMES.get(space, space.upper()) for space in (source, target))
    return cv2.cvtColor(x, getattr(cv2, f"COLOR_{first}2{second}"))


def colors(dtype):
    x = np.concatenate([CUBE, picture(100, len(LEVELS), 3)])
    return x if dtype == "uint8" else (x / 255).astype(dtype)


@pytest.mark.parametrize(
    ("source", "target", "for_uint8", "for_floats"),
    [
        ("rgb", "bgr", 0, 0),
        ("rgb", "bgra", 0, 0),
        ("rgba", "bgra", 0, 0),
        ("bgra", "rgb", 0, 0),
        ("gray", "rgb", 0, 0),
        ("gray", "bgra", 0, 0),
        ("rgb", "gray", 1, 1e-6),
        ("bgra", "gray", 1, 1e-6),
        ("bgr", "ycrcb", 1, 1e-6),
        ("ycrcb", "rgb", 1, 1e-3),
        ("hsv", "bgr", 1, 1e-6),
        ("rgb", "lab", 2, 0.5),
        ("lab", "rgb", 1, 1e-4),
    ],
)
def test_colors_agree_with_opencv(source, target, for_uint8, for_floats):
    for dtype, tolerance in (("uint8", for_uint8), ("float32", for_floats)):
        x = colors(dtype) if source == "rgb" else opencv(colors(dtype), "rgb", source)
        if len(source) == 4 and x.ndim == 3:
            x[..., 3] = x[..., 0]
        for part in (x, x[-1:, -1:]):
            result = image.convert_color(on("cpu", part), source, target)
            assert_near(result, opencv(part, source, target), tolerance)


@pytest.mark.parametrize(
    ("dtype", "circle", "tolerances"),
    [("uint8", 180, [1, 1, 0]), ("float32", 360, [0.01, 1e-4, 0])],
)
def test_hsv_agrees_with_opencv(dtype, circle, tolerances):
    x = colors(dtype)
    found = np.asarray(image.convert_color(on("cpu", x), "rgb", "hsv")).astype(float)
    errors = abs(found - opencv(x, "rgb", "hsv"))
    errors[..., 0] = np.minimum(errors[..., 0], circle - errors[..., 0])
    assert (errors.max((0, 1)) <= tolerances).all()
    assert found[..., 0].min() >= 0 and found[..., 0].max() < circle


def test_lab_has_the_published_values_of_red_and_white():
    result = image.convert_color(np.float64([[[1, 0, 0], [1, 1, 1]]]), "rgb", "lab")
    assert_near(result, [[[53.24, 80.09, 67.20], [100, 0, 0]]], 0.01)


@pytest.mark.parametrize("space", ["hsv", "ycrcb", "lab"])
def test_floats_come_back(space):
    x = colors("float64")
    there = image.convert_color(on("cpu", x), "rgb", space)
    assert_near(image.convert_color(there, space, "rgb"), x, 1e-12)


def test_colors_on_the_gpu(gpu):
    hsv = opencv(colors("float32"), "rgb", "hsv")
    lab = image.convert_color(on(gpu, hsv), "hsv", "lab")
    assert_near(lab, opencv(colors("float32"), "rgb", "lab"), 0.5)


def test_a_grey_picture_gains_its_channels_where_the_layout_has_them():
    x = picture(4, 5)
    assert_near(image.convert_color(x, "gray", "rgb", layout="CHW"), np.stack([x] * 3))
    assert image.convert_color(x[None], "gray", "rgb", layout="HW").shape == (1, 4, 5, 3)
    assert image.convert_color(picture(3, 4, 5), "rgb", "gray", layout="CHW").shape == (1, 4, 5)
