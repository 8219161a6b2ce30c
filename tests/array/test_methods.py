"""Python's operators on arrays, where they differ from the functions behind them."""

from unittest import mock

import numpy as np
import pytest

import pumice.array as xp


@pytest.mark.parametrize("other", [None, "a", b"a", object(), {}, ...])
def test_equality_with_what_is_no_number_is_elementwise(other):
    ours, theirs = xp.arange(3.0, device="cpu"), np.arange(3.0)
    assert (ours == other).tolist() == (theirs == other).tolist()
    assert (other != ours).tolist() == (other != theirs).tolist()
    assert other not in ours


def test_an_object_that_defines_equality_decides():
    assert (xp.arange(3.0, device="cpu") == mock.ANY) is True


@pytest.mark.parametrize("weights", [None, [1.0, 3.0]])
def test_what_average_returns_are_scalars(weights):
    results = xp.average(xp.ones(2, device="cpu"), weights=weights, returned=True)
    expected = np.average(np.ones(2), weights=weights, returned=True)
    for result, number in zip(results, expected, strict=True):
        other = result
        other += 1
        assert result == number
