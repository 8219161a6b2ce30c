import cv2
import numpy as np
import pytest

from pumice import image
from tests.support.pictures import SIZES, assert_near, on, picture


def test_crop_and_flip(device):
    x = picture(2, 9, 11, 3)
    assert_near(image.flip(image.crop(on(device, x), 0, 3, 5, 8)), x[:, :5, :2:-1])


@pytest.mark.parametrize(("direction", "code"), [("horizontal", 1), ("vertical", 0), ("both", -1)])
def test_flip(direction, code):
    x = picture(5, 7, 3)
    assert_near(image.flip(on("cpu", x), direction), cv2.flip(x, code))


def test_a_result_is_no_view():
    x = on("cpu", np.zeros((4, 4), np.uint8))
    for result in (
        image.flip(x),
        image.crop(x, 0, 0, 4, 4),
        image.pad(x, 0),
        image.resize(x, (4, 4)),
    ):
        result[...] = 1
    assert not x.any()


def test_center_crop_rounds_as_torchvision_does(gpu):
    x = picture(9, 11)
    assert_near(image.center_crop(on("cpu", x), (6, 6)), x[2:8, 2:8])
    assert_near(image.center_crop(on(gpu, x), (12, 3)), np.pad(x[:, 4:7], [(1, 2), (0, 0)]))


@pytest.mark.parametrize("border", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(border):
    for size in SIZES:
        x = picture(*size, 3)
        expected = np.pad(x, [(0, 9), (4, 1), (0, 0)], border)
        assert_near(image.pad(on("cpu", x), [(0, 9), (4, 1)], border=border), expected)


def test_pad_with_a_colour(gpu):
    x = picture(5, 7, 3)
    expected = cv2.copyMakeBorder(x, 2, 2, 3, 3, cv2.BORDER_CONSTANT, value=(1, 2, 255))
    assert_near(image.pad(on(gpu, x), (2, 3), fill=(1, 2, 255)), expected)


def test_letterbox(gpu):
    x = picture(30, 50, 3)
    inner = cv2.resize(x, (32, 19))
    expected = cv2.copyMakeBorder(inner, 6, 7, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)
    assert_near(image.letterbox(on(gpu, x), (32, 32), fill=114), expected, 1)


def test_boxes_come_back_from_a_letterbox(gpu):
    x = np.zeros((40, 20), np.uint8)
    x[10:30, 4:12] = 255
    rows, columns = np.nonzero(np.asarray(image.letterbox(on("cpu", x), (100, 90), mode="nearest")))
    boxes = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], [0, 0, 90, 100]]
    result = image.unletterbox(on(gpu, np.float32(boxes)), (100, 90), x.shape)
    assert_near(result, np.float32([[4, 10, 12, 30], [0, 0, 20, 40]]), 1e-5)
