import numpy as np
import pytest
from scipy import signal

import pumice
import pumice.array as xp
from pumice import audio
from tests.support.arrays import sample
from tests.support.sounds import assert_agrees, assert_refused, both_dtypes, on_cpu

WINDOWS = [
    *("bartlett", "blackman", "blackmanharris", "boxcar", "cosine", "hamming", "hann"),
    *(("gaussian", 7), ("kaiser", 8.6), ("tukey", 0), ("tukey", 0.3), ("tukey", 2)),
]
CASES = [
    ((5000,), {}),
    ((1,), {"n_fft": 16}),
    ((1,), {"n_fft": 16, "pad_mode": "reflect"}),
    ((5,), {"n_fft": 16, "pad_mode": "reflect"}),
    ((9,), {"n_fft": 1, "hop_length": 1}),
    ((2, 3, 1001), {"n_fft": 400, "hop_length": 160, "pad_mode": "reflect"}),
    ((2, 997), {"n_fft": 101, "hop_length": 17, "win_length": 64, "pad_mode": "edge"}),
    ((333,), {"n_fft": 64, "win_length": 33, "pad_mode": "symmetric", "window": "hamming"}),
    ((333,), {"n_fft": 64, "center": False, "window": "hamming"}),
    ((64,), {"n_fft": 64, "center": False, "window": "boxcar"}),
    ((300,), {"n_fft": 32, "hop_length": 1}),
    ((300,), {"n_fft": 32, "hop_length": 32, "window": np.linspace(1, 2, 32)}),
]


def scipy_transform(n_fft, hop, window):
    return signal.ShortTimeFFT(signal.get_window(window, n_fft), hop, 1, phase_shift=None)


@both_dtypes
@pytest.mark.filterwarnings("ignore:n_fft=")
@pytest.mark.parametrize(("shape", "settings"), CASES)
def test_stft_is_librosas(shape, settings, dtype):
    librosa = pytest.importorskip("librosa")
    y = sample(shape, dtype)
    expected = librosa.stft(y.astype("float64"), **settings)
    assert_agrees(audio.stft(on_cpu(y), **settings), expected, dtype)


@pytest.mark.parametrize("n_fft", [32, 33])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_windows_are_scipys(window, n_fft):
    y = sample(201, "float64")
    expected = scipy_transform(n_fft, 7, window).stft(y, p0=0, p1=29)
    assert_agrees(
        audio.stft(on_cpu(y), n_fft=n_fft, hop_length=7, window=window), expected, "float64"
    )


@both_dtypes
@pytest.mark.parametrize(("shape", "settings"), CASES)
def test_istft_undoes_stft(shape, settings, dtype):
    y = sample(shape, dtype)
    spectra = audio.stft(on_cpu(y), **settings)
    settings = {key: value for key, value in settings.items() if key != "pad_mode"}
    length = shape[-1] if settings.get("center", True) else None
    restored = audio.istft(spectra, **settings, length=length)
    assert restored.shape[-1] > shape[-1] - 16
    assert_agrees(restored, y[..., : restored.shape[-1]], dtype)


@both_dtypes
@pytest.mark.parametrize(
    ("n_fft", "hop", "window"), [(64, 16, "hann"), (45, 7, "hamming"), (16, 16, "boxcar")]
)
def test_istft_of_any_spectra_is_scipys(n_fft, hop, window, dtype):
    spectra = sample((2, n_fft // 2 + 1, 21), np.result_type(dtype, np.complex64))
    unscaled = spectra.astype("complex128") / signal.get_window(window, n_fft).sum()
    _, expected = signal.istft(unscaled, 1, window, n_fft, n_fft - hop)
    found = audio.istft(on_cpu(spectra), n_fft=n_fft, hop_length=hop, window=window)
    assert_agrees(found, expected, dtype)


@pytest.mark.parametrize("length", [1, 50, 500])
def test_istft_cuts_or_pads_to_a_length(length):
    y = sample(64, "float64")
    spectra = audio.stft(on_cpu(y), n_fft=16, window="hamming")
    found = audio.istft(spectra, window="hamming", length=length)
    assert_agrees(found, np.pad(y, (0, 500))[:length], "float64")


@pytest.mark.parametrize("window", ["hann", "blackman"])
def test_a_sample_that_no_window_reaches_is_zero(window):
    y, settings = sample(64, "float64"), {"n_fft": 16, "center": False, "window": window}
    found = audio.istft(audio.stft(on_cpu(y), **settings), **settings)
    assert_agrees(found, np.append(0, y[1:]), "float64")


@pytest.mark.parametrize(("n_fft", "hop", "dtype"), [(64, 16, "float32"), (15, 4, "float64")])
def test_on_the_gpu(gpu, n_fft, hop, dtype):
    y = sample((2, 1001), dtype)
    spectra = audio.stft(xp.asarray(y, device=gpu), n_fft=n_fft, hop_length=hop)
    expected = scipy_transform(n_fft, hop, "hann").stft(
        y.astype("float64"), p0=0, p1=1000 // hop + 1
    )
    assert_agrees(spectra, expected, dtype)
    assert_agrees(audio.istft(spectra, n_fft=n_fft, hop_length=hop, length=1001), y, dtype)


def test_a_window_may_be_an_array_of_ours():
    y, window = sample(200), signal.get_window("hann", 21)

    def round_trip(y, window):
        settings = {"n_fft": 32, "win_length": 21, "window": window}
        return audio.istft(audio.stft(y, **settings), **settings, length=200)

    named = np.asarray(audio.stft(on_cpu(y), n_fft=32, win_length=21))
    assert_agrees(audio.stft(y, n_fft=32, win_length=21, window=on_cpu(window)), named, "float32")
    for function in (round_trip, pumice.jit(round_trip)):
        assert_agrees(function(on_cpu(y), on_cpu(window)), y, "float32")
    gappy = on_cpu(np.eye(21)[0])
    assert_refused("istft", "cannot be inverted", lambda: round_trip(y, gappy))


def test_a_change_to_a_numpy_window_shows():
    y, window = on_cpu(sample(100)), np.ones(16)
    before = np.asarray(audio.stft(y, n_fft=16, window=window))
    window *= 2
    assert_agrees(audio.stft(y, n_fft=16, window=window), 2 * before, "float32")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_fft": 0}, "n_fft must be a whole number"),
        ({"n_fft": 2**40}, "n_fft must be a whole number"),
        ({"n_fft": "16"}, "n_fft must be a real number"),
        ({"hop_length": 2.5}, "hop_length must be a whole number"),
        ({"win_length": 4096}, "win_length must be a whole number from 1 to 2048"),
        ({"center": False}, "100 samples do not fill a frame of 2048"),
        ({"pad_mode": "mean"}, "pad_mode is one of"),
        ({"window": "hanning"}, "the named windows are"),
        ({"window": "kaiser"}, "the named windows are"),
        ({"window": ("kaiser", 1e4)}, "kaiser window cannot be"),
        ({"window": ("gaussian", 0)}, "gaussian window cannot be"),
        ({"window": np.hanning}, "a window is a name"),
        ({"window": None}, "a window is a name"),
        ({"window": np.ones(5)}, "does not fit a win_length of 2048"),
        ({"window": np.full(2048, np.nan)}, "must be finite"),
    ],
)
def test_stft_refuses(settings, cause):
    assert_refused("stft", cause, lambda: audio.stft(sample(100), **settings))


@pytest.mark.parametrize(
    ("shape", "dtype", "settings", "cause"),
    [
        ((9, 4), "float32", {}, "must be complex"),
        ((9,), "complex64", {}, "expected"),
        ((9, 0), "complex64", {}, "expected"),
        ((9, 4), "complex64", {"n_fft": 32}, "has 17 frequencies, not 9"),
        ((9, 4), "complex64", {"length": 0}, "length must be a whole number"),
        ((9, 4), "complex64", {"hop_length": 16}, "cannot be inverted"),
        ((9, 4), "complex64", {"hop_length": 17, "window": "boxcar"}, "cannot be inverted"),
        ((9, 4), "complex64", {"window": np.zeros(16)}, "cannot be inverted"),
        ((9, 4), "complex64", {"window": np.full(16, 1e-30)}, "cannot be inverted"),
    ],
)
def test_istft_refuses(shape, dtype, settings, cause):
    assert_refused("istft", cause, lambda: audio.istft(sample(shape, dtype), **settings))
