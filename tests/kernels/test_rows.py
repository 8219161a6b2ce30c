from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.kernels.rows import RowsTemplate, Teams
from pumice.kernels.template import Option
from tests.support.devices import EVERYWHERE
from tests.support.running import Compiled, assert_close, normal

pytestmark = pytest.mark.parametrize("profile", EVERYWHERE)


def softmax(x, axes):
    weights = np.exp(x - x.max(axes, keepdims=True))
    return weights / weights.sum(axes, keepdims=True)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((7, 3), (1,)),
        ((33, 100), (1,)),
        ((100, 36), (0,)),
        ((3, 5, 4, 7), (0, 2)),
        ((3, 5, 4, 8), (1, 3)),
        ((2, 70_001), (1,)),
        ((20_000, 12), (0,)),
        ((300, 400), (0, 1)),
        ((9001, 3), (1,)),
        ((9001, 37), (1,)),
        ((70_001, 3), (0,)),
        ((100, 5, 6), (0, 2)),
    ],
    ids=str,
)
def test_reductions_over_any_axes(profile, shape, axes, symbolic):
    x = normal(*shape) + 1
    compiled = Compiled(
        lambda v: [ops.mean(v, axes), ops.reduce("minimum", v * 2, axes)],
        profile,
        symbolic=symbolic,
    )
    average, least = compiled(x)
    assert_close(average, x.mean(axes, np.float64, keepdims=True))
    np.testing.assert_array_equal(least, 2 * x.min(axes, keepdims=True))


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float64", "float16", "bool"])
def test_reductions_in_other_dtypes(profile, dtype):
    x = (abs(normal(5, 1300)) * (2**40 if dtype == "int64" else 3)).astype(dtype)
    name, expected = "add", x.sum(1, np.float64 if dtype[0] == "f" else dtype)
    if dtype == "bool":
        x[2] = False
        name, expected = "maximum", x.max(1)
    assert_close(Compiled(lambda v: ops.reduce(name, v, [1], keepdims=False), profile)(x), expected)


def test_a_long_sum_with_few_results_is_split(profile):
    x = np.full(2_000_000, 0.1, np.float32)
    compiled = Compiled(lambda v: ops.reduce("add", v, [0]), profile)
    assert_close(compiled(x), [x.sum(dtype=np.float64)], 1e-5)
    assert profile == "cpu" or compiled.kernels(x) == ["reduce", "combine"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((5, 10), (1,)),
        ((3, 2, 128), (2,)),
        ((2, 5000), (1,)),
        ((2, 50, 12), (1,)),
        ((3, 4, 5), (0, 2)),
    ],
    ids=str,
)
def test_softmax_is_one_kernel(profile, shape, axes, dtype):
    x = normal(*shape, dtype=dtype) * 3
    compiled = Compiled(lambda v: ops.softmax(v, axes), profile)
    assert_close(compiled(x), softmax(x.astype(np.float64), axes))
    assert profile == "cpu" or compiled.kernels(x) == ["rows"]


def test_softmax_of_a_row_too_long_for_one_workgroup(profile):
    x = normal(100_000)
    assert_close(Compiled(lambda v: ops.softmax(v, [0]), profile)(x), softmax(x.astype(float), 0))


def test_softmax_of_masked_and_huge_rows(profile):
    x = np.float32([[-np.inf] * 3, [1e30, -np.inf, 0], [0, np.nan, 1], [-3e38] * 3])
    expected = [[np.nan] * 3, [1, 0, 0], [np.nan] * 3, [1 / 3] * 3]
    assert_close(Compiled(lambda v: ops.softmax(v, [1]), profile)(x), expected)


def test_layer_norm_around_a_large_mean(profile):
    compiled = Compiled(lambda v: ops.layer_norm(v, [0], 1e-5)[0], profile)
    result = compiled(np.float32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(result, [-1.342, -0.447, 0.447, 1.342], atol=5e-4)


def test_reducing_nothing_gives_the_identity(profile):
    names = ["add", "multiply", "maximum", "minimum"]
    compiled = Compiled(lambda v: [ops.reduce(name, v, [1]) for name in names], profile)
    results = compiled(np.zeros((2, 0), np.float32))
    np.testing.assert_array_equal(results, [[[n]] * 2 for n in (0, 1, -np.inf, np.inf)])


def test_the_mean_of_large_integers(profile):
    assert Compiled(lambda v: ops.mean(v, [0]), profile)(np.int32([2**30] * 4)) == 2**30


def test_squares_of_a_float16_product_do_not_overflow(profile):
    def norm(a, b):
        product = ops.matmul(a, b)
        return ops.elementwise("sqrt", ops.reduce("add", product * product, [1]))

    a, b = normal(2, 8, dtype="float16") * 100, normal(8, 16, dtype="float16")
    expected = np.linalg.norm(a.astype(float) @ b, axis=1, keepdims=True)
    assert_close(Compiled(norm, profile)(a, b), expected)


def test_many_equal_parts_are_joined_as_well_as_numpy_sums(profile):
    x = np.full(1 << 23, 0.1, np.float32)
    compiled = Compiled(lambda x: ops.reduce("add", x, [0]), profile, precision="exact")
    split = Option(Teams(32, 32, split=True), 8192)
    with mock.patch.object(RowsTemplate, "options", return_value=[split]):
        assert abs(compiled(x)[0] / x.sum(dtype=float) - 1) < 6e-8
