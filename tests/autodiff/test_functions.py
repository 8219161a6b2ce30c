"""The gradients of array functions, which come from those of the primitives."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support import slopes
from tests.support.arrays import sample

LA = xp.linalg


def assigned(x, y):
    x = x.copy()
    x[1:, ::2] = y
    x[0] *= x[1]
    x[x > 1] = 0
    x[xp.asarray([0, 2]), 1] += y[0]
    return x


def positive(x):
    return x @ x.T + xp.eye(len(x))


def complex_(*shape):
    return sample(shape, "complex128")


CASES = {
    "statistics": (lambda x: (xp.mean(x, 0), xp.std(x, 1), xp.var(x), xp.cov(x)), (3, 4)),
    "order": (lambda x: (xp.sort(x), xp.median(x, 0), xp.quantile(x, 0.3), xp.ptp(x)), (3, 4)),
    "indexing": (lambda x: (x[[0, 0, 2]], x[x > 0], x[1, ::-1], xp.diag(x), xp.tril(x)), (3, 3)),
    "assignment": (assigned, (3, 4), (2, 2)),
    "shapes": (lambda x: (xp.roll(x, 1), xp.tile(x, 2), xp.repeat(x, 2, 0), xp.kron(x, x)), (2, 3)),
    "einsum": (lambda a, b: xp.einsum("ii,ijk->kj", a, b), (2, 2), (2, 3, 2)),
    "calculus": (lambda x: (xp.diff(x), xp.gradient(x), xp.trapezoid(x), xp.polyval(x, x)), 5),
    "interp": (lambda x, y: xp.interp(x, xp.linspace(-3, 3, 5), y), 4, 5),
    "convolve": (lambda a, b: xp.convolve(a, b, "same"), 7, 3),
    "lfilter": (lambda x: xp.lfilter([1, 0.5], [1, -0.3, 0.1], x), 9),
    "rounding": (lambda x: (xp.clip(x, -0.5, 0.5), x % 0.7, xp.floor(x) * x, xp.sinc(x)), 6),
    "i0": (xp.i0, 5),
    "missing": (lambda x: xp.nanstd(xp.where(x > 0.5, xp.nan, x)), 9),
    "norms": (lambda x: (LA.norm(x), LA.vector_norm(x, ord=3), LA.norm(x, 1)), (3, 3)),
    "solve": (LA.solve, (4, 4), (4, 2)),
    "inverse": (lambda x: (LA.inv(x), LA.det(x), LA.slogdet(x)[1]), (3, 3)),
    "cholesky": (lambda x: LA.cholesky(positive(x)), (3, 3)),
    "qr": (LA.qr, (4, 3)),
    "real fft": (lambda x: (xp.fft.rfft(x), xp.fft.irfft(xp.fft.rfft(x) ** 2, 7)), 7),
    "complex fft": (xp.fft.fft2, complex_(2, 3)),
    "complex arithmetic": (lambda z: (z * z / (1 + z), abs(z), xp.angle(z), z @ z), complex_(4)),
    "complex functions": (
        lambda z: (xp.exp(z), xp.log(z), xp.sqrt(z), xp.tanh(z), xp.asin(z), z**z),
        complex_(4),
    ),
    "loop": (lambda x, w: pumice.loop(300, lambda i, y: y + xp.sin(y * w) / 300, x), 2, 2),
    "cond": (lambda x: pumice.cond(x[0] > 0, xp.sin, xp.exp, x), 3),
}


@pytest.mark.parametrize("name", CASES)
def test_function(name):
    slopes.check(*CASES[name])


@pytest.mark.parametrize("name", ["statistics", "order", "einsum", "solve", "real fft", "convolve"])
def test_second_derivatives(name):
    function, *shapes = CASES[name]
    total = slopes.weighed(function)
    slopes.check(pumice.grad(lambda *x: xp.sin(total(*x)), range(len(shapes))), *shapes)


def test_second_derivatives_where_the_first_is_zero():
    assert pumice.grad(pumice.grad(lambda x: xp.sin(x) ** 2))(0.0) == 2


def test_a_branch_that_is_not_taken_spoils_nothing(device):
    x = xp.asarray([-1, 0, 4, 200], xp.float32, device=device)
    found = pumice.grad(lambda x: xp.sum(xp.where(x > 0, xp.sqrt(x), xp.exp(x))))(x)
    np.testing.assert_allclose(found, [np.exp(-1), 1, 0.25, 0.5 / 200**0.5], rtol=1e-6)
    np.testing.assert_array_equal(pumice.grad(lambda x: xp.sum(1 / (1 + xp.exp(x))))(x)[3], 0)


def test_corners():
    zeros = xp.zeros(4)
    assert not pumice.grad(LA.norm)(zeros).any()
    assert not pumice.grad(lambda x: xp.sum(abs(x)))(zeros).any()
    np.testing.assert_array_equal(pumice.grad(xp.max)(zeros), [0.25] * 4)
    np.testing.assert_array_equal(pumice.grad(lambda x: xp.sum(x**0.0 + x**3))(zeros), zeros)
    assert xp.isnan(pumice.grad(lambda x: xp.sum(x * x))(zeros + xp.nan)).all()
