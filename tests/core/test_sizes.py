import pytest

from pumice.core import algebra
from pumice.core.ranges import ALIGNMENT, Ranges
from pumice.core.sizes import Scope, current


def size(value):
    scope = Scope()
    scope.bindings["n"] = value
    return scope.named("n")


def admitted(n, values):
    return [
        all(guard.holds(algebra.evaluate(guard.expr, {"n": value})) for guard in n.scope.guards)
        for value in values
    ]


def test_arithmetic_and_provable_questions_record_no_guard():
    n = size(10)
    assert current((n * 12 + 4) // 4) == 31
    assert n * 384 // (n * 12) == 32
    assert n > 1 and n != 0 and n + 1 > n
    assert not n.scope.guards


def test_a_branch_holds_for_the_sizes_that_take_it():
    assert min(n := size(10), 512) is n
    assert admitted(n, (2, 512, 513)) == [True, True, False]


def test_turning_a_size_into_an_int_specialises_it():
    assert list(range((n := size(7)) // 2)) == [0, 1, 2]
    assert admitted(n, (5, 6, 7, 8)) == [False, True, True, False]


@pytest.mark.parametrize("divisor", [3, -3])
def test_division_floors_as_python_does(divisor):
    n = size(7)
    assert (current(-n // divisor), current(-n % divisor)) == divmod(-7, divisor)


def test_ranges_that_are_given_back_join_again():
    ranges = Ranges(3 * ALIGNMENT)
    starts = [ranges.take(1) for _ in range(4)]
    assert starts == [0, ALIGNMENT, 2 * ALIGNMENT, None]
    for start in (0, 2 * ALIGNMENT, ALIGNMENT):
        assert ranges.take(2 * ALIGNMENT) is None
        ranges.give_back(start, 1)
    assert ranges.is_unused
