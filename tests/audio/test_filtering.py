import math

import numpy as np
import pytest
from scipy import signal

import pumice.array as xp
from pumice import audio
from tests.support.arrays import sample
from tests.support.sounds import assert_agrees, assert_refused, both_dtypes, on_cpu

SR = 48000
TOLERANCES = {"float32": 2e-5, "float64": 1e-10}
CASCADES = {
    "treble": audio.biquad("lowpass", 6000, SR),
    "rumble": audio.biquad("highpass", 20, SR),
    "hum": audio.biquad("notch", 50, SR, q=30),
    "equaliser": [
        audio.biquad("lowshelf", 200, SR, gain_db=4),
        audio.biquad("peaking", 3000, SR, q=2, gain_db=-6),
    ],
    "scipy": signal.ellip(6, 1, 60, 0.3, output="sos"),
}
cascades = pytest.mark.parametrize("sos", CASCADES.values(), ids=CASCADES)


@pytest.mark.parametrize("frequency", [20, 1000, 23000])
def test_designs_are_scipys(frequency):
    # SciPy's Q is over the digital bandwidth, and the Cookbook's over the analogue one.
    angle = 2 * math.pi * frequency / SR
    scipys_q = angle / (2 * math.atan(math.sin(angle) / (2 * 5)))
    for kind, q, expected in [
        ("lowpass", math.sqrt(0.5), signal.butter(2, frequency, "lowpass", fs=SR)),
        ("highpass", math.sqrt(0.5), signal.butter(2, frequency, "highpass", fs=SR)),
        ("bandpass", 5, signal.iirpeak(frequency, scipys_q, SR)),
        ("notch", 5, signal.iirnotch(frequency, scipys_q, SR)),
    ]:
        found = audio.biquad(kind, frequency, SR, q=q)
        np.testing.assert_allclose(found, np.concatenate(expected), rtol=0, atol=1e-12)


@pytest.mark.parametrize("gain_db", [-9, 0, 15])
def test_other_designs_are_the_cookbooks(gain_db):
    A, angle, q = 10 ** (gain_db / 40), 2 * math.pi * 700 / SR, 1.3
    cos, alpha = math.cos(angle), math.sin(angle) / (2 * q)

    def shelf(sign):
        middle, slope = (A + 1) + sign * (A - 1) * cos, 2 * math.sqrt(A) * alpha
        return np.array([middle + slope, -2 * (sign * (A - 1) + (A + 1) * cos), middle - slope])

    def poles(damping):
        return np.array([1 + damping, -2 * cos, 1 - damping])

    for kind, gain, b, a in [
        ("allpass", None, poles(-alpha), poles(alpha)),
        ("peaking", gain_db, poles(alpha * A), poles(alpha / A)),
        ("lowshelf", gain_db, A * shelf(-1), shelf(1)),
        ("highshelf", gain_db, A * shelf(1), shelf(-1)),
    ]:
        found = audio.biquad(kind, 700, SR, q=q, gain_db=gain)
        np.testing.assert_allclose(found, np.append(b, a) / a[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "levels"), [("peaking", [0, 6, 0]), ("lowshelf", [6, 3, 0]), ("highshelf", [0, 3, 6])]
)
def test_gains_are_in_decibels(kind, levels):
    _, response = signal.freqz_sos(audio.biquad(kind, 700, SR, gain_db=6), [0, 700, SR / 2], fs=SR)
    np.testing.assert_allclose(20 * np.log10(abs(response)), levels, atol=1e-9)


@both_dtypes
@cascades
def test_sosfilt_is_scipys(sos, dtype):
    for shape in [(1,), (2, 3, 4999)]:
        y = sample(shape, dtype)
        expected = signal.sosfilt(sos, y.astype("float64"))
        assert_agrees(audio.sosfilt(sos, on_cpu(y)), expected, dtype, TOLERANCES)


@both_dtypes
@cascades
def test_a_stream_is_filtered_as_the_whole(sos, dtype):
    y, state, parts = sample((2, 1500), dtype), 0, []
    for chunk in np.split(y, [1, 500, 999], axis=1):
        part, state = audio.sosfilt(sos, on_cpu(chunk), zi=state)
        parts.append(part)
    expected = signal.sosfilt(sos, y.astype("float64"))
    assert_agrees(xp.concat(parts, 1), expected, dtype, TOLERANCES)


@pytest.mark.parametrize(("cascade", "dtype"), [("treble", "float32"), ("rumble", "float64")])
def test_float32_is_widened_only_where_rounding_would_change_the_filter(cascade, dtype):
    y, state = audio.sosfilt(CASCADES[cascade], sample(9), zi=0)
    assert (y.dtype, state.dtype) == ("float32", dtype)


def test_the_state_is_scipys():
    sos, y, zi = CASCADES["scipy"], sample((2, 99), "float64"), sample((3, 2, 2), "float64")
    pairs = zip(audio.sosfilt(sos, on_cpu(y), zi=zi), signal.sosfilt(sos, y, zi=zi), strict=True)
    for found, expected in pairs:
        assert_agrees(found, expected, "float64", TOLERANCES)


def test_on_the_gpu(gpu):
    sos, y = CASCADES["treble"], sample((2, 333))
    found = audio.sosfilt(sos, xp.asarray(y, device=gpu), zi=0)
    expected = signal.sosfilt(sos, y.astype("float64"), zi=np.zeros((1, 2, 2)))
    for pair in zip(found, expected, strict=True):
        assert_agrees(*pair, "float32", TOLERANCES)


@pytest.mark.parametrize(
    ("kind", "frequency", "options", "cause"),
    [
        ("low", 100, {}, "the kind is one of"),
        ("lowpass", 24000, {}, "not below the Nyquist frequency"),
        ("lowpass", 0, {}, "must be positive"),
        ("lowpass", 1e-9, {}, "unstable"),
        ("lowpass", 100, {"q": 0}, "q must be positive"),
        ("lowpass", 100, {"q": 1e-320}, "unstable"),
        ("lowpass", 100, {"gain_db": 3}, "takes no gain_db"),
        ("peaking", 100, {}, "needs a gain_db"),
        ("peaking", 100, {"gain_db": 1e6}, "must be within"),
    ],
)
def test_biquad_refuses(kind, frequency, options, cause):
    assert_refused("biquad", cause, lambda: audio.biquad(kind, frequency, SR, **options))


@pytest.mark.parametrize(
    ("sos", "zi", "cause"),
    [
        (np.ones(5), None, "sos must have shape"),
        (np.full(6, np.nan), None, "must be finite"),
        (np.full(6, 2), None, "must be all ones"),
        (CASCADES["treble"], np.zeros(2), "zi must have shape"),
        (CASCADES["treble"], 1j, "zi must hold real numbers"),
    ],
)
def test_sosfilt_refuses(sos, zi, cause):
    assert_refused("sosfilt", cause, lambda: audio.sosfilt(sos, sample(9), zi=zi))
