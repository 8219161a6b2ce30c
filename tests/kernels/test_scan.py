import numpy as np
import pytest

from pumice import ops
from pumice.ops.scan import scan
from tests.support.devices import EVERYWHERE
from tests.support.running import Compiled, assert_close, normal

pytestmark = pytest.mark.parametrize("profile", EVERYWHERE)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1,), 0),
        ((200, 7), 1),
        ((5, 1000), 1),
        ((3, 130, 21), 1),
        ((100_003,), 0),
        ((20_000, 3), 0),
    ],
    ids=str,
)
def test_running_sums_of_any_length(profile, shape, axis, symbolic):
    x = (normal(*shape) * 100).astype(np.int32)
    compiled = Compiled(lambda v: scan("add", v * 2, axis) - v, profile, symbolic=symbolic)
    assert_close(compiled(x), np.cumsum(2 * x, axis) - x)
    assert profile == "cpu" or compiled.kernels(x) in (["scan"], ["totals", "scan"])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_backwards_and_exclusive(profile, dtype):
    x = abs(normal(3, 9000, dtype=dtype))
    result = Compiled(lambda v: scan("add", v, 1, exclusive=True, reverse=True), profile)(x)
    totals = np.cumsum(x[:, ::-1], 1, np.float64)[:, ::-1]
    assert_close(result, np.pad(totals[:, 1:], [(0, 0), (0, 1)]))


def test_nan_reaches_only_what_follows_it(profile):
    x = normal(2, 300)
    x[0, 170], x[1, 40] = np.nan, np.inf
    compiled = Compiled(lambda v: scan("maximum", ops.transpose(v), 0), profile)
    np.testing.assert_array_equal(compiled(x), np.maximum.accumulate(x.T, 0))
