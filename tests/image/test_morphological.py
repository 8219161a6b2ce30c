import cv2
import numpy as np
import pytest
from scipy import ndimage

from pumice import image
from tests.support.pictures import SIZES, assert_near, on, picture

OPERATIONS = {
    "open": cv2.MORPH_OPEN,
    "close": cv2.MORPH_CLOSE,
    "gradient": cv2.MORPH_GRADIENT,
    "top_hat": cv2.MORPH_TOPHAT,
    "black_hat": cv2.MORPH_BLACKHAT,
}
SHAPES = {"rectangle": cv2.MORPH_RECT, "ellipse": cv2.MORPH_ELLIPSE, "cross": cv2.MORPH_CROSS}
LOPSIDED = np.uint8([[1, 0, 0, 1], [0, 1, 1, 0], [1, 1, 0, 0]])
ELEMENTS = [LOPSIDED, np.ones((2, 5), np.uint8)]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("element", ELEMENTS, ids=["lopsided", "whole"])
def test_erode_and_dilate(element, dtype):
    for size in SIZES:
        x = picture(*size, 3, dtype=dtype)
        assert_near(image.erode(on("cpu", x), element), cv2.erode(x, element))
        result = image.dilate(on("cpu", x), element, iterations=2)
        assert_near(result, cv2.dilate(x, element, iterations=2))


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
def test_morphology(operation, dtype):
    x = (
        picture(17, 23, dtype="uint16").view(dtype)
        if dtype == "int16"
        else picture(17, 23, dtype=dtype)
    )
    expected = cv2.morphologyEx(x, OPERATIONS[operation], LOPSIDED)
    assert_near(image.morphology(on("cpu", x), operation, LOPSIDED), expected)


def test_a_large_element():
    x, disc = picture(17, 23), image.structuring_element("ellipse", (7, 9))
    assert_near(image.dilate(on("cpu", x), disc), cv2.dilate(x, np.uint8(disc)))


def test_masks_on_the_gpu(gpu):
    x, cross = picture(17, 23) > 60, image.structuring_element("cross", 3)
    eroded = ndimage.binary_erosion(x, cross, border_value=1)
    assert_near(image.erode(on(gpu, x), on(gpu, cross)), eroded)
    assert_near(image.dilate(on(gpu, ~x)), ndimage.binary_dilation(~x, np.ones((3, 3))))
    outline = ndimage.binary_dilation(x, cross) & ~eroded
    assert_near(image.morphology(on(gpu, x), "gradient", cross), outline)


@pytest.mark.parametrize("shape", SHAPES)
def test_structuring_element(shape):
    for size in [(1, 1), (3, 3), (4, 6), (5, 1), (7, 11), (30, 21)]:
        expected = cv2.getStructuringElement(SHAPES[shape], size[::-1])
        np.testing.assert_array_equal(image.structuring_element(shape, size), expected)
