import numpy as np
import pytest

import pumice
from pumice import image
from tests.support.pictures import SIZES, assert_near, on, picture


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
@pytest.mark.parametrize("source", ["uint8", "float32"])
def test_each_picture_by_its_own_statistics(source, dtype, tolerance):
    for size in SIZES:
        x = picture(2, *size, 3, dtype=source)
        for per_channel, axes in ((False, (1, 2, 3)), (True, (1, 2))):
            result = image.normalize(
                on("cpu", x), epsilon=0.5, per_channel=per_channel, dtype=dtype
            )
            assert_near(result, standardized(x, axes, 0.5).astype(dtype), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_gain_bias_clamp_and_gamma_come_in_that_order(gpu, dtype, tolerance):
    x, bias = picture(2, 3, 17, 20, dtype=dtype), np.array([0.25, -0.5, 1])
    expected = np.maximum(standardized(x, (1, 2, 3)) * 1.5 + bias[:, None, None], 0) ** 1.7
    result = image.normalize(on(gpu, x), gain=1.5, bias=bias, clamp=True, gamma=1.7, layout="CHW")
    assert_near(result, expected.astype(dtype), tolerance)


def test_fixed_statistics(gpu):
    x, mean, std = picture(2, 5, 7, 3), [124, 116, 104], [58.4, 57.1, 57.4]
    expected = (x - np.array(mean)) / std
    assert_near(image.normalize(on(gpu, x), mean, std), expected.astype(np.float32), 1e-6)


@pytest.mark.parametrize("spoil", [np.s_[:0], np.s_[0, 0], np.s_[:, 0]], ids=str)
def test_a_bright_and_nearly_even_picture_is_read_twice_and_loses_nothing(gpu, spoil):
    x = 40_000 + picture(256, 256, dtype="float32")
    x[spoil] = 0
    result = image.normalize(on(gpu, x))
    report = pumice.explain(result)
    assert report.kernels == ("reduce", "reduce", "combine", "map")
    assert "gather" in report.splitlines()[1]  # the first reads only a few pixels
    np.testing.assert_allclose(result, standardized(x, None), rtol=2e-6, atol=2e-6)


def test_an_even_picture_gives_zeros_and_a_nan_stays_in_its_picture():
    x = np.full((2, 5, 7), 0.1, np.float32)
    x[1, 2, 3] = np.nan
    assert_near(image.normalize(x, layout="HW"), np.float32([x[0] * 0, x[1] * np.nan]), 1e-6)


def test_float16_is_summed_in_float32():
    x = picture(64, 64, dtype="float16") * 2000
    assert_near(image.normalize(on("cpu", x)), standardized(x, None).astype(np.float16), 1e-3)


def test_convert_dtype(gpu):
    levels = np.arange(256, dtype=np.uint8)
    floats = image.convert_dtype(on(gpu, levels), "float32")
    assert_near(floats, np.float32(levels / 255))
    assert_near(image.convert_dtype(floats, "uint8"), levels)
    assert_near(image.convert_dtype(levels, "uint16"), levels * np.uint16(257))
    assert_near(image.convert_dtype(levels > 0, "uint8"), np.uint8(levels > 0) * 255)
    odd = np.float32([-1, 2, np.nan, np.inf, 0.499])
    assert_near(image.convert_dtype(on(gpu, odd), "uint8"), np.uint8([0, 255, 0, 255, 127]))
