"""The functions that make, rearrange, fold, search and multiply arrays, against NumPy's."""

import numpy as np
import pytest

import pumice.array as xp
from tests.support.arrays import assert_same, check, sample
from tests.support.sweeps import covering

ANY_DTYPE = {
    "reshape": lambda np, x: (
        x.reshape(-1),
        np.reshape(x, (x.shape[0], 1, x.size // len(x))),
        x.T.ravel(),
    ),
    "axes": lambda np, x: (np.moveaxis(x, 0, -1), x.swapaxes(0, 1), x.mT, x.transpose(1, 0, 2)),
    "ones": lambda np, x: (
        np.expand_dims(x, (0, -1)),
        x[:, None].squeeze(1),
        np.atleast_2d(x[0, 0]),
    ),
    "broadcast": lambda np, x: np.broadcast_arrays(x[:1], x[:, :1, :1]),
    "join": lambda np, x: (np.concat([x, x[:, :1], x], axis=1), np.stack([x] * 6, -1)),
    "join rows": lambda np, x: (np.vstack([x[0, 0]] * 2), np.hstack([x, x]), np.append(x, 1)),
    "split": lambda np, x: (*np.array_split(x, 3, 2), *np.split(x, [1], 1), *np.unstack(x)),
    "flip": lambda np, x: (np.flip(x), np.roll(x, (1, -7), (0, 2)), np.roll(x, 5)),
    "repeat": lambda np, x: (
        np.tile(x, (2, 1, 1, 3)),
        x.repeat(2, 1),
        x.repeat(np.arange(len(x)), 0),
    ),
    "diagonal": lambda np, x: (
        x.diagonal(1, 1, 2),
        np.diag(x[0, 0], -2),
        np.diag(x[0, 0], 1),
        x.trace(),
    ),
    "triangle": lambda np, x: (
        np.tril(x, -1),
        np.triu(x, 1),
        np.triu(x, -(10**12)) if np is xp else x,
    ),
    "like": lambda np, x: (np.zeros_like(x), np.ones_like(x, "int8"), np.full_like(x, 1, shape=2)),
    "sum": lambda np, x: (
        x.sum(),
        x.sum((0, 2), keepdims=True),
        x.prod(1),
        x[:0].sum(0),
        x[:0].prod(),
    ),
    "mean": lambda np, x: (x.mean(), x.mean(-1), x.var(), x.var((0, 2), ddof=1), x.std(2)),
    "truth": lambda np, x: (x.all(0), x.any(), np.count_nonzero(x, axis=1), x[:0].all()),
    "running": lambda np, x: (
        x.cumsum(),
        x.cumprod(2),
        np.cumulative_sum(x, axis=1, include_initial=True),
    ),
    "diff": lambda np, x: (np.diff(x), np.diff(x, 2, 2, prepend=x[..., :1])),
    "nonzero": lambda np, x: (*np.nonzero(x), np.argwhere(x), np.flatnonzero(x[:0])),
    "sort": lambda np, x: (np.sort(x), np.sort(x, None), np.argsort(x, 1, kind="stable")),
    "unique": lambda np, x: (*np.unique_all(x), np.unique(x[:0]), np.isin(x, x[0])),
    "search": lambda np, x: [
        np.searchsorted(np.sort(x[0], None), x, side) for side in ("left", "right")
    ],
    "take": lambda np, x: (
        x.take([[0, -1]], 2),
        np.take_along_axis(x, np.argsort(x, 1, kind="stable"), 1),
    ),
    "matmul": lambda np, x: (x @ x.mT, x[0, 0] @ x[0].T, np.dot(x, x.mT), np.inner(x, x[0])),
    "contract": lambda np, x: (
        np.tensordot(x, x, ([2, 0], [2, 0])),
        np.vecdot(x, x[0]),
        np.outer(x[0], x[0, 0]),
    ),
    "einsum": lambda np, x: (
        np.einsum("bij,bkj,i->bk", x, x, x[0, :, 0]),
        np.einsum("...j->j...", x),
    ),
}
ORDERED = {
    "extremes": lambda np, x: (x.max(), x.min(1), x.argmax(), x.argmin(2, keepdims=True)),
}


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "float32", "float64", "complex128"])
@pytest.mark.parametrize("name", [*ANY_DTYPE, *ORDERED])
def test_on_cpu_for_each_dtype_and_for_sizes_of_one(name, dtype):
    for shape in (3, 4, 5), (1, 1, 3), (2, 1, 4):
        if name in ANY_DTYPE or dtype != "complex128":
            check((ANY_DTYPE | ORDERED)[name], "cpu", sample(shape, dtype))


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("name", ANY_DTYPE)
@covering("name", "dtype")
def test_on_the_gpu(gpu, name, dtype):
    check(ANY_DTYPE[name], gpu, sample((3, 4, 5), dtype))


@pytest.mark.parametrize("name", ["sum", "running", "sort", "search", "matmul", "extremes"])
def test_bools_on_the_gpu(gpu, name):
    check((ANY_DTYPE | ORDERED)[name], gpu, sample((3, 4, 5), "bool"))


def test_nan_is_an_extreme_and_sorts_last(device):
    x = np.array([2, np.nan, -np.inf, 2, np.nan, 0], np.float32)

    def functions(np, x):
        found = np.searchsorted(np.sort(x), x)
        return x.max(), x.argmin(), found, *np.unique(x, return_counts=True), *np.unique_counts(x)

    check(functions, device, x)


def test_a_descending_sort_is_stable():
    assert xp.argsort(xp.asarray([1, 3, 1, 3]), descending=True).tolist() == [1, 3, 0, 2]


MADE = [
    lambda np, **at: (np.zeros((2, 0), **at), np.ones(3, "int8", **at), np.full((2, 3), 1j, **at)),
    lambda np, **at: (np.arange(7, **at), np.arange(9, -4, -3, **at), np.arange(3, 1, **at)),
    lambda np, **at: (np.arange(0.1, 2, 0.3, **at), np.arange(250, dtype="uint8", **at)),
    lambda np, **at: (np.arange(2**62, 2**62 + 3, **at), np.arange(1, 9, 0.5, "float16", **at)),
    lambda np, **at: (np.linspace(-1, 1, 101, dtype="float32", **at), np.linspace(0, 1j, 1, **at)),
    lambda np, **at: (
        np.linspace([0, 1], 9, 4, False, **at),
        np.linspace(0, 9, 5, dtype=int, **at),
    ),
    lambda np, **at: (np.eye(3, 5, 1, **at), np.eye(2, k=-9, dtype=bool, **at)),
    lambda np, **at: np.meshgrid(*(np.arange(n, **at) for n in (2, 3, 4))),
    lambda np, **at: np.asarray([[np.asarray(1.5, **at), 2], [3, 4]]),
]


@pytest.mark.parametrize("make", MADE)
def test_creation(gpu, make):
    for device in ("cpu", gpu):
        assert_same(make(xp, device=device), make(np))


def test_linspace_meets_zero_and_its_end_exactly(gpu):
    x = xp.linspace(-0.3, 0.3, 7, dtype=xp.float32, device=gpu)
    assert np.asarray(x)[[3, 6]].tolist() == [0, np.float32(0.3)]


@pytest.mark.parametrize("shape", [(1 << 24,), (600, 1 << 14), (1 << 18, 32)])
def test_a_long_float32_sum_is_as_good_as_a_pairwise_one(gpu, shape):
    """A thread's plain sum of equal numbers drifts by hundreds of ulp."""
    axis = int(np.argmax(shape))
    total = np.asarray(xp.full(shape, 0.1, xp.float32, device=gpu).compute().sum(axis))
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=3e-7)


def test_a_compensated_sum_keeps_infinity(gpu):
    x = np.ones((2, 5000), np.float32)
    x[0, 7], x[1] = np.inf, 3e38
    check(lambda _, x: x.sum(1), gpu, x)


def test_a_variance_around_a_large_mean(device):
    x = (1e4 + sample((16, 100_000), "float64") / 10).astype(np.float32)
    exact, ours = x.astype(np.float64).var(1), xp.asarray(x, device=device).var(1)
    assert abs(np.asarray(ours) - exact).max() <= abs(x.var(1) - exact).max()
