"""Points where a function is smooth, but its formula picks a special value."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import image
from pumice.array.core.recording import record
from pumice.ops.complex.holomorphic import HOLOMORPHIC
from pumice.ops.scan import scan
from tests.support import slopes

AXES = np.array([0, 0.5, -0.5, 0.5j, -0.5j])
RIGHT = np.array([1, 2, 2j, -2j, 1 + 1j])
BY_NAME = {
    **dict.fromkeys(("exp", "exp2", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh"), AXES),
    **dict.fromkeys(("asin", "acos", "atan", "asinh", "atanh", "log1p"), AXES),
    **dict.fromkeys(("sqrt", "log", "log2", "log10", "reciprocal"), RIGHT),
    "acosh": RIGHT[1:],
}


def floats(*numbers):
    return np.array(numbers, float)


def running_log_sum(x):
    return scan("logaddexp", x, 0)


CASES = {
    **{name: (getattr(xp, name), points) for name, points in BY_NAME.items()},
    "divide": (xp.divide, AXES[:2, None], RIGHT[:3]),
    "power": (xp.pow, RIGHT[:3, None], np.array([0, 2, -1, 1.5], complex)),
    "powers of zero": (lambda z: (z**0, z**1, z**2, z**3), AXES[:1]),
    "interp": (xp.interp, floats(1, 0.5), floats(0, 1, 2), floats(0, 2, 4)),
    "periodic interp": (lambda x: xp.interp(x, [1, 3], [1j, 2], period=4), floats(0, 4)),
    "gradient": (xp.gradient, floats(0, 1, 4, 2), floats(0, 1, 2, 3)),
    "sinc": (xp.sinc, floats(0, 1e-9, 0.3, 1)),
    "complex sinc": (xp.sinc, AXES / 2),
    "i0": (xp.i0, floats(0, -1)),
    "kaiser": (lambda beta: xp.kaiser(4, beta[0]), floats(0)),
    "cumprod": (xp.cumprod, np.array([[2.0, 0, 3, 0, 5], [0, 0, 0, 1, 2]]).ravel()),
    "cumprod of rows": (lambda x: xp.cumprod(x, 0), np.array([[2.0, 0], [3, 0], [4, 5]])),
    "log-sum": (lambda x: record(running_log_sum, x) ** 2, floats(0, 0, -1)),
    "remainder": (xp.remainder, floats(-3, 1), floats(2)),
    "var": (xp.var, np.ones(3)),
    "corrcoef": (xp.corrcoef, np.array([[-1.0, 0, 1], [-2, 0, 2]])),
    "hue": (lambda x: image.convert_color(x, "rgb", "hsv")[..., 0], np.array([[[1, 1, 0.5]]])),
    "bilateral": (lambda x: image.bilateral_filter(x, 0.5, 1), np.array([[0.0, 0], [1, 0]])),
}
WITH_CORNERS_IN_THE_SLOPE = ("interp", "hue")


def test_every_holomorphic_function_has_a_case():
    assert CASES.keys() >= HOLOMORPHIC.keys()


@pytest.mark.parametrize("name", CASES)
def test_derivatives(name):
    check = slopes.check if name in WITH_CORNERS_IN_THE_SLOPE else slopes.check_twice
    check(*CASES[name])


@pytest.mark.parametrize(
    ("name", "point"),
    [("sqrt", -2), ("log", -2), ("asin", 2), ("acos", -2), ("acosh", -2), ("asinh", 2j)],
)
@pytest.mark.parametrize("side", [1, -1])
def test_the_sign_of_zero_picks_the_side_of_a_cut(name, point, side):
    def slope(gap):
        z = complex(gap, point.imag) if point.imag else complex(point, gap)
        return slopes.gradients(slopes.weighed(getattr(xp, name)), [np.array(z)], "cpu")

    np.testing.assert_allclose(slope(side * 0.0), slope(side * 1e-12), rtol=1e-9)


def test_a_complex_branch_that_is_not_taken_spoils_nothing(device):
    z = xp.asarray([0, 2], xp.complex64, device=device)
    found = pumice.grad(lambda z: xp.sum(xp.where(z == 0, z, xp.log(z)).real))(z)
    np.testing.assert_allclose(found, [1, 0.5], rtol=1e-6)


def test_steps_have_no_slope():
    assert pumice.grad(xp.sign)(0.0) == 0
