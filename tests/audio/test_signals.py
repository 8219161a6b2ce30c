"""What holds for every function of a signal: dtypes, batches, laziness and tracing."""

from functools import partial
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import audio
from pumice.audio import tables
from tests.support.arrays import assert_same, sample
from tests.support.running import measured
from tests.support.sounds import assert_refused, on_cpu

BANDS = {"sr": 8000, "n_fft": 128, "hop_length": 32, "n_mels": 20}
FUNCTIONS = {
    "stft": partial(audio.stft, n_fft=128),
    "melspectrogram": partial(audio.melspectrogram, **BANDS),
    "mfcc": partial(audio.mfcc, **BANDS),
    "resample": partial(audio.resample, orig_sr=44100, target_sr=48000),
    "sosfilt": partial(audio.sosfilt, audio.biquad("lowpass", 1000, 8000)),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def round_trip(y):
    return audio.istft(audio.stft(y, n_fft=128), length=y.shape[-1])


def counted(call):
    with measured() as changes:
        result = call()
    return result, changes


@each_function
@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.zeros(99, "int16"), "scale integer PCM first"),
        (np.zeros(99, "complex64"), "must hold real floats"),
        (np.zeros((2, 0)), "has no samples"),
        (1.0, "has no samples"),
        ("speech.wav", "must be an array of numbers"),
    ],
)
def test_what_is_no_signal_is_refused(name, y, cause):
    assert_refused(name, cause, lambda: FUNCTIONS[name](y))


@each_function
def test_float16_is_taken_as_float32(name):
    y = sample(300, "float16")
    assert_same(FUNCTIONS[name](on_cpu(y)), np.asarray(FUNCTIONS[name](y.astype("float32"))))


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), round_trip])
def test_a_batch_may_be_empty(function):
    assert np.asarray(function(np.zeros((0, 300)))).shape == (0, *function(np.zeros(300)).shape)


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), round_trip])
def test_under_jit(function):
    traced = pumice.jit(function)
    for shape, seed in [((2, 300), 0), ((2, 300), 1), (411, 0)]:
        y = on_cpu(sample(shape, seed=seed))
        assert_same(traced(y), np.asarray(function(y)))


def test_a_float_setting_may_change_under_jit():
    def features(y, cutoff):
        y = audio.sosfilt(audio.biquad("lowpass", cutoff, 8000), y)
        return audio.power_to_db(audio.melspectrogram(y, **BANDS, fmax=cutoff), ref=cutoff)

    y, traced = on_cpu(sample(300)), pumice.jit(features)
    for cutoff in (3000.0, 3500.0):
        assert_same(traced(y, cutoff), np.asarray(features(y, cutoff)))


@pytest.mark.parametrize(
    ("function", "most_kernels"),
    [(round_trip, 9), (FUNCTIONS["mfcc"], 8), (FUNCTIONS["resample"], 3)],
)
def test_another_length_costs_only_its_kernels(unchecked, function, most_kernels):
    function(xp.asarray(sample((2, 1000)), device=unchecked)).compute()
    for length in (1001, 1024, 1470, 150):
        y = xp.asarray(sample((2, length)), device=unchecked)
        result, recording = counted(partial(function, y))
        _, running = counted(result.compute)
        assert recording["dispatches"] == recording["bytes_uploaded"] == 0
        assert recording["bytes_downloaded"] == running["bytes_downloaded"] == 0
        assert running["kernels_compiled"] == 0
        assert running["bytes_uploaded"] < 64  # Python's numbers travel with each call
        assert len(pumice.explain(result).kernels) <= most_kernels


def test_the_tables_that_were_used_longest_ago_go_first():
    make = mock.Mock(side_effect=lambda _: np.zeros(100))
    with mock.patch.object(tables, "_MOST_BYTES", 1600):
        for setting in (1, 2, 1, 3, 1, 2):
            tables.table(make, setting, dtype=np.dtype("float64"), device="cpu")
    assert [call.args[0] for call in make.call_args_list] == [1, 2, 3, 2]
