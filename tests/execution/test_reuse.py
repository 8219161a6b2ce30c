"""What one call, or one process, leaves for the next."""

from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.compiler.plan.schedule import Schedule
from pumice.kernels.rows import RowsTemplate
from tests.support import devices
from tests.support.running import (
    Compiled,
    assert_close,
    collect_garbage,
    counted,
    normal,
)


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def standard(x):
    centered = x.astype(np.float64) - x.mean(1, np.float64, keepdims=True)
    return centered / np.sqrt((centered**2).mean(1, keepdims=True) + 1e-5)


def test_kernels_come_from_the_disk_cache_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))
    x = normal(5, 301)

    def builds():
        with spying(RowsTemplate, "build") as build:
            norm = Compiled(lambda x: ops.layer_norm(x, [1], 1e-5)[0], "gpu", symbolic=True)
            assert_close(norm(x), standard(x))
        return build.call_count

    assert (builds(), builds()) == (1, 0)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"size0", b"size1"))
    assert (builds(), builds()) == (1, 0)


@pytest.mark.parametrize("profile", ["gpu", "subgroup", "small"])
def test_growing_lengths_keep_their_layout_for_a_while(profile):
    weights = normal(16, 16)

    def step(cache, new):
        new = ops.matmul(ops.reshape(new, (1, 16)), ops.constant(weights))
        cache = ops.concat([ops.reshape(cache, (cache.shape[0], 16)), new], 0)
        return cache, ops.matmul(ops.softmax(ops.matmul(new, ops.transpose(cache)), [1]), cache)

    compiled, reference = (Compiled(step, p, symbolic=True) for p in (profile, "cpu"))
    cache = normal(2, 16)
    with spying(Schedule, "__init__") as laid_out:
        for turn in range(60):
            new = normal(1, 16, seed=turn) / 4
            expected, (cache, result) = reference(cache, new), compiled(cache, new)
            assert_close(cache, expected[0])
            assert_close(result, expected[1])
        assert_close(compiled(cache[:7], new)[1], reference(cache[:7], new)[1])
    assert laid_out.call_count < 10


@pytest.mark.parametrize("profile", ["gpu", "subgroup"])
def test_large_results_stay_as_they_are_while_any_view_of_them_lives(profile):
    compiled, x = Compiled(lambda x: [x + 1, x + 1, x * 2], profile), normal(2**18)
    kept = []
    for turn in range(8):
        first, same, doubled = compiled(x + turn)
        same[:] = 0
        kept.append((first[5:].reshape(1, -1), memoryview(doubled)))
    del compiled, first, doubled
    collect_garbage()
    for turn, (part, doubled) in enumerate(kept):
        np.testing.assert_array_equal(part[0], (x + turn + 1)[5:])
        np.testing.assert_array_equal(doubled, (x + turn) * 2)


@devices.vulkan_only
def test_large_results_that_are_dropped_take_no_new_memory():
    compiled, x = Compiled(lambda x: x + 1, "gpu"), normal(2**18)
    results = [compiled(x), compiled(x)]
    places = {result.ctypes.data for result in results}
    assert not any(result.flags.owndata for result in results)

    def feed_back():
        results.pop(0)
        results.append(compiled(results[0]))

    for turn in range(2, 6):
        assert counted(feed_back)["device_bytes"] == 0 and results[1].ctypes.data in places
        assert_close(results[1], x + np.float64(turn))


@devices.vulkan_only
def test_a_small_result_keeps_no_large_memory_alive():
    outer = Compiled(lambda x: ops.expand_dims(x, [1]) * x, "gpu", symbolic=True)
    results = [outer(normal(count)) for count in (3, 4, 1000, 5, 6)]
    assert [result.base is None for result in results] == [True, True, False, True, True]
    assert_close(results[-1], np.outer(normal(6), normal(6)))
