from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.compiler.plan import tuning
from pumice.kernels.rows import RowsTemplate
from tests.support.running import Compiled, assert_close, counted, normal


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))


def total(x):
    return ops.reduce("add", x * x, [1])


def variant(x, **options):
    return Compiled(total, "gpu", symbolic=True, **options).report(x).operations[0].variant


def favouring(label):
    """Makes the option with `label` look fastest, whatever it takes."""
    levels, current = tuning._commands, {}

    def noting(device, step, chosen, *rest):
        current[id(made := levels(device, step, chosen, *rest))] = str(chosen.variant)
        return made

    def seconds(device, levels, repeats):
        return 1 if current[id(levels)] == label else 2

    return mock.patch.multiple(tuning, _commands=noting, _seconds=seconds)


def test_a_winner_serves_later_sessions_at_its_own_sizes_and_near_them():
    x, label = normal(300, 64), "2 threads a row"
    usual = variant(x)
    with favouring(label):
        assert variant(x, tune=True) == label != usual
    with mock.patch.object(tuning, "_seconds", side_effect=AssertionError):
        assert variant(x) == variant(x, tune=True) == label
        assert variant(x[:250]) == label and variant(x[:100]) == usual
        assert_close(
            Compiled(total, "gpu", symbolic=True)(x[:251, :61]),
            (x[:251, :61].astype("f8") ** 2).sum(1)[:, None],
        )
        assert_close(
            Compiled(total, "gpu", symbolic=True)(x), (x.astype("f8") ** 2).sum(1)[:, None]
        )


def test_a_wrong_option_cannot_win():
    x, label, build = normal(300, 64), "2 threads a row", RowsTemplate.build

    def lazy(self, device, teams):
        launches = build(self, device, teams)
        return [replace(launches[0], groups=1)] if str(teams) == label else launches

    with favouring(label), mock.patch.object(RowsTemplate, "build", lazy):
        assert variant(x, tune=True) != label


def test_damaged_winners_cost_only_speed(tmp_path):
    x = normal(300, 64)
    with favouring("2 threads a row"):
        variant(x, tune=True)
    (stored,) = (tmp_path / "tuning").iterdir()
    stored.write_bytes(stored.read_bytes()[:-3])
    assert variant(x) != "2 threads a row"


def test_baked_sizes_give_the_same_results():
    weights, table = normal(8, 8, 3, 3), normal(50, 8)

    def network(x, ids):
        x = ops.reshape(x, (x.shape[0], 8, *x.shape[2:]))
        window = ops.Sliding((3, 3), (2, 1), (1, 1), ((1, 1), (1, 1)))
        y = ops.relu(ops.conv(x, ops.constant(weights), window))
        rows = ops.take(ops.constant(table), ids, 0)
        return ops.softmax(y, [3]), ops.concat([rows, -rows], 1)

    tuned = Compiled(network, "gpu", symbolic=True, tune=True)
    arrays = normal(2, 8, 9, 12), np.arange(-7, 8).reshape(3, 5)
    for result, expected in zip(tuned(*arrays), Compiled(network, "cpu")(*arrays), strict=True):
        assert_close(result, expected)
    assert counted(lambda: tuned(*arrays))["kernels_compiled"] == 0
