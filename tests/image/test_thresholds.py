import cv2
import numpy as np
import pytest

from pumice import image
from tests.support.pictures import SIZES, assert_near, on, picture

MODES = {
    ("binary", False): cv2.THRESH_BINARY,
    ("binary", True): cv2.THRESH_BINARY_INV,
    ("truncate", False): cv2.THRESH_TRUNC,
    ("to_zero", False): cv2.THRESH_TOZERO,
    ("to_zero", True): cv2.THRESH_TOZERO_INV,
}


def two_humps(*size):
    rng = np.random.default_rng(size)
    return rng.normal(rng.choice([70, 160], size), 20).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("mode", "invert"), MODES)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_threshold(mode, invert, dtype):
    x = picture(17, 23, 3).astype(dtype)
    for level in (-5, 0, 100, 127.75, 300):
        _, expected = cv2.threshold(x, level, 200, MODES[mode, invert])
        result = image.threshold(on("cpu", x), level, mode=mode, invert=invert, value=200)
        assert_near(result, expected)


def test_a_level_for_each_channel():
    x, levels = picture(3, 3, 3, dtype="float32"), np.array([0.2, 0.5, 0.8])
    assert_near(image.threshold(x, levels, layout="CHW"), np.float32(x > levels[:, None, None]))


def test_otsu_level_agrees_with_opencv():
    for size in [*SIZES, (300, 400)]:
        x = two_humps(*size)
        level, expected = cv2.threshold(x, 0, 255, cv2.THRESH_OTSU)
        assert_near(found := image.otsu_level(on("cpu", x)), np.uint8([[level]]))
        assert_near(image.threshold(x, found), expected)


def test_otsu_level_of_each_picture_on_the_gpu(gpu):
    x = np.stack([two_humps(17, 23), two_humps(17, 23) // 2])
    expected = [cv2.threshold(one, 0, 255, cv2.THRESH_OTSU)[1] for one in x]
    levels = image.otsu_level(on(gpu, x), layout="HW")
    assert_near(image.threshold(on(gpu, x), levels, layout="HW"), expected)


def test_otsu_level_of_floats_leaves_out_what_is_not_finite():
    x = two_humps(40, 50)
    x[0, :2] = 0, 255
    level, _ = cv2.threshold(x, 0, 255, cv2.THRESH_OTSU)
    floats = np.vstack([x, np.resize([np.nan, np.inf, -np.inf], 50)]) * 3 - 100
    assert_near(image.otsu_level(on("cpu", floats)), [[level * 3 - 100]])


@pytest.mark.parametrize("invert", [False, True])
def test_adaptive_threshold_by_the_mean(invert):
    for size in SIZES:
        x = picture(*size)
        expected = cv2.adaptiveThreshold(x, 255, cv2.ADAPTIVE_THRESH_MEAN_C, int(invert), 5, 3)
        assert_near(image.adaptive_threshold(on("cpu", x), 5, 3, invert=invert), expected)


def test_adaptive_threshold_by_a_gaussian(gpu):
    x = picture(40, 50)
    expected = cv2.adaptiveThreshold(x, 9, cv2.ADAPTIVE_THRESH_GAUSSIAN_C, 0, 11, -2)
    assert_near(image.adaptive_threshold(on(gpu, x), 11, -2, method="gaussian", value=9), expected)
