"""Compares gradients with central differences in float64."""

import numpy as np

import pumice
import pumice.array as xp
from tests.support.arrays import sample

_STEP = 1e-6


def weighed(function):
    """One number that depends on every element of every result, each by another weight."""

    def total(*arrays):
        results = function(*arrays)
        results = results if isinstance(results, tuple | list) else [results]
        parts = [p for y in results for p in ((y.real, y.imag) if y.dtype.kind == "c" else (y,))]
        return sum(xp.sum(y * sample(y.shape, y.dtype, seed=100 + i)) for i, y in enumerate(parts))

    return total


def differences(total, operands):
    """For complex numbers, the slopes along their two parts."""

    def at(position, x):
        given = (*operands[:position], x, *operands[position + 1 :])
        return float(total(*(xp.asarray(y, device="cpu") for y in given)))

    found = [np.zeros_like(x) for x in operands]
    for position, (x, slopes) in enumerate(zip(operands, found, strict=True)):
        for index in np.ndindex(x.shape):
            for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
                step = np.zeros_like(x)
                step[index] = unit * _STEP
                rise = at(position, x + step) - at(position, x - step)
                slopes[index] += unit * rise / (2 * _STEP)
    return found


def gradients(total, operands, device):
    arrays = [xp.asarray(x, device=device) for x in operands]
    return [np.asarray(x) for x in pumice.grad(total, range(len(arrays)))(*arrays)]


def check(function, *operands, device="cpu"):
    """Operands are arrays of float64 or complex128, or shapes of random ones."""
    operands = [
        x if isinstance(x, np.ndarray) else sample(x, "float64", seed)
        for seed, x in enumerate(operands)
    ]
    total = weighed(function)
    expected = differences(total, operands)
    for found, slopes in zip(gradients(total, operands, device), expected, strict=True):
        assert found.dtype == slopes.dtype
        np.testing.assert_allclose(found, slopes, rtol=1e-6, atol=2e-8 * max(1, abs(slopes).max()))


def check_twice(function, *operands):
    """The first and the second derivative, each along a random direction, from one program."""
    positions = range(len(operands))
    directions = [sample(x.shape, x.dtype, 50 + i) for i, x in enumerate(operands)]

    def along(found):
        return sum(xp.sum((g * d.conj()).real) for g, d in zip(found, directions, strict=True))

    def slope(*arrays):
        total, found = pumice.value_and_grad(weighed(function), positions)(*arrays)
        return along(found), total

    @pumice.jit
    def derivatives(*arrays):
        (first, total), found = pumice.value_and_grad(slope, positions, has_aux=True)(*arrays)
        return total, first, along(found)

    def at(step):
        moved = (x + step * d for x, d in zip(operands, directions, strict=True))
        return np.array([*map(float, derivatives(*(xp.asarray(x, device="cpu") for x in moved)))])

    expected = (at(_STEP) - at(-_STEP))[:2] / (2 * _STEP)
    np.testing.assert_allclose(at(0)[1:], expected, rtol=1e-6, atol=2e-8, equal_nan=False)
