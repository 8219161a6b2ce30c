import numpy as np
import pytest

from pumice import ops
from pumice.ops.nn.normalization import group_norm
from pumice.ops.reduction import squared_deviations
from tests.support.running import Compiled, assert_close, normal


def reductions(compiled, x):
    operations = compiled.report(x).operations
    return [y.fused for y in operations if y.kernel in ("reduce", "rows")]


@pytest.mark.parametrize("profile", ["gpu", "subgroup", "small", "apple"])
@pytest.mark.parametrize(
    ("shape", "axes"), [((3, 70_000), [1]), ((5000, 40), [0]), ((130, 6, 8), [0, 2]), ((9, 7), [1])]
)
def test_a_variance_far_from_zero_with_an_outlier_first(profile, shape, axes):
    x = normal(*shape) + 10_000
    x.flat[0] += 300
    compiled = Compiled(lambda x: squared_deviations(x, axes), profile, symbolic=len(axes) == 1)
    expected = x.var(tuple(axes), np.float64, keepdims=True) * np.prod([shape[i] for i in axes])
    np.testing.assert_allclose(compiled(x), expected, rtol=1e-5)
    assert len(reductions(compiled, x)) == len(axes)


def test_a_long_variance_is_exact_to_a_few_roundings():
    x = (np.random.default_rng(0).random((1_000_000, 32)) > 0.5) * np.float32(0.1)
    compiled = Compiled(lambda x: squared_deviations(x, [0]), "one-core", precision="exact")
    np.testing.assert_allclose(compiled(x)[0], x.var(0, np.float64) * len(x), rtol=5e-7)


def test_a_variance_of_what_is_not_finite():
    x = normal(4, 3000)
    x[0, 0], x[1, 77], x[2, 5] = np.inf, -np.inf, np.nan
    result = Compiled(lambda x: squared_deviations(x, [1]), "gpu")(x)
    assert np.isnan(result).ravel().tolist() == [True, True, True, False]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_group_norm_after_a_convolution_reads_its_input_once_for_both_moments(dtype):
    x = normal(2, 12, 12, 32, dtype=dtype) + 3
    compiled = Compiled(lambda x: group_norm(ops.permute(x, (0, 3, 1, 2)), 4, 1e-5), "gpu")
    groups = x.astype(np.float64).transpose(0, 3, 1, 2).reshape(2, 4, -1)
    expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2)[..., None] + 1e-5)
    assert_close(compiled(x), expected.reshape(2, 32, 12, 12))
    first, _ = reductions(compiled, x)
    assert {"sum", "deviations"} <= set(first)
