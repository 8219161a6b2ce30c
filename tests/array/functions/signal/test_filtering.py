from functools import partial

import numpy as np
import pytest
from scipy import signal

import pumice
import pumice.array as xp
from tests.support import agreement
from tests.support.arrays import assert_same, sample
from tests.support.running import counted

agree = partial(agreement.agree, library=signal)
both_refuse = partial(agreement.both_refuse, library=signal)
B, A = signal.butter(4, 0.3)
SOS = signal.butter(4, 0.3, output="sos")
FILTERS = {
    "butterworth": (B, A),
    "one pole": ([0.1], [2, -1.8]),
    "integrator": ([1], [1, -1]),
    "oscillator": ([0, 1], [1, -2 * np.cos(0.3), 1]),
    "unstable": ([1], [1, -1, -1]),
    "gain": ([3.0], [2]),
    "no feedback": (sample(5, "float64"), 2),
    "zero feedback": ([1, 2], [1, 0, 0]),
    "long numerator": (sample(90, "float64"), [1, -0.9]),
    "comb": ([1], [1, *[0] * 69, -0.7]),
    "complex": ([1, 0.5j], [1, -0.6 - 0.7j]),
}


@pytest.mark.parametrize("name", FILTERS)
def test_filters(name):
    b, a = FILTERS[name]
    zi = sample(max(np.size(b), np.size(a)) - 1, "float64")
    for length in (1, 3, 64, 128, 700):
        agree("lfilter", b, a, sample(length, "float64"), zi=zi)
    agree("lfilter", b, a, sample(257, "float64"))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axes(axis):
    x = np.moveaxis(sample((2, 3, 70), "float64"), -1, axis)
    agree("lfilter", B, A, x, axis, np.moveaxis(sample((2, 1, 4)), -1, axis))
    agree("sosfilt", SOS, x, axis, np.stack([np.moveaxis(sample((2, 3, 2)), -1, axis)] * 2))


@pytest.mark.parametrize("dtype", agreement.DTYPES)
def test_dtypes(dtype):
    x = sample(100, dtype)
    agree("lfilter", B, A, x)
    agree("sosfilt", SOS.astype("float32"), x)


def test_integers_alone_give_float64():
    assert_same(xp.lfilter([1], [1, -1], [1, 2, 3]), np.array([1.0, 3, 6]))


def test_an_empty_signal_keeps_the_state():
    assert_same(xp.lfilter(B, A, np.zeros(0), zi=np.ones(4)), (np.zeros(0), np.ones(4)))
    assert_same(xp.sosfilt(SOS, np.zeros((0, 5))), np.zeros((0, 5)))


def error(found, exact):
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


DESIGNS = [(4, 0.2), (8, 0.2), (4, 0.02), (6, 0.1, "high"), (3, (0.2, 0.3), "band")]
NARROW = [(8, 0.05), (4, 0.002), (2, 0.0002), (8, 0.9), (4, 0.0001)]


def assert_as_accurate(name, coefficients, x, device):
    """Against SciPy in the next wider dtype, with the same rounded coefficients."""
    wider = np.float64 if x.dtype == np.float32 else np.longdouble
    if np.finfo(wider).eps == np.finfo(x.dtype).eps:
        pytest.skip("this platform has no float wider than float64")
    given = [*(c.astype(x.dtype) for c in coefficients), x]
    exact = getattr(signal, name)(*(c.astype(wider) for c in given))
    ours = getattr(xp, name)(*given[:-1], xp.asarray(x, device=device))
    assert ours.dtype == x.dtype
    theirs = error(getattr(signal, name)(*given), exact)
    assert error(ours, exact) < 4 * max(theirs, np.finfo(x.dtype).eps)


@pytest.mark.parametrize("design", DESIGNS + NARROW, ids=str)
def test_as_accurate_as_scipy(design):
    for dtype in ("float32", "float64"):
        x = sample(50_000, dtype) + 1
        assert_as_accurate("sosfilt", [signal.butter(*design, output="sos")], x, "cpu")
        if dtype == "float64" or design in DESIGNS:  # in float32, the others are unstable
            assert_as_accurate("lfilter", signal.butter(*design), x, "cpu")


def test_as_accurate_on_the_gpu(gpu):
    assert_as_accurate("lfilter", signal.butter(4, 0.02), sample(5000), gpu)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_sample_spoils_none_before_it(bad):
    x = sample((2, 300), "float64")
    x[0, 150] = bad
    agree("lfilter", B, 1, x)
    for name, *coefficients in (("lfilter", B, A), ("sosfilt", SOS)):
        expected = getattr(signal, name)(*coefficients, x)
        expected[0, 151:] = np.nan  # SciPy's first few may be infinite
        assert_same(getattr(xp, name)(*coefficients, xp.asarray(x, device="cpu")), expected)


def test_an_unstable_filter_is_silent_before_its_input():
    x = np.zeros(5000)
    x[-20] = 1
    agree("lfilter", [1], [1, -2], x)


def test_the_dispatches_grow_with_the_logarithm_of_the_length(gpu):
    def spent_on(length):
        sos = signal.butter(2, 0.0002, output="sos")
        return counted(lambda: assert_as_accurate("sosfilt", [sos], sample(length), gpu))

    short, long = spent_on(1000), spent_on(64_001)
    assert long["dispatches"] < 3 * short["dispatches"]
    assert not spent_on(70_000)["kernels_compiled"]


def test_in_pieces_under_jit():
    step = pumice.jit(lambda x, state: xp.sosfilt(SOS, x, zi=state))
    x, state, pieces = sample(300, "float64"), np.zeros((2, 2)), []
    for piece in np.split(x, 3):
        y, state = step(xp.asarray(piece, device="cpu"), state)
        pieces.append(y)
    assert_same(xp.concat(pieces), signal.sosfilt(SOS, x))


def test_errors():
    x = sample(9)
    for args in (([], A, x), ([B], A, x), (B, [0, 1], x), (B, A, x, 1), (B, A, x, 0, np.ones(3))):
        both_refuse("lfilter", *args)
    for args in ((SOS[:, :5], x), (SOS * 2, x), (SOS, x, 0, np.ones((2, 3)))):
        both_refuse("sosfilt", *args)
    with pytest.raises(ValueError, match=r"lfilter: .* finite"):
        xp.lfilter([np.nan], A, x)
    with pytest.raises(pumice.Error, match=r"lfilter: .* close over"):
        pumice.jit(xp.lfilter)(B, A, x)
    with pytest.raises(pumice.UnsupportedError, match="lfilter: the order"):
        xp.lfilter(B, np.ones(2000), x)
