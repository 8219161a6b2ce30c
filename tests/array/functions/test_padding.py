import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse
from tests.support.arrays import assert_same, sample

MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "linear_ramp", "mean", "median")


@pytest.mark.parametrize("mode", [*MODES, "maximum", "minimum"])
def test_modes(mode):
    for width in (0, 2, (1, 3), ((0, 2), (3, 0)), ((11, 2), (1, 14)), [[1], [2]]):
        agree("pad", sample((3, 4)), width, mode)
    agree("pad", sample((1, 2), "int32"), 3, mode)
    agree("pad", sample((4, 3), "uint8"), (2, 5), mode)
    agree("pad", sample((0, 2)), ((0, 0), (1, 2)), mode)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", ["constant", "reflect", "mean"])
def test_dtypes(mode, dtype):
    agree("pad", sample(5, dtype), (2, 3), mode)


def test_options():
    x = sample((3, 4))
    for values in (1.5, np.nan, (1, 2), ((1, 2), (3, 4)), np.array([[5.0], [6.0]])):
        agree("pad", x, ((1, 2), (2, 1)), constant_values=values)
        agree("pad", x, ((1, 2), (2, 1)), "linear_ramp", end_values=values)
    for length in (1, (2, 9), ((1, 2), (3, 1))):
        agree("pad", x, 2, "maximum", stat_length=length)
        agree("pad", x, 2, "median", stat_length=length)
    agree("pad", sample(3, "int32"), 1, constant_values=2.7)
    agree("pad", sample((0, 2)), 1, constant_values=3)
    agree("pad", np.array(2.0), 1)
    agree("pad", x, 1, "reflect", reflect_type="even")
    assert_same(xp.pad(x, {-1: (1, 2)}), np.pad(x, ((0, 0), (1, 2))))


def test_the_result_is_no_view():
    x = xp.ones(3, device="cpu")
    for mode in ("constant", "edge", "mean"):
        xp.pad(x, 0, mode)[0] = 5
    assert_same(x, np.ones(3))


def test_errors():
    x = sample((3, 4))
    for args in ((-1,), (1.5,), ((1, 2, 3),), (1, "mirror")):
        both_refuse("pad", x, *args)
    both_refuse("pad", x, 1, "edge", constant_values=1)
    both_refuse("pad", x, 1, "maximum", stat_length=0)
    both_refuse("pad", sample((0, 2)), 1, "wrap")
    with pytest.raises(pumice.UnsupportedError, match="pad: reflect_type"):
        xp.pad(x, 1, "reflect", reflect_type="odd")


def test_on_every_device(device):
    agree("pad", sample((5, 6)), ((7, 1), (2, 3)), "reflect", on=device)


def test_on_the_gpu(gpu):
    agree("pad", sample((5, 6), "int32"), (1, 2), constant_values=7, on=gpu)
    agree("pad", sample(6), (3, 2), "linear_ramp", end_values=(1, 2), on=gpu)
