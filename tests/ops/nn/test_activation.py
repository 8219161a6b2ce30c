"""Activations, and the derivatives of their logarithms, keep their relative accuracy."""

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest
from scipy import special

import pumice
import pumice.array as xp
from pumice import nn


@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float32", 2e-5), ("float64", 1e-12), (ml_dtypes.bfloat16, 8e-3)]
)
def test_gelu_in_both_tails(device, dtype, rtol):
    x = np.linspace(-12.75, 13, 1031).astype(dtype)
    found, wide = np.asarray(nn.gelu(xp.asarray(x, device=device))), x.astype("float64")
    np.testing.assert_allclose(found.astype("float64"), wide * special.ndtr(wide), rtol=rtol)


def test_gelu_of_extreme_values(device):
    x = np.float32([-3e38, -20, 0, 3e38, np.inf, np.nan])
    np.testing.assert_array_equal(nn.gelu(xp.asarray(x, device=device)), np.maximum(x, 0))


def log_sigmoid(x):
    return -mp.log1p(mp.exp(-x))


def derivative(function):
    return pumice.grad(lambda x: xp.sum(function(x)))


LOGARITHMS = {
    "sigmoid": (lambda x: xp.log(nn.sigmoid(x)), log_sigmoid),
    "base 2": (lambda x: xp.log2(nn.sigmoid(x)), lambda x: log_sigmoid(x) / mp.log(2)),
    "softmax": (lambda x: xp.log(nn.softmax(xp.stack([x, 0 * x], -1)))[:, 0], log_sigmoid),
}


@pytest.mark.parametrize("name", LOGARITHMS)
def test_two_derivatives_of_the_logarithm_of_a_probability(device, name):
    function, exact = LOGARITHMS[name]
    points = np.float32([-60, -17, 0.5, 17, 60])
    for order in (1, 2):
        function = derivative(function)
        with mp.workdps(120):
            expected = [float(mp.diff(exact, float(x), order)) for x in points]
        np.testing.assert_allclose(function(xp.asarray(points, device=device)), expected, rtol=2e-5)


def test_the_second_derivative_of_a_logarithm_does_not_overflow_on_the_way():
    function = derivative(derivative(lambda x: xp.log(1e-30 * x)))
    np.testing.assert_allclose(function(xp.asarray(np.float32([2]), device="cpu")), -0.25, 1e-6)
