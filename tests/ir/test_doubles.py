"""Emulated float64 gives NumPy's bits."""

import warnings
from fractions import Fraction

import numpy as np
import pytest

import pumice
import pumice.array as xp
import pumice.lang as pl
from pumice.compiler.plan import choosing
from pumice.core.dtypes import FLOAT64
from tests.support import arrays
from tests.support.running import assert_close, normal

COUNT = 1 << 20
SPECIAL = [0, 1, 2, 0.5, 1.5, 3, np.inf, np.nan, 2.0**52, 2.0**53, 2.0**63, 5e-324, 1e-323]
SPECIAL += [np.finfo("f8").max, np.finfo("f8").tiny, 1 - 2.0**-53, 1 + 2.0**-52, 2.0**-537]


@pytest.fixture(params=["bare", "no-doubles", "apple"])
def gpu(request):
    """Without int64 too; with it; and through WGSL."""
    with arrays.on(request.param) as name:
        yield name


def doubles(count, seed):
    """Any bits; few bits or long runs of them, which make ties; and those near the range's ends."""
    rng = np.random.default_rng(seed)
    bits, other, third = rng.integers(0, 2**64, (3, count), "uint64")
    run = (np.uint64(2**64 - 1) >> other % np.uint64(64)) << third % np.uint64(64)
    fractions = np.choose(rng.integers(0, 4, count), [bits, bits & other & third, run, ~run])
    fields = [rng.integers(*span, count) for span in ((0, 2048), (990, 1090), (0, 3), (2040, 2047))]
    fields += [rng.integers(480, 560, count), rng.integers(1020, 1026, count)]
    field = np.choose(rng.integers(0, len(fields), count), fields).astype("uint64")
    return (
        bits & np.uint64(2**63) | field << np.uint64(52) | fractions & np.uint64(2**52 - 1)
    ).view("f8")


def operands(arity, count=COUNT):
    special = np.array([sign * x for x in SPECIAL for sign in (1.0, -1.0)])
    grid = np.meshgrid(*[special] * arity)
    return [np.concatenate([x.ravel(), doubles(count, seed)]) for seed, x in enumerate(grid)]


def assert_same_bits(result, expected):
    """But for the sign and payload of a NaN, in which NumPy's platforms differ."""
    result, expected = np.asarray(result), np.asarray(expected)
    assert result.dtype == expected.dtype
    if result.dtype.kind == "f":
        bits = f"u{result.itemsize}"
        result, expected = (np.where(np.isnan(x), np.nan, x).view(bits) for x in (result, expected))
    np.testing.assert_array_equal(result, expected)


def compare(function, device, *given):
    with np.errstate(all="ignore"):
        expected = function(np, *given)
    results = pumice.jit(lambda *x: function(xp, *x))(
        *(xp.asarray(x, device=device) for x in given)
    )
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


def test_arithmetic(gpu):
    a, b = operands(2)
    b[-COUNT::8] = (a[-COUNT::8].view("i8") ^ (b[-COUNT::8].view("i8") & 0xFF)).view("f8")  # cancel

    def function(xp, a, b):
        return [a + b, a - b, a * b, a / b, xp.sqrt(a), xp.floor(a), -a, a < b, a <= b, a == b]

    compare(function, gpu, a, b)


def test_exact_quotients_and_roots(gpu):
    a, b = np.random.default_rng(0).integers(1, 2**26, (2, 1 << 16)).astype("f8")
    products = np.concatenate([np.nextafter(a * b, side) for side in (0, a * b, np.inf)])
    squares = np.concatenate([np.nextafter(a * a, side) for side in (0, a * a, np.inf)])
    compare(lambda xp, p, b, s: [p / b, xp.sqrt(s)], gpu, products, np.tile(b, 3), squares)


def test_conversions(gpu):
    (x,), rng = operands(1), np.random.default_rng(0)
    singles = rng.integers(0, 2**32, x.size, "uint32").view("f4")
    with np.errstate(all="ignore"):
        near = (singles.astype("f8") + np.nextafter(singles, np.inf)) / 2  # ties
        near = np.where(x < 0, near, np.nextafter(near, x))
    whole = rng.integers(-(2**63), 2**63, x.size) >> rng.integers(0, 64, x.size)
    inside = np.where(abs(x) < 2.0**63, x, 0)

    def function(xp, x, singles, near, whole, inside):
        found = [x.astype("f4"), near.astype("f4"), singles.astype("f8"), inside.astype("i8")]
        return found + [whole.astype(kind).astype("f8") for kind in ("i8", "u8", "i4", "u1")]

    compare(function, gpu, x, singles, near, whole, inside)


@pumice.kernel
def fused(a: pl.Tensor, b: pl.Tensor, c: pl.Tensor, result: pl.Output):
    i = pl.global_id(0)
    if i < result.shape[0]:
        result[i] = pl.fma(a[i], b[i], c[i])


def exact_fma(a, b, c):
    if not (np.isfinite(a) and np.isfinite(b)):
        return a * b + c
    if not np.isfinite(c):
        return c
    if not (total := Fraction(a) * Fraction(b) + Fraction(c)):
        return 0.0 if c else a * b + c
    try:
        return float(total)
    except OverflowError:
        return np.inf if total > 0 else -np.inf


@pytest.fixture(scope="module")
def fma_cases():
    a, b, c = operands(3, 1 << 16)
    with np.errstate(all="ignore"):
        c[-(1 << 15) :] = -(a * b)[-(1 << 15) :]
        return a, b, c, list(map(exact_fma, a.tolist(), b.tolist(), c.tolist()))


def test_fma_rounds_once(gpu, fma_cases):
    a, b, c, expected = fma_cases
    result = xp.empty(a.size, device=gpu)
    fused.launch(*(xp.asarray(x, device=gpu) for x in (a, b, c)), result, threads=a.size)
    assert_same_bits(result, expected)


def test_what_integers_give_stays_on_the_gpu(gpu):
    picture = np.random.default_rng(0).integers(0, 256, (50, 70), "uint8")

    def function(xp, x):
        return [x / 255, (x > 99).mean(), x / np.sqrt(2)]

    compare(function, gpu, picture)


@pytest.mark.parametrize("gpu", ["bare", "apple"], indirect=True)
def test_templates(gpu):
    a, b = normal(37, 50, dtype="f8"), normal(50, 41, dtype="f8")

    def function(xp, a, b):
        return [a @ b, xp.cumsum(a, axis=1), xp.sort(a), xp.std(a, axis=1), xp.fft.rfft(a).real]

    given = (xp.asarray(x, device=gpu) for x in (a, b))
    for result, expected in zip(function(xp, *given), function(np, a, b), strict=True):
        assert_close(np.asarray(result), expected)


def test_much_emulated_work_warns_once_and_names_the_remedy():
    choosing._warn_of_emulation.cache_clear()
    with (
        arrays.on("no-doubles") as gpu,
        warnings.catch_warnings(record=True, action="always") as got,
    ):
        small, large = (xp.ones(size, dtype=xp.uint8, device=gpu) for size in (999, 1 << 21))
        (small / 255).compute()
        with xp.set_default_float(xp.float32):
            (large / 255).compute()
        assert not got
        for divisor in (255, small[0]):
            assert (large / divisor).compute().dtype == FLOAT64
    assert [x.category for x in got] == [pumice.EmulationWarning]
    assert "xp.set_default_float(xp.float32)" in str(got[0].message) and got[0].filename == __file__
