"""Dask arrays whose chunks are ours."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from dask.base import tokenize
from dask.callbacks import Callback
from dask.sizeof import sizeof

import pumice
import pumice.array as xp
from pumice.dask import eager, from_numpy, to_numpy
from tests.support.arrays import assert_same
from tests.support.running import measured, normal

DATA = normal(24, 20)
ON_THE_DEVICE = {
    "elementwise": lambda x: np.where(x > 0, np.tanh(x) * 2, x.astype("i2")),
    "with NumPy's": lambda x: x + DATA,
    "sum": lambda x: x.sum(axis=0),
    "mean": lambda x: abs(x).mean(),
    "std": lambda x: x.std(axis=1),
    "max": lambda x: x.max(axis=0),
    "argmin": lambda x: x.argmin(axis=1),
    "matmul": lambda x: x @ x.T,
    "tensordot": lambda x: np.tensordot(x, x, axes=(0, 0)),
    "slices": lambda x: x[20:2:-3, None, 5:],
    "take": lambda x: x[[1, 17, 3]],
    "concatenate": lambda x: np.concatenate([x, x], axis=1),
    "rechunk": lambda x: x.rechunk((24, 7)) if isinstance(x, da.Array) else x,
}
OTHERS = {
    "min": lambda x: x.min(),
    "argmax": lambda x: x.argmax(),
    "nanmean": lambda x: np.nanmean(x, axis=0),
    "cumsum": lambda x: x.cumsum(axis=0),
    "einsum": lambda x: np.einsum("ij,kj->ik", x, x),
    "reshape": lambda x: x.reshape(2, 12, 20),
    "mask": lambda x: x[x[:, 0] > 0],
    "percentile": lambda x: np.percentile(x[:12, 0].astype("f8"), [50]),
}


def ours():
    return from_numpy(da.from_array(DATA, (12, 10)))


@pytest.mark.parametrize("name", ON_THE_DEVICE)
def test_work_stays_on_the_device(own_gpu, name):
    with mock.patch.object(xp.Array, "__array__", side_effect=AssertionError("a download")):
        lazy = ON_THE_DEVICE[name](ours())
        result = lazy.compute()
    assert isinstance(lazy._meta, xp.Array) and result.device == own_gpu
    assert_same(result, ON_THE_DEVICE[name](DATA))


@pytest.mark.parametrize("name", ON_THE_DEVICE | OTHERS)
def test_with_no_device_named(name):
    function = (ON_THE_DEVICE | OTHERS)[name]
    assert_same(function(ours()).compute(scheduler="threads"), function(DATA))


@pytest.mark.parametrize("data", [DATA, DATA[:0], DATA[0, 0, ...], DATA.astype("c8")])
def test_to_and_from_numpy(data):
    there = from_numpy(da.from_array(data, 7))
    back = to_numpy(there)
    assert_same(there.compute(), data)
    assert type(back._meta) is type(back.compute()) is np.ndarray
    np.testing.assert_array_equal(back.compute(), data, strict=True)


def test_assignment():
    x, expected = (source := ours().persist()).copy(), DATA.copy()
    for array in (x, expected):
        array[3], array[10:14, 9:11] = 1, DATA[:4, :2]
    assert_same(x.compute(), expected)
    assert_same(source.compute(), DATA)


def test_our_arrays_mix_with_dask_arrays():
    x = xp.asarray(DATA)
    assert_same((x * ours() + x - da.from_array(x, 9)).compute(), DATA * DATA)


@pytest.mark.parametrize("fuses", [True, False])
def test_each_task_computes_its_own_chunks(own_gpu, fuses):
    seen = []

    def look(key, result, *_):
        parts = result.values() if isinstance(result, dict) else [result]
        seen.extend(x.node.data is not None for x in parts if isinstance(x, xp.Array))

    with dask.config.set({"optimization.fuse.active": fuses}), Callback(posttask=look):
        x = np.tanh(ours())
        (x - x.mean(axis=0)).rechunk((8, 20))[1:].compute()
    assert len(seen) > 10 and all(seen)


def test_a_chain_of_elementwise_work_is_one_kernel_a_chunk(own_gpu):
    with measured() as changes:
        (np.tanh(ours() * 2) + 1).persist()
    assert changes["dispatches"] == 4


def test_a_slice_lets_go_of_its_chunk(own_gpu):
    with measured() as changes:
        kept = from_numpy(da.ones((1024, 1024), dtype="f4", chunks=-1))[:100].persist()
    assert kept.nbytes <= changes["device_bytes"] < 2**21


def test_an_error_is_raised_by_its_task():
    bad = ours().map_blocks(lambda x: x[xp.arange(12) + 1], meta=ours()._meta)
    with pytest.raises(IndexError):
        bad.persist()


def test_other_graphs_and_a_users_optimizer_are_left_alone():
    optimizer = mock.Mock(side_effect=da.optimize)
    spying = mock.patch.object(eager, "computed", side_effect=eager.computed)
    with dask.config.set(array_optimize=optimizer), spying as spy:
        da.ones(4, chunks=2).sum().compute()
        assert optimizer.called and not spy.called
        ours().sum().compute()
        assert spy.called


def test_size_and_token_need_no_work(own_gpu):
    x = xp.asarray(DATA) + 1
    with measured() as changes:
        assert sizeof(x) == DATA.nbytes
        assert (before := tokenize(x)) == tokenize(x) != tokenize(x + 1)
        assert tokenize(x[:0]) == tokenize((x + 1)[:0])
        assert ours().name == ours().name
    assert not changes["dispatches"] and not changes["bytes_downloaded"]
    assert tokenize(x.compute()) == before
    row = x[0]
    of_row, x[0, 0] = tokenize(row), 5
    assert tokenize(x) != before and tokenize(row) != of_row


@pytest.mark.parametrize("function", [from_numpy, to_numpy])
def test_only_dask_arrays_are_converted(function):
    with pytest.raises(pumice.Error, match="must be a Dask array, got ndarray"):
        function(DATA)


def test_the_functions_of_numpy_that_dask_needs():
    x, indices = xp.asarray(DATA), np.array([[0, 2], [3, 1]])
    assert_same(np.array(DATA, like=x, ndmin=3), DATA[None])
    flat = np.ravel_multi_index(tuple(xp.asarray(indices)), (3, 4))
    assert_same(flat, np.ravel_multi_index(indices, (3, 4)))
    for shape, message in [((3, 3), "out of bounds"), ((3, 4, 5), "needs 3 indices")]:
        with pytest.raises(pumice.InputError, match=message):
            np.ravel_multi_index(tuple(xp.asarray(indices)), shape)
