import cv2
import numpy as np
import pytest
from scipy import ndimage

from pumice import image
from tests.support.pictures import SIZES, assert_near, assert_rounded, on, picture

SCIPY = {
    "constant": "constant",
    "edge": "nearest",
    "reflect": "mirror",
    "symmetric": "reflect",
    "wrap": "wrap",
}
KERNEL = picture(4, 5, dtype="float64") / 4 - 0.07
CASES = {
    "gaussian": (
        lambda x: image.gaussian_blur(x, 1.3),
        lambda x: cv2.GaussianBlur(x, (0, 0), 1.3),
    ),
    "gaussian of a size": (
        lambda x: image.gaussian_blur(x, (2, 0.7), (3, 7)),
        lambda x: cv2.GaussianBlur(x, (7, 3), sigmaX=0.7, sigmaY=2),
    ),
    "box": (lambda x: image.box_blur(x, (4, 7)), lambda x: cv2.blur(x, (7, 4))),
    "custom": (lambda x: image.filter2d(x, KERNEL), lambda x: cv2.filter2D(x, -1, KERNEL)),
    "bilateral": (
        lambda x: image.bilateral_filter(x, 60 if x.dtype == np.uint8 else 0.25, 2),
        lambda x: cv2.bilateralFilter(x, 0, 60 if x.dtype == np.uint8 else 0.25, 2),
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 1), ("float32", 1e-5)])
def test_filters_agree_with_opencv(name, dtype, tolerance):
    ours, theirs = CASES[name]
    for shape in [*((*size, 3) for size in SIZES), (17, 23)]:
        x = picture(*shape, dtype=dtype)
        assert_near(ours(on("cpu", x)), theirs(x), tolerance)


@pytest.mark.parametrize("name", ["gaussian", "box", "custom", "bilateral"])
def test_filters_on_the_gpu(gpu, name):
    ours, theirs = CASES[name]
    x = picture(2, 17, 23, 3)
    assert_near(ours(on(gpu, x)), [*map(theirs, x)], 1)


@pytest.mark.parametrize("border", SCIPY)
def test_borders_and_rounding_agree_with_scipy(border):
    for size in SIZES:
        x = picture(*size)
        exact = ndimage.correlate(x / 1, KERNEL, mode=SCIPY[border])
        assert_rounded(image.filter2d(on("cpu", x), KERNEL, border=border), exact)
        assert_near(image.filter2d(on("cpu", x), KERNEL, border=border, dtype=float), exact, 1e-12)


def test_the_narrowest_and_the_widest_gaussian():
    x = picture(5, 6)
    assert_near(image.gaussian_blur(x, 1e-300, 5), x)
    assert_near(image.gaussian_blur(x, 1e300, 5), cv2.blur(x, (5, 5)))


@pytest.mark.parametrize("size", [1, 3, 5, 7])
def test_derivatives_of_uint8_are_exact(size):
    for shape in SIZES[::2]:
        x = picture(*shape, 3)
        for dx, dy in ((1, 0), (0, 1), (1, 1), (0, 2)):
            expected = cv2.Sobel(x, cv2.CV_32F, dx, dy, ksize=size)
            assert_near(image.sobel(on("cpu", x), dx=dx, dy=dy, size=size), expected)
        assert_near(image.laplacian(on("cpu", x), size), cv2.Laplacian(x, cv2.CV_32F, ksize=size))


def test_derivatives_on_the_gpu(gpu):
    x = picture(17, 23)
    assert_near(image.sobel(on(gpu, x), dx=1, dtype="int16"), cv2.Sobel(x, cv2.CV_16S, 1, 0))
    assert_near(image.laplacian(on(gpu, x), dtype="uint8"), cv2.Laplacian(x, -1))


@pytest.mark.parametrize("size", [1, 3, 5, 9])
def test_median_agrees_with_opencv(size):
    for shape in SIZES:
        x = picture(*shape, 3)
        assert_near(image.median_blur(on("cpu", x), size), cv2.medianBlur(x, size))


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint16", "float16", "float32", "float64"])
def test_median_of_other_dtypes(dtype):
    x = (picture(9, 11, dtype="float64") * 200 - 100 * (dtype[0] != "u")).astype(dtype)
    expected = ndimage.median_filter(x.astype(float), (3, 5), mode="mirror").astype(dtype)
    assert_near(image.median_blur(on("cpu", x), (3, 5), border="reflect"), expected)


@pytest.mark.parametrize("size", [3, 7])
def test_median_on_the_gpu_passes_a_nan_on(gpu, size):
    x = picture(12, 13, dtype="float32") - 0.5
    x[0, 0], x[8, 8] = np.inf, np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, size // 2, "edge"), (size, size))
    assert_near(image.median_blur(on(gpu, x), size), np.median(windows, (2, 3)))


def test_a_bilateral_filter_of_more_taps_than_one_kernel_takes():
    x = picture(9, 8)
    result = image.bilateral_filter(on("cpu", x), 50, 6, 21)
    assert_near(result, cv2.bilateralFilter(x, 21, 50, 6), 1)
