"""Runs arrays on a profile of the device, and compares them with NumPy's."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import pumice.array as xp
from pumice.array.lazy import compiling
from pumice.runtime import discovery
from tests.support import devices, processors
from tests.support.running import TOLERANCES, assert_close

_current = [None]


def forget_compiled():
    compiling._executors.clear()
    compiling.compiled.cache_clear()


@contextmanager
def on(profile, **changes):
    """Gives the device's id. What was compiled for a profile stays until another is used."""
    if profile == "cpu":
        yield "cpu"  # small work runs in NumPy, as it does for users
        return
    if _current[0] != (profile, changes):
        _current[0] = (profile, changes)
        forget_compiled()
    if profile in processors.COMPILED:
        with processors.on(profile):
            yield "cpu"
        return
    checked = devices.real() if profile == "unchecked" else devices.device(profile, **changes)
    with mock.patch.object(discovery, "open_device", lambda x: None if x.id == "cpu" else checked):
        yield devices.gpu_id(profile)


def sample(shape, dtype="float32", seed=0):
    shape = np.atleast_1d(shape).astype(int)
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        low, high = {"b": (0, 2), "i": (-9, 10), "u": (0, 19)}[dtype.kind]
        return rng.integers(low, high, shape).astype(dtype)
    real, imag = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imag if dtype.kind == "c" else real).astype(dtype)


def assert_same(result, expected, tolerance=None):
    """`result` is an `Array`, or several, with NumPy's shape and dtype and, nearly, its values."""
    if isinstance(expected, tuple | list):
        assert len(result) == len(expected)
        for pair in zip(result, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    expected = np.asarray(expected)
    assert isinstance(result, xp.Array)
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    found = np.asarray(result)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "c":
        found, expected = (np.stack([z.real, z.imag]) for z in (found, expected))
    assert_close(found, expected, tolerance or TOLERANCES.get(found.dtype.name))


def check(function, device, *operands, tolerance=None):
    """`function(namespace, *arrays)` gives the same with our arrays as with NumPy's."""
    with np.errstate(all="ignore"):
        expected = function(np, *(x.copy() for x in operands))
    result = function(xp, *(xp.asarray(x, device=device) for x in operands))
    assert_same(result, expected, tolerance)
