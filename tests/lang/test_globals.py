"""A kernel follows the names that it reads from outside."""

import functools
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import pumice
import pumice.array as xp
import pumice.lang as pl
from tests.support.running import measured

SCALE, TABLE, WEIGHTS = 1.0, {"scale": 1.0}, np.ones(2)
OPTIONS, MODULE = SimpleNamespace(scale=1), ModuleType("settings")


class Settings:
    scale = 1.0

    def doubled(self):
        return 2 * self.scale


SETTINGS = Settings()


@pl.function
def inlined():
    return SCALE


def plain():
    return SCALE


@pumice.kernel(checked=False)
def everything(out: pl.Output):
    out[0] = SCALE
    out[1] = inlined()
    out[2] = plain()
    out[3] = TABLE["scale"]
    out[4] = OPTIONS.scale
    out[5] = MODULE.scale
    out[6] = SETTINGS.doubled() / 2
    out[7] = WEIGHTS.sum() - 1


@pytest.mark.parametrize("wrap", [lambda function: function, pumice.jit])
@pytest.mark.parametrize(
    ("change", "changed"),
    [
        (lambda patch: patch.setitem(globals(), "SCALE", 3.0), {0, 1, 2}),
        (lambda patch: patch.setitem(TABLE, "scale", 3.0), {3}),
        (lambda patch: patch.setattr(OPTIONS, "scale", 3), {4}),
        (lambda patch: patch.setattr(MODULE, "scale", 3.0), {5}),
        (lambda patch: patch.setattr(Settings, "scale", 3.0), {6}),
        (lambda patch: WEIGHTS.fill(2), {7}),
    ],
)
def test_each_launch_sees_the_values_of_its_time(device, monkeypatch, wrap, change, changed):
    @wrap
    def run():
        everything.launch(out := xp.empty(8, device=device), groups=1, group=1)
        return out

    monkeypatch.setitem(globals(), "WEIGHTS", np.ones(2))
    MODULE.scale = 1.0
    before = run()
    change(monkeypatch)
    after = run()
    assert before.tolist() == [1] * 8
    assert after.tolist() == [3 if i in changed else 1 for i in range(8)]


def test_a_cached_object_and_an_index_are_followed(device):
    settings, table = functools.cache(lambda: {"scale": 1.0}), [0.0, 10.0, 20.0]

    @pumice.kernel
    def fill(out: pl.Output):
        out[0] = settings()["scale"] + table[row]

    results = []
    for scale, row in [(None, 0), (2.0, 0), (2.0, 1)]:  # noqa: B007
        if scale:
            settings()["scale"] = scale
        fill.launch(out := xp.empty(1, device=device), threads=1, group=1)
        results.append(out)
    assert [float(x[0]) for x in results] == [1, 2, 12]


def test_a_closure_variable_that_returns_to_a_value_compiles_nothing(gpu):
    @pumice.kernel
    def fill(out: pl.Output):
        out[0] = value

    out = xp.zeros(1, device=gpu).compute()
    for value in (1, 2):
        fill.launch(out, threads=1)
        assert out.tolist() == [value]
    value = 1
    with measured() as changes:
        fill.launch(out, threads=1)
    assert (out.tolist(), changes["kernels_compiled"]) == ([1], 0)
