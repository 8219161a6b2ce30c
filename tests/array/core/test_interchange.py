"""DLPack on a CUDA device. A simulated card's memory is the host's, so NumPy reads its capsules."""

import weakref

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.core.dtypes import BFLOAT16
from pumice.runtime.cuda.dlpack import tensor_in
from tests.support import arrays
from tests.support import cuda as simulation
from tests.support.arrays import assert_same, sample
from tests.support.running import collect_garbage


@pytest.fixture
def cuda():
    with arrays.on("cuda") as name:
        yield name


@pytest.fixture
def simulated(cuda):
    if simulation.driver is None:
        pytest.skip("the host cannot read a real card's memory")
    return cuda


class Moved:
    """Says that what `source` exports lies at `place`."""

    def __init__(self, source, place):
        self.source, self.place = source, place

    def __dlpack_device__(self):
        return self.place

    def __dlpack__(self, stream=None, max_version=None, **_):
        capsule = self.source.__dlpack__(max_version=max_version)
        tensor_in(capsule).device = self.place
        return capsule


def seen(x):
    return np.from_dlpack(Moved(x, (1, 0)))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "uint64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 70)], ids=str)
def test_an_array_is_lent(simulated, dtype, shape):
    x = xp.asarray(values := sample(shape, dtype), device=simulated)
    assert x.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(seen(x), values, strict=True)
    np.testing.assert_array_equal(np.from_dlpack(x, device="cpu"), values, strict=True)
    assert seen(x).ctypes.data == seen(x).ctypes.data or not values.size
    assert_same(xp.from_dlpack(Moved(x, (2, 0)), copy=False), values)


def test_bfloat16_goes_both_ways(cuda):
    x = xp.asarray(values := sample(9, "float32").astype(BFLOAT16), device=cuda)
    capsule = x.__dlpack__()
    assert (tensor_in(capsule).code, tensor_in(capsule).bits) == (4, 16)
    assert_same(xp.from_dlpack(Moved(x, x.__dlpack_device__())), values)


def test_a_loan_holds_the_memory_until_it_ends(simulated):
    collect_garbage()
    before = pumice.stats()["device_bytes"]
    loan = seen(xp.asarray(values := sample(4096), device=simulated))
    collect_garbage()
    xp.asarray(-values, device=simulated)
    np.testing.assert_array_equal(loan, values)
    assert pumice.stats()["device_bytes"] == before + values.nbytes
    del loan
    assert pumice.stats()["device_bytes"] == before


def test_a_step_never_writes_over_a_loan(simulated):
    x = xp.asarray(np.zeros(300, np.float32), device=simulated)
    step = pumice.jit(lambda x: x.__iadd__(1).shape)
    for _ in range(3):
        step(x)
    loan = seen(x)
    for _ in range(3):
        step(x)
    assert set(loan) == {3} and set(np.asarray(x)) == {6}


def test_borrowed_memory_is_shared_and_given_back(simulated):
    source = np.arange(400, dtype=np.float32)
    x, alive = xp.from_dlpack(Moved(source, (2, 0))), weakref.ref(source)
    source[7] = -1
    expected = source * 2
    del source
    assert x.device == simulated
    assert_same(x * 2, expected)
    assert alive() is not None
    del x
    collect_garbage()
    assert alive() is None


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-2, 1:], lambda x: x.ravel()[1:], lambda x: x[:, 3]],
    ids=["transposed", "backwards", "unaligned", "column"],
)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_other_layouts_are_copied(simulated, view, dtype):
    lent = seen(xp.asarray(sample((30, 11), dtype), device=simulated))
    expected, source = view(lent).copy(), Moved(view(lent), (2, 0))
    x = xp.from_dlpack(source)
    with pytest.raises(BufferError, match="row-major"):
        xp.from_dlpack(source, copy=False)
    lent[...] = 0
    assert_same(x, expected)


def test_a_copy_is_apart(simulated):
    x = xp.asarray(values := sample(300), device=simulated)
    y, capsule = xp.from_dlpack(Moved(x, (2, 0)), copy=True), x.__dlpack__(copy=True)
    assert tensor_in(capsule).data != seen(x).ctypes.data
    seen(x)[:] = 0
    assert_same(y, values)


def test_a_result_that_nothing_else_has_seen_is_lent_with_no_copy(simulated):
    x = (xp.asarray(sample(300), device=simulated) * 2).compute()
    before = pumice.stats()["device_bytes"]
    loan = seen(x)
    assert pumice.stats()["device_bytes"] <= before
    loan[:] = 7
    assert set(np.asarray(x + 1)) == {8}


@pytest.mark.parametrize(
    "make", [xp.copy, lambda x: x * 1, lambda x: (x[:] + 0).compute(), lambda x: xp.copy(x[:])]
)
def test_a_borrower_changes_only_the_array_that_it_got(simulated, make):
    x = xp.asarray(np.ones(300, np.float32), device=simulated)
    earlier = make(x)
    loan = seen(x)
    later = make(x).compute()
    loan[:] = 7
    assert [set(np.asarray(y)) for y in (earlier, later, x)] == [{1}, {1}, {7}]


def test_a_copy_of_borrowed_memory_is_apart(simulated):
    source = seen(xp.ones(300, device=simulated))
    x = xp.from_dlpack(Moved(source, (2, 0)))
    copies = xp.asarray(x, copy=True), xp.from_dlpack(x, copy=True)
    source[:] = 7
    assert [set(np.asarray(y)) for y in (*copies, x)] == [{1}, {1}, {7}]


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_real_library_shares_both_ways(cuda, name):
    if simulation.driver is not None:
        pytest.skip("PyTorch and CuPy need a real card")
    library = pytest.importorskip(name)
    if name == "torch" and not library.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x = xp.asarray(values := sample(1 << 20), device=cuda)
    theirs = library.from_dlpack(x * 2)
    theirs += 1
    before = pumice.stats()
    ours = (xp.from_dlpack(theirs, copy=False) * 3).compute()
    assert pumice.stats()["bytes_downloaded"] == before["bytes_downloaded"]
    assert_same(ours, (values * 2 + 1) * 3)
    borrowed = xp.from_dlpack(theirs)
    for _ in range(1000):
        theirs *= -1
    theirs *= 0
    assert not np.asarray(borrowed).any()
