"""Elementary functions over their whole range, in ulp from the true value.

With `pytest -s`, each test prints its worst error.
"""

import functools
import itertools
import math

import mpmath
import numpy as np
import pytest

from pumice import ops
from pumice.core import dtypes
from pumice.ops import arithmetic
from tests.support.loose import LooseFunction
from tests.support.running import Compiled
from tests.support.sweeps import exhaustive

MOST_ULP = 4
SAMPLES = 2000  # from each stretch of the range
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
NUMPY = {
    **{name: getattr(np, name) for name in ["sqrt", "cbrt", "exp", "exp2", "expm1"]},
    **{name: getattr(np, name) for name in ["log", "log2", "log10", "log1p"]},
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{name: getattr(np, name) for name in ["asin", "acos", "atan", "asinh", "acosh", "atanh"]},
    **{name: getattr(np, name) for name in ["divide", "power", "hypot", "atan2", "logaddexp"]},
}
BEYOND_NUMPY = {
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
    "gamma": mpmath.gamma,
    "lgamma": lambda x: mpmath.loggamma(x).real,
}
OURS_ON_CPU = [*BEYOND_NUMPY, "logaddexp"]  # for the others, `cpu` is as accurate as NumPy is
EXACT = {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "copysign": np.copysign,
    "nextafter": np.nextafter,
}
BINARY = {"divide", "power", "hypot", "atan2", "logaddexp", "copysign", "nextafter"}
KERNELS = ["gpu", "fused", "unfused"]
EMULATED = {"divide", "sqrt", "exp", "log", "power", "sin", "atan2", "erf"}  # one of each family

everywhere = pytest.mark.parametrize("profile", ["cpu", *KERNELS])
on_devices = pytest.mark.parametrize("profile", ["cpu", "gpu"])
in_both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])
needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="the reference needs a float wider than float64"
)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def run(name, profile, *operands):
    if profile in ("fused", "unfused"):
        return LooseFunction(name, fuses=profile == "fused")(*operands)
    return Compiled(lambda *values: ops.elementwise(name, *values), profile)(*operands)


def neighbours(points, dtype):
    points = np.array(points, dtype)
    return np.concatenate([points + step * np.spacing(points) for step in range(-2, 3)])


def magnitudes(dtype, count, random):
    """The whole range, each stretch where formulas change or cancel, and the ends of those."""
    limits = np.finfo(dtype)
    least, most = float(limits.smallest_normal), float(limits.max)
    octaves = [(limits.minexp - limits.nmant, limits.maxexp), (-30, 32)]
    parts = [np.exp2(random.uniform(*span, count)) for span in octaves]
    spans = [
        (0, 0.6),
        (0.4, 1.5),
        (1, 4),
        (2, 30),
        (0, limits.maxexp / 5),
        (0, limits.maxexp * 1.2),
    ]
    parts += [random.uniform(*span, count) for span in spans]
    offsets = np.exp2(random.uniform(-limits.nmant, 0, count)) * random.choice([-1, 1], count)
    parts += [1 + offsets, random.integers(2, limits.maxexp // 3, count) + offsets]
    quarters = random.integers(1, 9000, count) * (np.pi / 2)
    thresholds = [math.log(most), math.log(most) + math.log(2), -math.log(least), limits.maxexp]
    edges = [least, most, 1 / least, *thresholds, 1 - limits.minexp, 2.0**limits.nmant, 2**13]
    edges += [2**30, 0.5, 0.625, 1, 1.25, 1.5, 2, 2.5, 2.625, 4, 2**0.5, 0.5**0.5, math.log(2) / 2]
    # Of each width, the float that is nearest to a multiple of π/2.
    edges += [16367173 * 2.0**72, 6381956970095103 * 2.0**797, 252.89820861816406]
    return np.concatenate([*parts, quarters, neighbours(edges, dtype)]).astype(dtype)


@functools.cache
def samples(name, dtype):
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    slow = name in BEYOND_NUMPY and dtype == np.float64
    x = magnitudes(dtype, SAMPLES // 8 if slow else SAMPLES, random)
    x = np.concatenate([x, -x])
    x = x[np.isfinite(x)]
    if name not in BINARY:
        return (x,)
    spread = random.uniform(-1, 1, x.size)
    others = [random.permutation(x), x * spread * 3, np.rint(spread * 40)]
    if name == "power":  # results over the whole range, from bases near 1 too
        others.append(spread * limits.maxexp / np.log2(abs(x)))
        others.append(spread * 2.6)
    if name == "logaddexp":
        others.append(spread * 40)
    return np.tile(x, len(others)), np.concatenate(others).astype(dtype)


def from_python(name, x):
    """With C's results where Python raises. Close enough for float32, and at the edges."""

    def one(x):
        try:
            return getattr(math, name)(x)
        except (ValueError, OverflowError):
            if name == "lgamma":
                return math.inf
            return math.nan if x <= -1 else math.copysign(math.inf, x)

    return np.array([one(number) for number in x.tolist()])


def true_values(name, operands):
    single = operands[0].dtype == np.float32
    if name in NUMPY:
        return NUMPY[name](*(x.astype(np.float64 if single else np.longdouble) for x in operands))
    (x,), exact = operands, BEYOND_NUMPY[name]
    values = from_python(name, x).astype(np.longdouble)
    if not single:
        poles = (x <= 0) & (x == np.floor(x)) & ("gamma" in name)
        with mpmath.workprec(80):
            for i in np.flatnonzero(~poles & ((abs(x) < 200) | (name == "lgamma"))):
                mantissa, exponent = mpmath.frexp(exact(mpmath.mpf(x[i])))
                values[i] = np.ldexp(np.longdouble(str(mantissa)), max(exponent, -2000))
    return values


@functools.cache
def cases(name, dtype):
    operands = samples(name, dtype)
    return operands, true_values(name, operands)


def ulp_errors(name, operands, result, true, *, flushes):
    limits = np.finfo(result.dtype)
    size = abs(true)
    # Two functions pass through 0 as the difference of larger terms, and are held to those.
    if name == "lgamma":
        size = np.where(operands[0] < 0, np.maximum(size, 1), size)
    if name == "logaddexp":
        size = np.maximum(size, -np.maximum(*operands))
    exponent = np.frexp(np.clip(size, limits.smallest_normal, limits.max))[1]
    errors = abs(result - true) / np.ldexp(np.longdouble(1), exponent - 1 - limits.nmant)
    rounded = true.astype(result.dtype)
    right = (result == rounded) & ~np.isfinite(rounded) | np.isnan(result) & np.isnan(true)
    if flushes:
        right |= (result == 0) & (abs(true) < limits.smallest_normal * (1 + MOST_ULP * limits.eps))
        for x in operands:
            right |= (x != 0) & (abs(x) < limits.smallest_normal)
    return np.where(right, 0, np.nan_to_num(errors, nan=np.inf))


@needs_long_double
@in_both_widths
@pytest.mark.parametrize(
    ("name", "profile"),
    [*itertools.product(NUMPY | BEYOND_NUMPY, KERNELS), *((name, "cpu") for name in OURS_ON_CPU)],
)
def test_accuracy(name, dtype, profile):
    operands, true = cases(name, dtype)
    result = run(name, profile, *operands)
    short_exp = (name, dtype) == ("exp", np.float32)
    flushes = profile in ("gpu", "unfused") or short_exp
    errors = ulp_errors(name, operands, result, true, flushes=flushes)
    worst = errors.argmax()
    print(f"{name} {result.dtype} {profile}: {errors[worst]:.1f} ulp")
    place = [x[worst] for x in operands]
    assert errors[worst] <= MOST_ULP, f"{place} gives {result[worst]!r}, not {true[worst]}"


@needs_long_double
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in EMULATED else exhaustive) for x in NUMPY | BEYOND_NUMPY],
)
def test_emulated_float64_is_as_accurate(name):
    test_accuracy(name, np.float64, "bare")
    test_special_values(name, np.float64, "bare")


def assert_same(result, expected):
    """Also in the signs of zeros."""
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (result, expected)))


@everywhere
@in_both_widths
@pytest.mark.parametrize("name", [*NUMPY, *BEYOND_NUMPY])
def test_special_values(name, dtype, profile):
    most = float(np.finfo(dtype).max)
    values = [*SPECIAL, 0.5, -0.5, 2, -2, 3, -3, most, -most, -5000.5, -5001.5]
    operands = np.array([*itertools.product(values, repeat=1 + (name in BINARY))], dtype).T.copy()
    reference = NUMPY.get(name) or functools.partial(from_python, name)
    expected = reference(*operands.astype(np.float64)).astype(dtype)
    result = run(name, profile, *operands)
    subnormal = (expected != 0) & (abs(expected) <= np.finfo(dtype).smallest_normal)
    special = (expected == 0) | ~np.isfinite(expected)
    assert_same(result[special], expected[special])
    ordinary = ~special & ~subnormal
    np.testing.assert_allclose(result[ordinary], expected[ordinary], 4 * np.finfo(dtype).eps)


@on_devices
@in_both_widths
@pytest.mark.parametrize("name", EXACT)
def test_exact_functions(name, dtype, profile):
    special = np.array([*itertools.product(SPECIAL, repeat=2)], dtype).T
    operands = [np.append(x, more) for x, more in zip(samples(name, dtype), special, strict=False)]
    if name not in BINARY:  # the others work on bits, and so keep subnormal numbers
        operands[0][abs(operands[0]) < np.finfo(dtype).smallest_normal] *= 0
    assert_same(run(name, profile, *operands), EXACT[name](*operands))


@everywhere
@in_both_widths
def test_whole_results_are_exact(dtype, profile):
    limits = np.finfo(dtype)
    most, numbers = 2 ** (limits.nmant + 1), range(1, 200)
    powers = [(a, n, a**n) for a in range(-199, 200) for n in range(34) if abs(a**n) < most]
    octaves = range(limits.minexp, limits.maxexp)
    tables = {
        "power": powers + [(a**n, 1 / n, a) for a in range(60) for n in (2, 4)],
        "divide": [(a * b, b, a) for a in numbers for b in numbers],
        "sqrt": [(a * a, a) for a in numbers],
        "cbrt": [(a**3, a) for a in numbers],
        "hypot": [(3 * a, 4 * a, 5 * a) for a in numbers],
        "exp": [(0, 1)],
        "cosh": [(0, 1)],
        "erfc": [(0, 1)],
        "exp2": [(n, 2.0**n) for n in octaves],
        "log2": [(2.0**n, n) for n in octaves],
        "log10": [(10.0**n, n) for n in range(-30, 31)],
        "gamma": [(n + 1, math.factorial(n)) for n in range(19) if math.factorial(n) < most],
    }
    if profile == "unfused":  # one Newton step needs its residual unrounded
        del tables["divide"], tables["sqrt"], tables["hypot"]
    if profile == "cpu":
        tables = {name: rows for name, rows in tables.items() if name in OURS_ON_CPU}
    for name, rows in tables.items():
        *operands, expected = np.array(rows, dtype).T.copy()
        np.testing.assert_array_equal(run(name, profile, *operands), expected, name)


@on_devices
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


@on_devices
@pytest.mark.parametrize("dtype", [dtypes.INT32, dtypes.INT64], ids=str)
def test_powers_of_integers(profile, dtype):
    x, y = [-3, -1, 0, 1, 2, 7], [-3, -2, 0, 1, 2, 5, 11]
    expected = [[a**b if b >= 0 else int(a**b) if a else 0 for b in y] for a in x]
    result = Compiled(ops.power, profile)(np.array(x, dtype)[:, None], np.array(y, dtype))
    assert result.tolist() == expected
