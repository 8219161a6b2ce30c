"""Tells the cases that `make test` runs from those that only `make test-all` runs.

A case with the mark `exhaustive` repeats what others check. `first` and `covering` hand it out.
"""

from collections import Counter, defaultdict

import pytest

from tests.support.processors import COMPILED

exhaustive = pytest.mark.exhaustive


def first(count, values):
    """Parameters, such as seeds, of which all but the first `count` are exhaustive."""
    return [pytest.param(x, marks=exhaustive if i >= count else ()) for i, x in enumerate(values)]


def covering(*groups):
    """Of a test's cross product, `make test` runs a subset that has every value of each group.

    A group names one parameter or several. `@covering("name", "profile dtype")` runs every name,
    and every pair of profile and dtype, but not every name with every pair. Cases whose `profile`
    or `device` is `cpu` compile nothing, so they all run. The subset is chosen from the others, and
    once more from those on the compiled CPU.
    """
    return pytest.mark.covering(*groups)


def mark_repetition(items):
    """Marks as exhaustive the cases that a `covering` test can do without."""
    tests = defaultdict(dict)
    for item in items:
        if mark := item.get_closest_marker("covering"):
            given = item.callspec.params
            if "cpu" not in (given.get("profile"), given.get("device")):
                values = [repr({name: given[name] for name in x.split()}) for x in mark.args]
                is_cpu = any(given.get(x) in COMPILED for x in ("profile", "device"))
                tests[item.function, is_cpu][item] = values
    for cases in tests.values():
        for item in cases.keys() - _cover(cases):
            item.add_marker(exhaustive)


def _cover(cases):
    """Takes the case with the most new values, then with the least used ones, then the earliest."""
    chosen, uses = set(), Counter()

    def merit(case):
        counts = [uses[value] for value in cases[case]]
        return counts.count(0), -sum(counts)

    while merit(best := max(cases, key=merit))[0]:
        chosen.add(best)
        uses.update(cases[best])
    return chosen
