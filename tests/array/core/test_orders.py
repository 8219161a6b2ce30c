"""`reshape` and `ravel` give a view where NumPy's do, which depends on its order in memory."""

import itertools

import numpy as np
import pytest

import pumice
import pumice.array as xp

RESULTS = {
    "unary": lambda np, x: -x,
    "with a number": lambda np, x: 2 * x + 1,
    "with a row": lambda np, x: x + x[0, 0],
    "with another order": lambda np, x: x + x.copy(),
    "of a slice": lambda np, x: x[::-1, 1:] * 2,
    "astype": lambda np, x: x.astype("float32"),
    "astype in row-major order": lambda np, x: x.astype("float32", order="C"),
    "copy": lambda np, x: np.copy(x),
    "the method copy": lambda np, x: x.copy(),
    "contiguous": lambda np, x: np.ascontiguousarray(x + 1),
    "like": lambda np, x: np.ones_like(x),
    "where": lambda np, x: np.where(x > 5, x, 0),
    "sum": lambda np, x: x.sum(1),
    "mean": lambda np, x: x.mean(0, keepdims=True),
    "cumsum": lambda np, x: x.cumsum(1),
    "sort": lambda np, x: np.sort(x),
    "concat": lambda np, x: np.concatenate([x, x], 1),
    "gradient": lambda np, x: np.gradient(x, axis=0),
    "fft": lambda np, x: np.fft.fft(x),
    "from the host": lambda np, x: np.asarray(x.__array__().copy("F")),
}
VIEWS = (
    lambda y: y.reshape(-1),
    lambda y: y.T.ravel(),
    lambda y: y[1:].reshape(-1, y.shape[-1]),
    lambda y: y.real.T.reshape(y.shape[-1], -1),
    lambda y: y[..., ::2],
    lambda y: y.reshape(*y.shape, 1),
)


@pytest.mark.parametrize("name", RESULTS)
def test_an_assignment_reaches_what_it_does_in_numpy(name):
    def written(np, axes, view):
        y = RESULTS[name](np, np.arange(24.0).reshape(2, 3, 4).transpose(axes))
        z = view(y)
        z *= -1
        y += 100
        return y, z

    for case in itertools.product([(0, 1, 2), (2, 1, 0), (1, 2, 0)], VIEWS):
        for ours, theirs in zip(written(xp, *case), written(np, *case), strict=True):
            np.testing.assert_allclose(np.asarray(ours), theirs, rtol=1e-12)


def test_a_view_of_a_computed_transpose_under_jit(device):
    def scaled(x):
        y = x.T * 2
        y.T.reshape(-1)[1:3] = 0
        y.reshape(-1)[:] = 7
        return y

    x = np.arange(6, dtype="float32").reshape(2, 3)
    assert pumice.jit(scaled)(xp.asarray(x, device=device)).tolist() == scaled(x).tolist()
