import numpy as np
import pytest
import scipy.special

import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse
from tests.support.arrays import assert_same, sample

WINDOWS = [("bartlett",), ("blackman",), ("hamming",), ("hanning",), ("kaiser", 8.6)]


@pytest.mark.parametrize("window", WINDOWS)
def test_windows(window):
    name, *beta = window
    for length in (-1, 0, 1, 3, 8, 51, 6.0):
        assert_same(
            getattr(xp, name)(length, *beta, device="cpu"), getattr(np, name)(length, *beta)
        )
    with pytest.raises(TypeError, match=name):
        getattr(xp, name)(5, *beta, dtype="int32")


@pytest.mark.parametrize("window", WINDOWS)
def test_on_the_gpu(gpu, window):
    name, *beta = window
    result = getattr(xp, name)(50, *beta, dtype="float32", device=gpu)
    assert result.device == gpu
    assert_same(result, getattr(np, name)(50, *beta).astype("float32"))
    np.testing.assert_array_equal(result.tolist(), result.tolist()[::-1])


@pytest.mark.parametrize("beta", [0, -3, 30, 120])
def test_kaiser_does_not_overflow(beta):
    for dtype in ("float16", "float32", "float64"):
        result = xp.kaiser(33, beta, dtype=dtype, device="cpu")
        assert_same(result, np.kaiser(33, beta).astype(dtype))


@pytest.mark.parametrize(("dtype", "greatest"), [("float32", 88), ("float64", 700)])
def test_each_value_of_i0(gpu, dtype, greatest):
    x = np.concatenate([np.linspace(-25, 25, 999), np.linspace(25, greatest, 99)]).astype(dtype)
    expected = scipy.special.i0(x.astype("float64"))
    for device in ("cpu", gpu):
        found = np.asarray(xp.i0(xp.asarray(x, device=device)))
        np.testing.assert_allclose(found, expected, 12 * np.finfo(dtype).eps)


def test_dtypes_of_i0():
    for dtype in DTYPES[:-1]:
        agree("i0", sample(9, dtype))
    agree("i0", np.array([np.nan, 0, 1e3]))
    both_refuse("i0", sample(3, "complex64"))
