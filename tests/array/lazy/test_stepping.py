"""A function under `jit` that assigns writes its arrays in place."""

import copy
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support import devices

START = np.arange(100, dtype=np.float32)


def test_it_allocates_no_array_and_records_nothing_once_warm(unchecked):
    arrays = [xp.asarray(START * i, device=unchecked) for i in range(6)]

    @pumice.jit
    def step():
        for x in arrays:
            x += 1

    for _ in range(30):
        step()
        pumice.synchronize()
    device = devices.real()
    with (
        mock.patch.object(device, "record", side_effect=AssertionError),
        mock.patch.object(device, "allocate", wraps=device.allocate) as allocate,
    ):
        for _ in range(5):
            step()
            pumice.synchronize()
    # A discrete GPU still takes a little working memory from its pool, for the numbers.
    assert not [call for call in allocate.call_args_list if call.args[0] >= START.nbytes]
    np.testing.assert_array_equal(arrays[5], START * 5 + 35)


KEEPERS = {
    "copy": xp.copy,
    "deep copy": copy.deepcopy,
    "lazy result": lambda x: x + 0,
    "copy of a view": lambda x: x[:].copy(),
    "result of jit": pumice.jit(lambda x: x * 1),
    "result of grad": lambda x: pumice.grad(lambda y: xp.sum(y * x))(xp.ones_like(x)),
    "moved": lambda x: x.to_device("auto"),
}


@pytest.mark.parametrize("name", KEEPERS)
def test_what_was_taken_from_an_array_keeps_its_value(name, gpu):
    x, kept = xp.asarray(START, device=gpu), {}
    step = pumice.jit(lambda x: x.__iadd__(1))
    for count in range(1, 12):
        step(x)
        if count % 4 == 0:
            kept[count] = KEEPERS[name](x)
    for count, y in kept.items():
        np.testing.assert_array_equal(y, START + count)


def test_several_functions_views_and_results_that_are_inputs(gpu):
    def advance(a, b):
        a += b

    def shift(a, b):
        old = b.copy()
        b[...] = a
        return old

    def halve(a, b):
        b[::2] = b[::2] / 2

    def run(namespace, wrap):
        a, b = namespace(START), namespace(START * 2)
        view, functions = a[3:9], [wrap(f) for f in (advance, shift, halve)]
        order = np.random.default_rng(0).choice(3, 30, p=[0.7, 0.15, 0.15])
        results = [functions[i](a, b) for i in order]
        return [a, b, view, *(y for y in results if y is not None)]

    ours = run(lambda x: xp.asarray(x, device=gpu), pumice.jit)
    for found, expected in zip(ours, run(np.array, lambda f: f), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_an_error_leaves_the_arrays_as_they_were(gpu):
    x, table = xp.asarray(START, device=gpu), xp.asarray(START, device=gpu)
    step = pumice.jit(lambda rows: x.__iadd__(xp.sum(table[rows])))
    for _ in range(4):
        step(np.array([1, 2]))
    with pytest.raises(IndexError):
        step(np.array([1, 100]))
        pumice.synchronize()
    step(np.array([0, 1]))
    np.testing.assert_array_equal(x, START + 13)
