import cv2
import numpy as np
import pytest
from scipy import ndimage

from pumice import image
from tests.support.pictures import SIZES, assert_near, assert_rounded, on, picture

AFFINE = np.array([[0.913, 0.217, -1.37], [-0.171, 1.093, 2.11]])
PERSPECTIVE = np.vstack([AFFINE, [0.0021, -0.0033, 1]])
MODES = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
BORDERS = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
    "wrap": cv2.BORDER_WRAP,
}
TOLERANCES = {"uint8": 1, "float32": 2e-5}


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("mode", MODES)
def test_warps_agree_with_opencv(mode, border):
    ours = {"mode": mode, "border": border, "fill": (1, 0, 1)}
    theirs = {"flags": MODES[mode], "borderMode": BORDERS[border], "borderValue": (1, 0, 1)}
    for size, dtype in (((1, 1), "uint8"), ((17, 23), "uint8"), ((17, 23), "float32")):
        x, tolerance = picture(*size, 3, dtype=dtype), TOLERANCES[dtype] * (mode != "nearest")
        if border == "reflect":  # some versions of OpenCV never return from reflecting one pixel
            theirs["borderMode"] = BORDERS["edge" if size == (1, 1) else border]
        result = image.warp_affine(on("cpu", x), AFFINE, (19, 21), **ours)
        assert_near(result, cv2.warpAffine(x, AFFINE, (21, 19), **theirs), tolerance)
        result = image.warp_perspective(on("cpu", x), PERSPECTIVE, (19, 21), **ours)
        assert_near(result, cv2.warpPerspective(x, PERSPECTIVE, (21, 19), **theirs), tolerance)


def test_float32_positions_serve_a_thousand_pixels():
    x, matrix = picture(100, 1000, dtype="float32"), np.vstack([AFFINE, [2e-4, -1e-4, 1]])
    expected = cv2.warpPerspective(x, matrix, (1000, 100))
    assert_near(image.warp_perspective(on("cpu", x), matrix), expected, 3e-4)


def test_remap_agrees_with_scipy_and_opencv():
    columns, rows = picture(2, 9, 8, dtype="float32") * 30 - 5
    for size in SIZES:
        x = picture(*size)
        result = image.remap(on("cpu", x), columns, rows, fill=7)
        options = {"order": 1, "mode": "grid-constant", "cval": 7}
        assert_rounded(result, ndimage.map_coordinates(x / 1, [rows, columns], **options))
        assert_near(result, cv2.remap(x, columns, rows, cv2.INTER_LINEAR, borderValue=7), 1)


@pytest.mark.parametrize(("mode", "border"), [("nearest", "wrap"), ("bilinear", "constant")])
def test_a_position_that_is_not_finite_gives_the_fill(gpu, mode, border):
    columns = np.float32([[1, np.nan, np.inf, -np.inf, 0]])
    rows = np.float32([[1, 0, 0, 0, np.nan]])
    x = picture(3, 3)
    result = image.remap(on(gpu, x), columns, rows, mode=mode, border=border, fill=9)
    assert_near(result, np.uint8([[x[1, 1], 9, 9, 9, 9]]))


def test_a_position_far_outside():
    x, far = picture(3, 3), np.float32([[-3e38, 3e38]])
    assert_near(image.remap(x, far, far, border="edge"), np.uint8([[x[0, 0], x[2, 2]]]))


def test_a_matrix_for_each_picture_is_inverted_on_the_device(gpu):
    x = picture(3, 17, 23, 3, dtype="float32")
    matrices = np.float32([PERSPECTIVE, np.eye(3), 2 * np.eye(3)])
    expected = [cv2.warpPerspective(x[0], PERSPECTIVE, (23, 17)), x[1], x[2]]
    assert_near(image.warp_perspective(on(gpu, x), on(gpu, matrices)), expected, 2e-5)


def test_an_affine_matrix_on_the_device_either_way():
    x = picture(17, 23, dtype="float32")
    for inverse in (False, True):
        expected = cv2.warpAffine(x, AFFINE, (23, 17), flags=1 | cv2.WARP_INVERSE_MAP * inverse)
        assert_near(image.warp_affine(x, on("cpu", AFFINE), inverse=inverse), expected, 2e-5)


def test_rotate_and_warp_on_the_gpu(gpu):
    x = picture(17, 23, 3)
    matrix = cv2.getRotationMatrix2D((5, 7), 33, 1)
    expected = cv2.warpAffine(x, matrix, (23, 17))
    assert_near(image.rotate(on(gpu, x), 33, center=(5, 7)), expected, 1)
    assert_near(image.warp_affine(on(gpu, x), matrix), expected, 1)


@pytest.mark.parametrize("turns", [-1, 0, 1, 2, 7])
def test_quarter_turns_are_exact(turns):
    for size in SIZES:
        x = picture(*size, 3)
        assert_near(image.rotate(on("cpu", x), 90 * turns, expand=True), np.rot90(x, turns))


@pytest.mark.parametrize("place", [np.asarray, lambda angles: on("cpu", angles)])
def test_an_angle_for_each_picture(place):
    x, angles = picture(2, 17, 23, dtype="float64"), np.array([20.0, -100.0])
    options = {"reshape": False, "order": 1, "mode": "grid-constant"}
    expected = [ndimage.rotate(*pair, **options) for pair in zip(x, angles, strict=True)]
    assert_near(image.rotate(on("cpu", x), place(angles), layout="HW"), expected, 1e-13)


def test_expand_keeps_the_whole_picture():
    result = image.rotate(on("cpu", np.ones((20, 30), np.float32)), 30, expand=True)
    assert result.shape == (33, 36)
    assert float(result.sum()) == pytest.approx(600, rel=2e-3)
