"""Elementary functions over their whole range, against NumPy in a wider type."""

import math

import numpy as np
import pytest

from pumice import ops
from pumice.core import dtypes
from pumice.ops import arithmetic
from tests.support.running import Compiled

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
FUNCTIONS = {  # the reference, and the bound in units of the dtype's epsilon
    "sin": (np.sin, 4),
    "cos": (np.cos, 4),
    "tan": (np.tan, 6),
    "atan": (np.arctan, 4),
    "asin": (np.arcsin, 4),
    "acos": (np.arccos, 4),
    "log1p": (np.log1p, 4),
    "asinh": (np.arcsinh, 6),
    "acosh": (np.arccosh, 6),
    "atanh": (np.arctanh, 6),
    "tanh": (np.tanh, 4),
    "floor": (np.floor, 0),
    "round": (np.rint, 0),
    # In float32, `exp` magnifies the rounding of its argument, which here is up to 88.
    "expm1": (np.expm1, 88),
    "sinh": (np.sinh, 88),
    "cosh": (np.cosh, 88),
    "erf": (np.vectorize(lambda x: math.erf(x)), 40),
}
pytestmark = pytest.mark.parametrize("profile", ["cpu", "gpu"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(profile, name, dtype):
    limits, (exact, bound) = np.finfo(dtype), FUNCTIONS[name]
    wide = np.geomspace(float(limits.tiny) * 1e3, float(limits.max) / 1e3, 3000)
    quarters = np.pi / 2 * np.arange(1, 9000, 7)
    magnitudes = np.concatenate([wide, quarters, np.linspace(0.001, 6, 2000), np.arange(9) + 0.5])
    x = np.array([*magnitudes, *-magnitudes, *SPECIAL], dtype)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.longdouble)).astype(dtype)
    result = Compiled(lambda v: ops.elementwise(name, v), profile)(x)
    np.testing.assert_allclose(result, expected, rtol=bound * limits.eps)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.uint8])
def test_remainders_are_exact(profile, dtype):
    numbers = np.array([1, 2, 3, 7, 100, 255, 0, -1, -7, 768, -768, 2**31 - 1, -(2**31)]).astype(
        dtype
    )
    if numbers.dtype.kind == "f":
        numbers = np.array([*numbers, 0.1, -1e-9, 1e30, -3e38, 5.5, *SPECIAL], dtype)
    a, b = numbers[:, None], numbers
    results = Compiled(lambda x, y: [arithmetic.fmod(x, y), arithmetic.remainder(x, y)], profile)(
        a, b
    )
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(results, [np.fmod(a, b), np.remainder(a, b)])


@pytest.mark.parametrize("dtype", [dtypes.INT32, dtypes.INT64], ids=str)
def test_powers_of_integers(profile, dtype):
    x, y = [-3, -1, 0, 1, 2, 7], [-3, -2, 0, 1, 2, 5, 11]
    expected = [[a**b if b >= 0 else int(a**b) if a else 0 for b in y] for a in x]
    result = Compiled(ops.power, profile)(np.array(x, dtype)[:, None], np.array(y, dtype))
    assert result.tolist() == expected
