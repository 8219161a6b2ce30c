import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse, holed
from tests.support.arrays import assert_same, sample

KNOTS = np.array([-1.5, -1, 0, 0, 0.25, 2])


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(dtype):
    x = sample((4, 6), dtype)
    agree("kron", x, sample(3, dtype))
    agree("polyval", sample(3, dtype), x)
    agree("interp", sample(9), KNOTS, x[0])
    agree("trapezoid", x)
    (both_refuse if dtype == "bool" else agree)("gradient", x)
    (both_refuse if dtype in ("uint16", "complex64") else agree)("unwrap", x, period=3)


def test_kron():
    for shapes in (((2, 3), (4, 2)), (3, (2, 1, 2)), ((), 3), ((), ()), ((0, 2), (2, 2))):
        agree("kron", sample(shapes[0]), sample(shapes[1], "int16"))


def test_polyval():
    for p in ([], [2], [1.5, 0, -2], sample(300) / 9, sample((3, 4))):
        agree("polyval", p, sample(4) / 4)
    agree("polyval", sample(3), 2.0)
    agree("polyval", [1, 2], np.array([np.inf, np.nan, 1]))
    both_refuse("polyval", 2, sample(3))


def test_interp():
    x = np.concatenate([sample(20, "float64") * 2, KNOTS, [np.nan, np.inf, -np.inf]])
    spiky = np.array([1, np.inf, np.inf, 2, np.nan, 3])
    for values in (sample(6), sample(6, "complex128"), spiky, spiky[::-1]):
        agree("interp", x, KNOTS, values)
        agree("interp", x, KNOTS, values, -7, 8.5)
    for period in (1.7, -4):
        agree("interp", x, sample(6), sample(6, seed=1), left=3, period=period)
    agree("interp", x, [0.5], [2], 1, 3)
    agree("interp", 0.1, xp=KNOTS, fp=sample(6))
    agree("interp", sample((0, 2)), KNOTS, sample(6))
    for args in (([], []), ([1, 2], [1]), ([[1]], [[1]]), ([1j], [1]), ([1], [1], 0, 0, 0)):
        both_refuse("interp", x, *args)


@pytest.mark.parametrize("edge_order", [1, 2])
def test_gradient(edge_order):
    f, uneven = sample((3, 7)), np.cumsum(np.abs(sample(7, "float64")) + 0.1)
    for spacings in ((), (0.5,), (2, -3.0), (np.array([0, 1, 5], "uint8"), uneven)):
        agree("gradient", f, *spacings, edge_order=edge_order)
    agree("gradient", f, uneven, axis=-1, edge_order=edge_order)
    agree("gradient", f, 2, 3, axis=(1, 0), edge_order=edge_order)
    agree("gradient", holed(30), np.arange(30) * 2, edge_order=edge_order)
    agree("gradient", holed(30), np.arange(30) ** 2, edge_order=edge_order)


def test_the_limits_of_gradient():
    f = sample((2, 5))
    agree("gradient", f)
    for options in ({"edge_order": 2}, {"edge_order": 3}, {"axis": 2}, {"axis": (0, 0)}):
        both_refuse("gradient", f, **options)
    both_refuse("gradient", f, 1, 2, 3)
    both_refuse("gradient", f, np.arange(4), axis=1)


def test_trapezoid():
    y = sample((3, 5))
    agree("trapezoid", y, dx=0.1, axis=0)
    agree("trapezoid", y, sample(3, "float64"), axis=0, tolerance=3e-6)
    agree("trapezoid", y, sample((3, 5), seed=1))
    agree("trapezoid", y, sample(5, "int16"))
    agree("trapezoid", sample((2, 1)))
    agree("trapezoid", sample(0))


def test_unwrap():
    p = sample((4, 9), "float64") * 5
    for options in ({}, {"axis": 0}, {"discont": 5}, {"period": 2.5}):
        agree("unwrap", p, **options)
    for period in (4, 5, 4.0):
        agree("unwrap", sample(60, "int32"), period=period)
    for special in (holed(9), sample(0), sample(1)):
        agree("unwrap", special)


def test_on_the_gpu(gpu):
    x = sample((4, 6))
    agree("kron", x, x.T, on=gpu)
    agree("polyval", sample(3), x, on=gpu)
    agree("interp", x, KNOTS, sample(6), on=gpu)
    agree("gradient", x, 0.5, axis=1, edge_order=2, on=gpu)
    agree("trapezoid", x, on=gpu)
    agree("unwrap", x * 5, on=gpu)


def test_under_jit():
    def work(lib, x, step):
        slopes = lib.gradient(lib.unwrap(x), step)
        return lib.trapezoid(lib.interp(slopes, KNOTS, KNOTS**2, period=step), dx=step)

    traced, x = pumice.jit(work), sample(9, "float64")
    for step in (0.7, 1.3):
        assert_same(traced(xp, x, step), work(np, x, step))
