"""What `covering` leaves to `make test`."""

import itertools
from types import SimpleNamespace

import pytest

from tests.support import sweeps

AXES = {"name": "abcdef", "profile": ("cpu", "gpu", "small"), "dtype": ("f2", "f4")}


class Case:
    function = None

    def __init__(self, values, mark):
        self.callspec = SimpleNamespace(params=dict(zip(AXES, values, strict=True)))
        self.values, self.marks = values, []
        self.get_closest_marker, self.add_marker = lambda _: mark, self.marks.append


def kept(*groups):
    cases = [Case(x, sweeps.covering(*groups)) for x in itertools.product(*AXES.values())]
    sweeps.mark_repetition(cases)
    return [case.values for case in cases if not case.marks]


def test_every_value_of_each_group_runs_on_a_gpu():
    on_gpus = [x for x in kept("name", "profile dtype") if x[1] != "cpu"]
    assert [x[0] for x in on_gpus] == [*AXES["name"]]
    assert {x[1:] for x in on_gpus} == {*itertools.product(("gpu", "small"), AXES["dtype"])}


def test_every_case_on_cpu_runs():
    assert sum(x[1] == "cpu" for x in kept("name")) == 12


def test_a_misspelt_parameter_is_an_error():
    with pytest.raises(KeyError, match="names"):
        kept("names")
