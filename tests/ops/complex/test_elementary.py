"""Complex functions over the whole plane, against NumPy in a wider type and against mpmath.

Errors are relative, in units of the dtype's epsilon. With `pytest -s`, each test prints its worst.
"""

import functools
import itertools

import mpmath
import numpy as np
import pytest

from pumice import ops
from pumice.graph.value import in_order
from pumice.ops.complex.elementary import COMPLEX_FUNCTIONS
from pumice.ops.complex.tensor import Complex
from tests.support.running import Compiled

MOST_EPSILON = 5
SAMPLES = 1500  # from each region
PARTS = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3e9, -3e9, np.inf, -np.inf, np.nan]
UNARY = [name for name in COMPLEX_FUNCTIONS if name not in ("divide", "power")]
# One part of these passes through 0 as a difference, and so is held to the size of the whole.
CANCELLING = {"divide", "power", "expm1", "log", "log2", "log10", "log1p", "exp2"}

on_devices = pytest.mark.parametrize("profile", ["cpu", "gpu"])
in_both_widths = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(
        np.finfo(np.longdouble).nmant < 63, reason="the reference needs a float wider than float64"
    ),
]


def joined(real, imag, dtype):
    """`real + 1j * imag` would spoil infinities and zeros."""
    result = np.empty(np.broadcast(real, imag).shape, dtype)
    result.real, result.imag = real, imag
    return result


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def wide(z):
    return z.astype(np.complex128 if z.dtype == np.complex64 else np.clongdouble)


def run(function, profile, *operands):
    compiled = Compiled(lambda *values: function(*map(Complex.of, values)).pairs, profile)
    return compiled(*map(pairs, operands)).view(operands[0].dtype)[..., 0]


def grid(dtype):
    return joined(*np.meshgrid(PARTS, PARTS), dtype).ravel()


def samples(dtype, seed=0):
    """Both ends of the range, the axes, the unit circle, branch points, and nearly overflows."""
    random, limits = np.random.default_rng(seed), np.finfo(dtype)

    def spread(least, most):
        return np.exp2(random.uniform(least, most, SAMPLES)) * random.choice([-1, 1], SAMPLES)

    whole, tiny = (limits.minexp + 2, limits.maxexp), (-1.5 * limits.nmant, 0)
    top, bottom = (limits.maxexp - 2, limits.maxexp), (limits.minexp, limits.minexp + 4)
    edge, angle = np.log2(np.log(float(limits.max))), spread(-2, 2)
    regions = [(spread(*span), spread(*span)) for span in (whole, (-35, 35), (-3, 3), top, bottom)]
    regions += [(spread(*whole), 0), (spread(-3, 3), -0.0), (np.cos(angle), np.sin(angle))]
    regions += [(np.sign(angle) + spread(*tiny), spread(*tiny)), (np.sign(angle), spread(*whole))]
    regions += [(spread(edge - 0.1, edge + 0.6), spread(-60, 2))]
    regions += [(imag, real) for real, imag in regions[5:]]
    return np.concatenate([joined(real, imag, dtype) for real, imag in regions])


def errors(result, true, *, by_parts):
    limits, true = np.finfo(result.dtype), pairs(true)
    size = np.minimum(abs(true), limits.max)
    size = size if by_parts else np.hypot(*size.T)[:, None]
    # A subnormal term may have been flushed.
    distance = np.maximum(abs(pairs(result) - true) - 4 * limits.smallest_normal, 0)
    right = (distance == 0) | (pairs(result) == true.astype(limits.dtype))
    return np.where(right, 0, np.nan_to_num(distance / size / limits.eps, nan=np.inf)).max(-1)


def assert_accurate(name, operands, result, true, condition=1):
    found = errors(result, true, by_parts=name not in CANCELLING) / condition
    worst = found.argmax()
    print(f"{name} {result.dtype}: {found[worst]:.1f} eps")
    place = [z[worst] for z in operands]
    assert found[worst] <= MOST_EPSILON, f"{place} gives {result[worst]!r}, not {true[worst]}"


def assert_alike(result, expected, signed=True):
    """Infinities, NaN and zeros are in the same places, and zeros have one sign where `signed`."""
    result, expected = pairs(result), pairs(expected.astype(result.dtype))
    np.testing.assert_allclose(result, expected, rtol=1e-5)
    zeros = (expected == 0) & np.reshape(signed, (-1, 1))
    np.testing.assert_array_equal(np.signbit(result) & zeros, np.signbit(expected) & zeros)


def reference(name, z):
    """NumPy's, except where that falls short of the array API standard or loses digits."""
    z = wide(z)
    match name:
        case "reciprocal":
            return 1 / z
        case "sign":
            return np.where(np.isnan(z), complex(np.nan, np.nan), np.sign(z))
        case "exp2":
            ln2 = np.log(z.real.dtype.type(2))
            return np.exp(joined(z.real * ln2, z.imag * ln2, z.dtype))
        case "expm1":
            return np.where(abs(z.real) < 1, np.expm1(z), np.exp(z) - 1)
        case "log1p":
            result = np.log(joined(z.real + 1, z.imag, z.dtype))
            with mpmath.workprec(80):
                for i in np.flatnonzero((abs(z) < 0.1) & (z != 0)):
                    exact = mpmath.log1p(mpmath.mpc(complex(z[i]))).real
                    result.real[i] = np.longdouble(str(exact))
            return result
    return getattr(np, name)(z)


@functools.cache
def cases(name, dtype):
    z = np.concatenate([grid(dtype), samples(dtype)])
    return z, reference(name, z)


@on_devices
@in_both_widths
@pytest.mark.parametrize("name", UNARY)
def test_function(name, dtype, profile):
    z, true = cases(name, dtype)
    result, count = run(COMPLEX_FUNCTIONS[name], profile, z), len(PARTS) ** 2
    special, ordinary = np.arange(count), np.arange(count, z.size)
    condition = 1
    if name == "exp2":  # the angle is a rounded product
        special = special[abs(z.imag[special]) != 3e9]
        ordinary = ordinary[abs(z.imag[ordinary]) < 100]
        condition = np.maximum(abs(z.imag[ordinary]), 1)
    # The standard leaves open the sign of a zero that comes from NaN, or from an infinite angle.
    angle = z.real if name in ("sin", "cos", "tan") else z.imag
    is_periodic = name.startswith(("exp", "sin", "cos", "tan"))
    signed = ~np.isnan(z) & ~(np.isinf(angle) & is_periodic)
    assert_alike(result[special], true[special], signed[special])
    assert_accurate(name, [z[ordinary]], result[ordinary], true[ordinary], condition)


@on_devices
@in_both_widths
def test_divide(dtype, profile):
    z, w, count = samples(dtype), samples(dtype, seed=1), len(PARTS) ** 4
    special = np.array([*itertools.product(grid(dtype), repeat=2)]).T
    z, w = np.concatenate([special, [z, w], [z, np.random.default_rng(0).permutation(w)]], 1)
    result, true = run(COMPLEX_FUNCTIONS["divide"], profile, z, w), wide(z) / w
    assert_alike(result[:count], z[:count] / w[:count])
    finite = (np.arange(z.size) >= count) & (abs(true) < np.finfo(dtype).max)
    assert_accurate("divide", [z[finite], w[finite]], result[finite], true[finite])


@on_devices
@in_both_widths
def test_power(dtype, profile):
    random, z = np.random.default_rng(0), samples(dtype)
    w = joined(*random.normal(0, 1, (2, z.size)) * random.choice([0.01, 1, 30], z.size), dtype)
    whole = random.integers(-120, 120, z.size)
    z, w = np.tile(z, 3), np.concatenate([w, w.real, whole.astype(dtype)])
    result, true = run(COMPLEX_FUNCTIONS["power"], profile, z, w), wide(z) ** w
    condition = 1 + abs(w) * np.maximum(abs(np.log(wide(z))), 1)
    fits = (abs(true) < np.finfo(dtype).max / 2) & (abs(true) > np.finfo(dtype).max ** -0.8)
    assert_accurate("power", [z[fits], w[fits]], result[fits], true[fits], condition[fits])


@on_devices
@in_both_widths
def test_special_powers(dtype, profile):
    """Operands broadcast, too."""
    z, w = grid(dtype)[:, None], np.array([0, 1, 2, 3, -1, -2, 0.25, -0.25, 1j, 1 + 1j], dtype)
    result, expected = run(COMPLEX_FUNCTIONS["power"], profile, z, w), np.power(z, w)
    assert_alike(result[:, :4].ravel(), expected[:, :4].ravel())
    finite = np.isfinite(z[:, 0])
    np.testing.assert_allclose(result[finite], expected[finite], rtol=1e-5)


@on_devices
@in_both_widths
def test_whole_powers_are_exact(dtype, profile):
    numbers = [a + b * 1j for a in range(-3, 4) for b in range(-3, 4)]
    rows = [(z, n, z**n) for z in numbers for n in range(12)]
    rows += [(z, n, z**n) for z in (1j, -1, 1 + 1j, 2) for n in range(-99, 100)]
    rows += [(10, -2, 0.01), (1e30, -12, 0)]
    z, w, expected = np.array(rows, dtype).T
    np.testing.assert_array_equal(run(COMPLEX_FUNCTIONS["power"], profile, z, w), expected)


@on_devices
@pytest.mark.parametrize("exponent", [0, 2, 5, -3])
def test_a_constant_whole_exponent_needs_no_logarithm(exponent, profile):
    def raised(z):
        w = Complex(*(ops.constant([[x]], z.real.dtype) for x in (exponent, 0)))
        result = COMPLEX_FUNCTIONS["power"](z, w)
        assert "log" not in {value.primitive.name for value in in_order(result.parts)}
        return result

    z = np.array([1 + 2j, -3j, 0.25, -2 + 1j], np.complex64)
    np.testing.assert_allclose(run(raised, profile, z), wide(z[None]) ** exponent, rtol=2e-7)
