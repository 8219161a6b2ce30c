"""Which pipelines that read a parameter block are used."""

from types import SimpleNamespace

import pytest

from pumice.runtime import background, indirection
from pumice.runtime.device import Program, Statistics
from pumice.runtime.workers import Compilation


def spilling(spills):
    return Compilation(lambda: SimpleNamespace(statistics=Statistics(128, spills)))


@pytest.mark.parametrize(
    ("allowed", "usual", "own", "is_used"),
    [(0, 0, 0, True), (0, 0, 1, False), (32, 0, 32, True), (32, 20, 33, False), (0, 90, 90, True)],
)
def test_it_may_spill_what_the_device_allows_or_the_kernel_does(allowed, usual, own, is_used):
    features = SimpleNamespace(performance=SimpleNamespace(spills=allowed))
    program = Program(None, b"", spilling(usual), lambda: spilling(own))
    indirection.are_ready([program], features)
    background.settle()
    assert indirection.are_ready([program], features) == is_used
