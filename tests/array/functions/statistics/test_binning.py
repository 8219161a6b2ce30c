import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse, holed
from tests.support.arrays import assert_same, sample
from tests.support.running import counted


def around_the_edges(dtype):
    edges = np.linspace(-0.3, 1.9, 24, dtype=dtype)
    return np.concatenate([edges, np.nextafter(edges, 9)[:-1], np.nextafter(edges, -9)[1:]])


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_dtypes(dtype):
    x = sample((5, 8), dtype)
    agree("histogram", x)
    agree("histogram", x, 4, (0, 1.5), True)
    agree("histogram", x, [-1, 0, 0, 1, 3])
    agree("digitize", x, [-1, 0, 1])


def test_values_at_the_edges(device):
    for dtype in ("float32", "float64") if device == "cpu" else ("float32",):
        agree("histogram", around_the_edges(dtype), 23, on=device)
        agree("histogram", around_the_edges(dtype), 23, (-0.3, 1.9), on=device)


def test_histogram():
    x = sample(50)
    for dtype in ("int32", "float32", "float64", "complex64"):
        agree("histogram", x, 5, weights=sample(50, dtype, seed=1))
    agree("histogram", x, np.array([-np.inf, 0, 1, np.inf]), weights=np.abs(x))
    agree("histogram", x, [-1, 0, 2], density=True, weights=np.abs(x), tolerance=3e-6)
    agree("histogram", x, 3, (np.float64(-1), np.float64(1)))
    agree("histogram", x, 1, (2, 2))
    agree("histogram", x, [1])
    agree("histogram", holed(50), 4, (-1, 1))
    agree("histogram", holed(50), [-1, 0, 1])
    for special in (sample(0), np.full(3, 2.0), np.array(1)):
        agree("histogram", special, 3)
    for args in ((0,), (2.5,), ([2, 1],), ([[1, 2]],), (3, (1, 0)), (3, (0, np.inf))):
        both_refuse("histogram", x, *args)
    both_refuse("histogram", holed(50))
    both_refuse("histogram", x, weights=x[1:])
    with pytest.raises(pumice.UnsupportedError, match=r"histogram: .*'auto'"):
        xp.histogram(x, "auto")


def test_many_weights_are_not_lost():
    weights = np.full(300_000, 0.1, "float32")
    totals, _ = xp.histogram(xp.zeros(weights.size, device="cpu"), 1, weights=weights)
    assert_same(totals, np.float32([weights.sum(dtype="float64")]))


def test_bincount():
    for dtype in ("bool", "uint8", "int32", "int64"):
        agree("bincount", np.abs(sample(40, dtype)))
    x = sample(40, "uint16")
    agree("bincount", x, sample(40), 30)
    agree("bincount", x, x, 2)
    agree("bincount", x[:0], minlength=3)
    agree("bincount", [])
    for args in ((sample(9, "int8"),), (sample(3),), (x[None],), (x, x[1:]), (x, None, -1)):
        both_refuse("bincount", *args)


@pytest.mark.parametrize("right", [False, True])
def test_digitize(right):
    x = np.concatenate([holed(20), np.arange(-2, 3), [np.inf]])
    for bins in ([-1, 0, 0, 2], [2, 0, 0, -1], [1, 1], [0], []):
        agree("digitize", x, bins, right)
    for args in ((x, [0, 2, 1]), (x, [[0]]), (x + 1j, [0])):
        both_refuse("digitize", *args, right)


def test_on_the_gpu(gpu):
    agree("bincount", sample(300, "uint32"), sample(300), on=gpu)
    agree("digitize", sample(300), np.float32([1, 0, -1]), on=gpu)


def test_a_histogram_reads_back_only_its_ends(gpu):
    x = xp.asarray(sample(3000), device=gpu)
    assert counted(lambda: xp.histogram(x, 23))["bytes_downloaded"] == 2 * x.itemsize
    assert counted(lambda: xp.histogram(x, 23, (0, 1)))["bytes_downloaded"] == 0


def test_under_jit():
    def work(lib, x, edges):
        return *lib.histogram(x, 7), *lib.histogram(x, edges), lib.digitize(x, edges)

    traced, edges = pumice.jit(work), np.array([-1, 0, 0.5])
    for x in (sample(50), sample(50, seed=1), np.ones(50, "float32"), sample(50, "int32")):
        assert_same(traced(xp, x, edges), work(np, x, edges))
