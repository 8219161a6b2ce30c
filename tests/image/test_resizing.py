import itertools

import cv2
import numpy as np
import pytest

import pumice
from pumice import image
from tests.support.pictures import SIZES, assert_near, assert_rounded, on, picture

TARGETS = [(1, 1), (5, 4), (13, 31), (40, 64), (51, 69)]
OPENCV = {"bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC, "area": cv2.INTER_AREA}


def interpolate(x, size, **options):
    torch = pytest.importorskip("torch")
    batch = torch.from_numpy(x.astype(np.float64))
    return torch.nn.functional.interpolate(batch, size, **options).numpy()


@pytest.mark.parametrize("mode", OPENCV)
@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 1), ("float32", 1e-5)])
def test_resize_agrees_with_opencv(mode, dtype, tolerance):
    for old, new in itertools.product(SIZES, TARGETS):
        if mode == "area" and (new[0] - old[0]) * (new[1] - old[1]) < 0:
            continue  # there OpenCV does not average
        x = picture(*old, 3, dtype=dtype)
        expected = cv2.resize(x, new[::-1], interpolation=OPENCV[mode])
        assert_near(image.resize(on("cpu", x), new, mode=mode), expected, tolerance)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("option", [{}, {"align_corners": True}, {"antialias": True}], ids=str)
def test_resize_agrees_with_torch(mode, option):
    for old, new in itertools.product(SIZES[::2], TARGETS[:3]):
        x = picture(2, 3, *old)
        exact = interpolate(x, new, mode=mode, **option)
        for dtype in ("uint8", "float64"):
            result = image.resize(
                on("cpu", x.astype(dtype)), new, mode=mode, layout="CHW", **option
            )
            assert_rounded(result, exact) if dtype == "uint8" else assert_near(result, exact, 1e-11)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64"])
def test_nearest_takes_the_pixel_under_each_centre(dtype):
    for old, new in itertools.product(SIZES[3:], TARGETS):
        x = (picture(*old) // 3).astype(dtype)
        rows, columns = (
            (2 * np.arange(n) + 1) * o // (2 * n) for o, n in zip(old, new, strict=True)
        )
        assert_near(image.resize(on("cpu", x), new, mode="nearest"), x[rows][:, columns])


def test_area_is_the_mean_of_what_a_pixel_covers():
    x = picture(7, 5, dtype="float64")
    fine = x.repeat(3, 0).repeat(8, 1)
    expected = fine.reshape(3, 7, 8, 5).mean((1, 3))
    assert_near(image.resize(on("cpu", x), (3, 8), mode="area"), expected, 1e-14)


def test_a_nan_stays_in_its_own_area():
    x = np.zeros((4, 4), np.float32)
    x[2, 2] = np.nan
    assert_near(image.resize(x, (2, 2), mode="area"), np.float32([[0, 0], [0, np.nan]]))


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 9, 1.5, (2, 3)])
def test_upsample(scale):
    for size in SIZES:
        x = picture(2, 3, *size, dtype="float64")
        result = image.upsample(on("cpu", x), scale, layout="CHW")
        assert result.shape[2:] == tuple(np.round(np.multiply(size, scale)))
        assert_near(result, interpolate(x, result.shape[2:], mode="bilinear"), 1e-13)


def test_sizes_from_a_scale_and_from_the_shorter_side():
    x = picture(100, 333, 3)
    assert image.resize(x, scale=0.29).shape == (29, 97, 3)
    assert image.resize(x, scale=1e-9).shape == (1, 1, 3)
    assert image.resize(x, shorter=64).shape == (64, 213, 3)


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "bicubic", "align_corners": True}, {"antialias": True}, {"mode": "area"}],
    ids=str,
)
def test_resize_on_the_gpu(gpu, options):
    x = picture(2, 3, 18, 24)
    result = image.resize(on(gpu, x), (9, 8), layout="CHW", **options)
    assert_rounded(result, interpolate(x, (9, 8), **{"mode": "bilinear", **options}))


@pytest.mark.parametrize(("shape", "scale"), [((9, 12, 3), 2), ((5, 7, 1), 3)])
def test_bilinear_upsampling_by_a_whole_factor_is_one_kernel(gpu, shape, scale):
    x = picture(*shape, dtype="float32")
    result = image.upsample(on(gpu, x), scale)
    assert pumice.explain(result).kernels == ("map",)
    assert_near(result, cv2.resize(x, None, fx=scale, fy=scale), 1e-5)


def test_any_other_bilinear_resize_is_one_pass(gpu):
    lines = pumice.explain(image.resize(on(gpu, picture(2, 9, 12, 3)), (21, 33))).splitlines()
    assert sum("gather" in line for line in lines) == 1
    assert all(line.endswith(("[2, 21]", "[2, 33]")) for line in lines[1:-1])
