import numpy as np
import pytest
from scipy import signal

import pumice.array as xp
from pumice import audio
from tests.support.arrays import sample
from tests.support.sounds import assert_agrees, assert_refused, both_dtypes, on_cpu

RATES = [
    *((44100, 16000), (44100, 48000), (48000, 44100), (48000, 16000), (8000, 16000), (3, 2)),
    *((16000, 16000), (1, 1000), (5000, 1), (97, 101), (44100, 44101)),
]


def expected(y, orig_sr, target_sr, **options):
    return signal.resample_poly(y.astype("float64"), target_sr, orig_sr, axis=-1, **options)


@both_dtypes
@pytest.mark.parametrize(("orig_sr", "target_sr"), RATES)
def test_it_is_scipys(orig_sr, target_sr, dtype):
    long = min(2 * orig_sr + 77, 90_001)
    for shape in [(1,), (2, 3, 7), (long,)]:
        y = sample(shape, dtype)
        found = audio.resample(on_cpu(y), orig_sr, target_sr)
        assert_agrees(found, expected(y, orig_sr, target_sr), dtype)


@pytest.mark.parametrize("window", ["hann", "cosine", ("kaiser", 14), ("gaussian", 9)], ids=str)
def test_other_windows(window):
    y = sample(101, "float64")
    found = audio.resample(on_cpu(y), 3, 2, window=window)
    assert_agrees(found, expected(y, 3, 2, window=window), "float64")


@pytest.mark.parametrize(
    ("orig_sr", "target_sr", "dtype"), [(44100, 16000, "float32"), (2, 3, "float64")]
)
def test_on_the_gpu(gpu, orig_sr, target_sr, dtype):
    y = sample((2, 1999), dtype)
    found = audio.resample(xp.asarray(y, device=gpu), orig_sr, target_sr)
    assert_agrees(found, expected(y, orig_sr, target_sr), dtype)


def test_the_same_rate_gives_a_copy():
    y = on_cpu(np.ones(3))
    audio.resample(y, 8000, 8000.0)[0] = 0
    assert float(y[0]) == 1


@pytest.mark.parametrize(
    ("rates", "options", "cause"),
    [
        ((0, 8000), {}, "orig_sr must be a whole number"),
        ((8000, 8000.5), {}, "target_sr must be a whole number"),
        ((200_001, 200_000), {}, "its terms may be at most 200000"),
        ((1, 2), {"window": np.ones(5)}, "the named windows are"),
    ],
)
def test_it_refuses(rates, options, cause):
    assert_refused("resample", cause, lambda: audio.resample(sample(9), *rates, **options))
