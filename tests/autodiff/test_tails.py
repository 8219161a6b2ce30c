"""First and second derivatives keep their relative accuracy where they are tiny."""

import mpmath as mp
import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn, ops
from pumice.array.core.recording import record
from tests.support.sweeps import exhaustive


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def logits(x):
    """The first class has the probability `sigmoid(x)`."""
    return xp.stack([x, *[xp.full_like(x, -np.log(2))] * 2], -1)


def log_sum(x):
    return ops.reduce("logaddexp", x, [1], keepdims=False)


def both(*points):
    return [*points, *(-x for x in points)]


WIDE, NEAR = both(1e-6, 0.5, 9, 17, 40, 80), both(1e-20, 1e-8, 1e-4, 0.5, 0.9999)
FAR = both(0.5, 9, 17, 40, 80)
CASES = {
    "sigmoid": (nn.sigmoid, sigmoid, WIDE),
    "tanh": (xp.tanh, mp.tanh, both(1e-6, 0.5, 5, 10, 20, 40)),
    "softplus": (nn.softplus, softplus, WIDE),
    "silu": (nn.silu, lambda x: x * sigmoid(x), WIDE),
    "mish": (nn.mish, lambda x: x * mp.tanh(softplus(x)), [-80, -17, 0.5, 9, 17, 40]),
    "elu": (nn.elu, mp.expm1, [-80, -17]),
    "gelu": (nn.gelu, lambda x: x * mp.ncdf(x), both(0.5, 4, 6, 12)),
    "gelu by tanh": (
        lambda x: nn.gelu(x, approximate=True),
        lambda x: x * sigmoid(mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3)),
        both(0.5, 4, 6, 9),
    ),
    "logaddexp": (lambda x: xp.logaddexp(x, 0), softplus, WIDE),
    "large logaddexp": (lambda x: xp.logaddexp(x + 8192, 8192), softplus, FAR),
    "log-sum-exp": (lambda x: record(log_sum, logits(x)), softplus, FAR),
    "softmax": (lambda x: nn.softmax(logits(x))[:, 0], sigmoid, FAR),
    "log_softmax": (lambda x: nn.log_softmax(logits(x))[:, 0], lambda x: -softplus(-x), FAR),
    "cross_entropy": (
        lambda x: nn.cross_entropy(logits(x), [0] * len(x), reduction="none"),
        lambda x: softplus(-x),
        FAR,
    ),
    "binary_cross_entropy": (
        lambda x: nn.binary_cross_entropy(x, xp.ones_like(x), reduction="none"),
        lambda x: softplus(-x),
        WIDE,
    ),
    "erf": (xp.erf, mp.erf, both(1e-6, 4, 8)),
    "asin": (xp.asin, mp.asin, NEAR),
    "acos": (xp.acos, mp.acos, NEAR),
    "atanh": (xp.atanh, mp.atanh, NEAR),
    "atan": (xp.atan, mp.atan, both(1e-8, 3, 1e6, 1e12)),
    "atan2": (lambda x: xp.atan2(x, 1), mp.atan, both(1e-8, 3, 1e6, 1e12)),
    "asinh": (xp.asinh, mp.asinh, both(1e-8, 3, 1e6, 1e18)),
    "hypot": (lambda x: xp.hypot(x, 1), lambda x: mp.hypot(x, 1), both(1e-8, 3, 1e4, 1e12)),
    "complex tanh": (
        lambda x: xp.tanh(x + 0.5j).real,
        lambda x: mp.tanh(x + 0.5j).real,
        both(0.25, 2, 10, 40),
    ),
    "complex tan": (
        lambda x: xp.tan(x * 1j + 0.5).real,
        lambda x: mp.tan(x * 1j + 0.5).real,
        both(0.25, 2, 10, 40),
    ),
}


def slope(function):
    return pumice.grad(lambda x: xp.sum(function(x)))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("dtype", "rtol"), [("float32", 2e-5), pytest.param("float64", 1e-12, marks=exhaustive)]
)
def test_two_derivatives(gpu, name, dtype, rtol):
    function, exact, points = CASES[name]
    points = np.array(points, dtype)
    for order in (1, 2):
        function = slope(function)
        with mp.workdps(120):
            expected = [float(mp.diff(exact, float(x), order)) for x in points]
        found = np.asarray(function(xp.asarray(points, device=gpu)))
        np.testing.assert_allclose(found, expected, rtol=rtol, err_msg=f"order {order}")
