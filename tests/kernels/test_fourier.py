import numpy as np
import pytest

from pumice.ops.fourier import fft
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
