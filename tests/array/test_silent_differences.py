"""Where NumPy writes through a view or raises, so do we."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.sweeps import covering

EQUATIONS = ("iij->ij", "iij->ji", "iii->i", "kji", "ijk->kij", "...i->i...", "i...i", "iji->j")


@pytest.mark.parametrize("equation", EQUATIONS)
@pytest.mark.parametrize("key", [np.s_[:3, :3, :3], np.s_[::-1, 1:, 1:]])
def test_einsum_gives_a_view_unless_it_sums(equation, key):
    def written(np):
        base = np.arange(48.0).reshape(3, 4, 4)
        result = np.einsum(equation, base[key])
        result[1:] *= -1
        base += 100
        return base.tolist(), result.tolist()

    assert written(xp) == written(np)


def test_einsum_sets_a_diagonal(device):
    a = xp.zeros((3, 3), device=device)
    np.einsum("ii->i", a)[:] = 1
    assert a.tolist() == np.eye(3).tolist()


def test_einsum_takes_no_diagonal_of_unequal_axes():
    with pytest.raises(ValueError, match="unequal"):
        xp.einsum("ii->i", xp.ones((1, 3)))


REFUSED = {
    "negative power": (lambda np, n: 10**-n, [0, 1, 2], [0, -1, -2]),
    "no negative power": (lambda np, n: np.pow(np.arange(3), n), [2, -1, 0], [2, 1, 0]),
    "out of bounds": (lambda np, n: np.unravel_index(n, (2, 2))[0], [1, 4], [1, 3]),
    "all NaN": (lambda np, x: np.nanargmax(x), [np.nan, np.nan], [np.nan, 1.0]),
    "ascend or descend": (lambda np, b: np.digitize(np.arange(3), b), [0, 2, 1], [0, 1, 2]),
    "must ascend": (lambda np, e: np.histogram(np.arange(3), e)[0], [0, 2, 1], [0, 1, 2]),
    "be negative": (lambda np, w: np.cov(np.arange(3), aweights=w), [1.0, -1, 3], [1.0, 1, 3]),
}


@pytest.mark.parametrize("message", REFUSED)
@pytest.mark.parametrize("wrap", [lambda f: f, pumice.jit], ids=["eager", "jit"])
@covering("message wrap", "device")
def test_values_that_numpy_refuses(device, wrap, message):
    function, bad, good = REFUSED[message]
    ours = wrap(lambda x: function(xp, x))
    found = np.asarray(ours(xp.asarray(good, device=device)))
    np.testing.assert_allclose(found, function(np, np.array(good)), rtol=1e-6)
    with pytest.raises(ValueError, match=message):
        np.asarray(ours(xp.asarray(bad, device=device)))


@pytest.mark.parametrize("exponents", [[1, -1], np.int8([1, -1]), np.int8(-1), -1])
def test_negative_powers_from_the_host(exponents):
    with pytest.raises(ValueError, match="negative power"):
        xp.arange(2) ** exponents
