"""Calls a function of one name in NumPy and in our namespace, and compares what happens."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.arrays import assert_same, sample

DTYPES = ("bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64")
_BUILT_IN = (ValueError, TypeError, IndexError, ZeroDivisionError, OverflowError, RuntimeError)


def holed(shape, dtype="float32"):
    """About a quarter are NaN, where the dtype has one."""
    x = sample(shape, dtype)
    if x.dtype.kind in "fc":
        x[sample(shape, seed=1) > 0.7] = np.nan
    return x


@contextmanager
def _quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _ours(name, device, args, kwargs):
    def placed(x):
        return xp.asarray(x, device=device) if isinstance(x, np.ndarray) else x

    return getattr(xp, name)(*map(placed, args), **{key: placed(x) for key, x in kwargs.items()})


def agree(name, *args, on="cpu", library=np, tolerance=None, **kwargs):
    result = _ours(name, on, args, kwargs)  # first, since NumPy's `cov` writes to its weights
    with _quietly():
        expected = getattr(library, name)(*args, **kwargs)
    assert_same(result, expected, tolerance)


def both_refuse(name, *args, library=np, **kwargs):
    """Our error is each built-in that theirs is, and begins with the function's name."""
    with _quietly(), pytest.raises(_BUILT_IN) as theirs:
        getattr(library, name)(*args, **kwargs)
    with pytest.raises(pumice.Error, match=rf"^{name}\b") as ours:
        _ours(name, "cpu", args, kwargs)
    assert all(isinstance(ours.value, x) for x in _BUILT_IN if isinstance(theirs.value, x))
