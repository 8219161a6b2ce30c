import math

import numpy as np
import pytest

from pumice import ops
from pumice.core import dtypes, sizes
from tests.support.devices import EVERYWHERE
from tests.support.running import Compiled, assert_close, normal
from tests.support.sweeps import covering

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, 100.0, -100.0, np.inf, -np.inf, np.nan]
pytestmark = pytest.mark.parametrize("profile", EVERYWHERE)


@pytest.mark.parametrize(
    ("name", "exact", "bound"),
    [
        ("tanh", np.tanh, 1e-6),
        ("erf", np.vectorize(math.erf), 1e-6),
        ("log", np.log, 1e-6),
        ("sqrt", np.sqrt, 1e-6),
        ("exp", np.exp, 1e-5),  # the argument's own rounding is magnified
    ],
)
def test_functions_over_their_range(profile, name, exact, bound):
    magnitudes = np.concatenate([np.geomspace(1e-30, 80, 2000), np.linspace(0.001, 6, 3000)])
    x = np.float32([*magnitudes, *-magnitudes, *SPECIAL[:8], *SPECIAL[10:], 3e38, -3e38])
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    result = Compiled(lambda v: ops.elementwise(name, v), profile)(x)
    np.testing.assert_allclose(result, expected, rtol=bound)


def test_log_in_float64(profile):
    x = np.array([*np.geomspace(1e-300, 1e300, 999), *np.linspace(0.5, 2, 999), *SPECIAL])
    with np.errstate(all="ignore"):
        expected = np.log(x)
    result = Compiled(lambda v: ops.elementwise("log", v), profile)(x)
    np.testing.assert_allclose(result, expected, rtol=1e-15)


def test_exp_in_float64(profile):
    x = np.array([*np.linspace(-700, 709.7, 3001), -1e4, 710, *SPECIAL])
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(Compiled(ops.exp, profile)(x), np.exp(x), rtol=1e-15)


@pytest.mark.parametrize(
    "name", ["power", "maximum", "minimum", "multiply", "divide", "less_equal"]
)
def test_special_values_behave_as_in_numpy(profile, name):
    a, b = np.float32(SPECIAL[:8] + SPECIAL[10:])[:, None], np.float32(SPECIAL[:8] + SPECIAL[10:])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    result = Compiled(lambda x, y: ops.elementwise(name, x, y), profile)(a, b)
    np.testing.assert_allclose(result, expected, rtol=2e-6)


def test_nan_passes_through_activations_and_constants_do_not_fold_it_away(profile):
    x = np.float32([np.nan, np.inf, -13.24, 200])
    functions = [ops.relu, lambda v: ops.clip(v, 0, 6), lambda v: v * 0, lambda v: v - v]
    functions += [ops.sigmoid, lambda v: ops.gelu(v, approximate=True)]
    results = Compiled(lambda v: [function(v) for function in functions], profile)(x)
    nan, inf = np.nan, np.inf
    expected = [[nan, inf, 0, 200], [nan, 6, 0, 6], [nan, nan, 0, 0], [nan, nan, 0, 0]]
    expected += [[nan, 1, 1.77804e-6, 1], [nan, inf, 0, 200]]
    np.testing.assert_allclose(results, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", dtypes.INTEGERS, ids=str)
def test_integers_are_exact_and_wrap(profile, dtype):
    least, greatest = dtypes.limits(dtype)
    edges = [least, least + 1, -7, -2, -1, 0, 1, 3, 8, greatest // 3, greatest - 1, greatest]
    numbers = [n for n in edges if n >= least]
    a, b = np.array(numbers, dtype)[:, None], np.array(numbers, dtype)

    def truncated(x, y):
        quotient = abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) if y else 0
        return (quotient - least) % (greatest - least + 1) + least

    quotients = np.array([[truncated(x, y) for y in numbers] for x in numbers], dtype)
    compiled = Compiled(
        lambda x, y: [x + y, x - y, x * y, x / y, ops.maximum(x, y), x < y], profile
    )
    expected = [a + b, a - b, a * b, quotients, np.maximum(a, b), a < b]
    for result, right in zip(compiled(a, b), expected, strict=True):
        assert result.dtype == right.dtype
        assert_close(result, right)


@pytest.mark.parametrize("source", dtypes.ALL, ids=str)
@covering("source", "profile")
def test_casts(profile, source):
    x = np.array([0, 1, 2.75, 100, 127, 0.4, 33.3, 1.004]).astype(source)
    results = Compiled(lambda v: [ops.cast(v, target) for target in dtypes.ALL], profile)(x)
    for result, target in zip(results, dtypes.ALL, strict=True):
        assert result.dtype == target
        np.testing.assert_array_equal(result, x.astype(target))


@pytest.mark.parametrize("narrow", [dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
def test_a_cast_rounds_even_inside_a_kernel(profile, narrow):
    ties = 1 + np.arange(40) / 2048
    x = np.float32([*normal(500), *normal(500) * 1e-5, *ties, 65519, 65520, -1e5, np.inf, np.nan])
    there_and_back = Compiled(lambda v: ops.cast(ops.cast(v, narrow), dtypes.FLOAT32) * 2, profile)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(there_and_back(x), x.astype(narrow).astype(np.float32) * 2)


def test_more_workgroups_than_one_axis_holds(profile):
    x = np.arange(65_540 * 256 + 1, dtype=np.int32) if profile == "gpu" else np.arange(9999)
    assert_close(Compiled(lambda v: v + 1, profile)(x), x + 1)


def test_whole_results_are_exact(profile):
    n, k = np.arange(1, 400, dtype=np.float32)[:, None], np.arange(1, 320, dtype=np.float32)
    assert (Compiled(lambda a, b: a / b, profile)(n * k, k) == n).all()
    assert (Compiled(lambda v: ops.elementwise("sqrt", v), profile)(k * k) == k).all()
    power = Compiled(ops.power, profile)
    assert power(np.float32([10] * 8), k[:8] - 1).tolist() == [10**i for i in range(8)]
    assert (power(k[:8] ** 2, np.float32([0.5] * 8)) == k[:8]).all()


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((2, 24, 5, 8), (0, 2, 3, 1)), ((67, 3, 18), (2, 1, 0)), ((33, 5, 7, 3), (3, 2, 1, 0))],
    ids=str,
)
def test_transposes_beside_operands_that_lie_in_order(profile, shape, axes, symbolic, dtype):
    x = (normal(*shape) * 20).astype(dtype)
    y = (normal(*x.transpose(axes).shape) * 20).astype(dtype)

    def both(x, y):
        flat = (sizes.product(y.shape),)
        turned = ops.concat([ops.permute(x, axes)], 0)
        return turned, ops.maximum(ops.reshape(ops.permute(-x, axes), flat), ops.reshape(y, flat))

    turned, greater = Compiled(both, profile, symbolic=symbolic)(x, y)
    np.testing.assert_array_equal(turned, x.transpose(axes))
    np.testing.assert_array_equal(greater, np.maximum(-x.transpose(axes), y).reshape(-1))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_open_count_takes_vectors_and_then_its_rest(profile, dtype):
    compiled = Compiled(ops.relu, profile, symbolic=True)
    for count in (2, 7, 8, 9, 1023, 1024, 1031):
        x = normal(count, dtype=dtype)
        np.testing.assert_array_equal(compiled(x), np.maximum(x, 0))
