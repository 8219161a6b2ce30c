import numpy as np
import pytest
from scipy import fft

import pumice.array as xp
from pumice import audio
from tests.support.arrays import sample
from tests.support.sounds import assert_agrees, assert_refused, both_dtypes, on_cpu

pytestmark = pytest.mark.filterwarnings("ignore:n_fft=")

SPEECH = {"sr": 16000, "n_fft": 400, "hop_length": 160, "n_mels": 40}
CASES = [
    ((5001,), {}),
    ((1,), SPEECH),
    ((2, 3, 1777), {**SPEECH, "htk": True, "fmin": 20, "fmax": 7600, "pad_mode": "reflect"}),
    ((999,), {**SPEECH, "n_fft": 255, "win_length": 200, "power": 1, "center": False}),
    ((999,), {**SPEECH, "power": 1.5, "window": "hamming", "fmin": 1200}),
]


@pytest.fixture
def librosa():
    return pytest.importorskip("librosa")


def of_each_clip(function, x, rank):
    results = [function(clip.astype("float64")) for clip in x.reshape(-1, *x.shape[-rank:])]
    return np.reshape(results, (*x.shape[:-rank], *results[0].shape))


@both_dtypes
@pytest.mark.parametrize("norm", ["slaney", None])
@pytest.mark.parametrize("htk", [False, True])
@pytest.mark.parametrize(
    ("sr", "n_fft", "bands"),
    [(22050, 2048, {}), (8000, 255, {"n_mels": 1}), (44100, 999, {"n_mels": 7, "fmax": 900})],
)
def test_mel_filters_are_librosas(librosa, sr, n_fft, bands, htk, norm, dtype):
    settings = {"sr": sr, "n_fft": n_fft, "htk": htk, "norm": norm, **bands}
    expected = librosa.filters.mel(**settings, dtype="float64")
    assert_agrees(audio.mel_filters(**settings, dtype=dtype, device="cpu"), expected, dtype)


def test_mel_filters_are_the_callers_own():
    before = np.asarray(audio.mel_filters(8000, 64, n_mels=4))
    audio.mel_filters(8000, 64, n_mels=4)[...] = 0
    assert before.any()
    np.testing.assert_array_equal(np.asarray(audio.mel_filters(8000, 64, n_mels=4)), before)


@both_dtypes
@pytest.mark.parametrize(("shape", "settings"), CASES)
def test_melspectrogram_is_librosas(librosa, shape, settings, dtype):
    y = sample(shape, dtype)
    expected = librosa.feature.melspectrogram(y=y.astype("float64"), **settings, dtype="float64")
    assert_agrees(audio.melspectrogram(y=on_cpu(y), **settings), expected, dtype)


@both_dtypes
@pytest.mark.parametrize("extra", [{}, {"n_mfcc": 13, "lifter": 22, "mel_norm": None}])
@pytest.mark.parametrize(("shape", "settings"), CASES)
def test_mfcc_is_librosas(librosa, shape, settings, extra, dtype):
    y = sample(shape, dtype)
    y *= np.geomspace(1, 1e-6, y.size).reshape(shape)  # clips that differ by more than top_db
    expected = of_each_clip(
        lambda y: librosa.feature.mfcc(y=y, **settings, **extra, dtype="float64"), y, 1
    )
    assert_agrees(audio.mfcc(on_cpu(y), **settings, **extra), expected, dtype)


@both_dtypes
@pytest.mark.parametrize(
    "settings", [{}, {"ref": np.max}, {"ref": 0.01, "top_db": None, "amin": 1e-5}, {"top_db": 9}]
)
def test_power_to_db_is_librosas_for_each_clip(librosa, settings, dtype):
    power = sample((3, 5, 7), dtype) ** 8 * np.array([1, 1e-9, 0], dtype)[:, None, None]
    expected = of_each_clip(lambda clip: librosa.power_to_db(clip, **settings), power, 2)
    assert_agrees(audio.power_to_db(on_cpu(power), **settings), expected, dtype)


def test_power_to_db_of_few_axes():
    assert_agrees(audio.power_to_db(100.0), 20, "float64")
    assert_agrees(audio.power_to_db([1, 1e-20], ref=[10, 1]), [-10, -90], "float64")


def test_on_the_gpu(gpu):
    y, settings = sample((2, 1001)), {"n_fft": 64, "hop_length": 16}
    filters = audio.mel_filters(8000, 64, n_mels=10, device=gpu)
    spectra = np.asarray(audio.stft(on_cpu(y.astype("float64")), **settings))
    power = np.asarray(filters) @ np.abs(spectra) ** 2
    levels = np.maximum(10 * np.log10(power), 10 * np.log10(power.max((1, 2), keepdims=True)) - 20)

    y = xp.asarray(y, device=gpu)
    mel = audio.melspectrogram(y, 8000, n_mels=10, **settings)
    assert_agrees(mel, power, "float32")
    assert_agrees(audio.power_to_db(mel, top_db=20), levels, "float32")
    cepstra = audio.mfcc(y, 8000, n_mels=10, n_mfcc=5, top_db=20, **settings)
    assert_agrees(cepstra, fft.dct(levels, axis=1, norm="ortho")[:, :5], "float32")


@pytest.mark.parametrize("function", [audio.melspectrogram, audio.mfcc])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"n_fft": 64}, r"\d+ of 128 mel bands are empty"),
        ({"n_mels": 0}, "n_mels must be a whole number"),
        ({"n_mels": 10**9}, "need over"),
        ({"sr": 0}, "sr must be positive"),
        ({"sr": float("nan")}, "sr must be finite"),
        ({"fmax": 12000}, "above the Nyquist frequency of 11025"),
        ({"fmin": -1}, "fmin must be at least 0"),
        ({"fmin": 500, "fmax": 500}, "must be below"),
        ({"power": 0}, "power must be positive"),
    ],
)
def test_features_refuse(function, settings, cause):
    assert_refused(function.__name__, cause, lambda: function(sample(100), **settings))


@pytest.mark.parametrize(
    ("name", "arguments", "settings", "cause"),
    [
        ("mfcc", [[0.0]], {"n_mfcc": 129}, "n_mfcc must be a whole number from 1 to 128"),
        ("mfcc", [[0.0]], {"lifter": -1}, "lifter must be at least 0"),
        ("mel_filters", [8000, 512], {"norm": 1}, "norm is one of"),
        ("mel_filters", [8000, 512], {"dtype": "int32"}, "must be a real float"),
        ("power_to_db", [[1j]], {}, "must hold real floats"),
        ("power_to_db", [[[]]], {}, "are empty"),
        ("power_to_db", [[1.0]], {"amin": 0}, "amin must be at least"),
        ("power_to_db", [np.ones(2, "float32")], {"amin": 1e-50}, "amin must be at least"),
        ("power_to_db", [[1.0]], {"top_db": -1}, "top_db must be at least 0"),
        ("power_to_db", [[1.0]], {"ref": "max"}, "ref must be a real number"),
        ("power_to_db", [[1.0]], {"ref": max}, "ref must be a reduction"),
        ("power_to_db", [np.ones(2)], {"ref": np.ones(3)}, "cannot be broadcast"),
    ],
)
def test_other_refusals(name, arguments, settings, cause):
    assert_refused(name, cause, lambda: getattr(audio, name)(*arguments, **settings))
