import numpy as np
import pytest

from pumice.ops.fourier import fft
from pumice.runtime.device import Dispatch
from tests.support.running import Compiled, assert_close, normal


def expected(x, transform=np.fft.fft):
    return transform(x.astype(np.float64).view(np.complex128), axis=-2).view(np.float64)


@pytest.mark.parametrize("length", [2, 13, 16, 17, 400, 462, 1024, 1009])
def test_any_length(length):
    x = normal(3, length, 2)
    assert_close(Compiled(fft, "gpu")(x), expected(x))


@pytest.mark.parametrize("profile", ["cpu", "small"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_inverse_for_any_batch(profile, dtype):
    compiled = Compiled(lambda x: fft(x, inverse=True), profile, symbolic=True)
    for batch in (2, 40):
        x = normal(batch, 60, 2, dtype=dtype)
        assert_close(compiled(x), expected(x, np.fft.ifft))
    assert compiled.traces == 1


@pytest.mark.parametrize(
    ("profile", "length", "dtype", "kernels"),
    [
        ("gpu", 4096, "float32", 1),
        ("small", 4096, "float32", 3),
        ("small", 1024, "float64", 1),
        ("small", 1875, "float32", 1),
        ("small", 24, "float32", 1),
    ],
)
def test_rows_that_fit_into_shared_memory_take_one_kernel(profile, length, dtype, kernels):
    compiled, x = Compiled(fft, profile, symbolic=True), normal(71, length, 2, dtype=dtype)
    assert_close(compiled(x), expected(x))
    commands = [command for level in compiled.device.levels for command in level]
    assert sum(isinstance(command, Dispatch) for command in commands) == kernels
