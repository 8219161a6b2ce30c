import numpy as np
import pytest

import pumice
from pumice.graph.functions import REDUCTIONS
from pumice.ops.indexing import scatter
from tests.support.devices import EVERYWHERE
from tests.support.running import Compiled, assert_close, normal


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_rows_are_replaced_where_the_mask_holds(profile):
    def update(x, indices, updates):
        return scatter(x * 2, [indices], updates + 1, 1, mask=indices < 100)

    x, indices, updates = normal(2, 9, 8), np.array([-1, 100, 3, 0]), normal(2, 4, 8)
    expected = x * 2
    expected[:, [-1, 3, 0]] = updates[:, [0, 2, 3]] + 1
    for symbolic in (False, True):
        assert_close(Compiled(update, profile, symbolic=symbolic)(x, indices, updates), expected)


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("function", sorted(REDUCTIONS))
def test_updates_of_one_element_are_joined(profile, function):
    rng = np.random.default_rng(0)
    x, updates = normal(5, 4, 3), 1 + normal(60, 3) / 4
    i, j = rng.integers(-4, 4, (2, 60))
    expected = x.astype(np.float64)
    REDUCTIONS[function].at(expected, (i, j), updates)
    compiled = Compiled(lambda x, i, j, u: scatter(x, [i, j], u, function=function), profile)
    assert_close(compiled(x, i, j, updates), expected)


@pytest.mark.parametrize("profile", ["subgroup", "small"])
def test_a_histogram_with_one_crowded_bin(profile):
    compiled = Compiled(lambda x, i, u: scatter(x, [i], u, function="add"), profile, symbolic=True)
    for count in (7, 30_000):
        indices = np.maximum(np.random.default_rng(0).integers(-40, 9, count), 2)
        result = compiled(np.zeros(9, np.int32), indices, np.ones(count, np.int32))
        np.testing.assert_array_equal(result, np.bincount(indices, minlength=9))


@pytest.mark.parametrize("profile", EVERYWHERE)
@pytest.mark.parametrize("function", [None, "add"])
@pytest.mark.parametrize("index", [4, -5, 2**32 + 1])
def test_an_index_out_of_range_is_an_error(profile, function, index):
    compiled = Compiled(lambda x, i, u: scatter(x, [i], u, function=function) + 1, profile)
    with pytest.raises(pumice.InputError, match="out of range"):
        compiled(normal(4), np.array([1, index]), normal(2))
