"""A device with only 32-bit types gives NumPy's bits for the others."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support import arrays
from tests.support.running import assert_close, model, normal, reference, session

INTEGERS = ["int8", "uint8", "int16", "uint16", "int64", "uint64"]


@pytest.fixture
def bare():
    with arrays.on("bare") as name:
        yield name


def pairs(dtype):
    """The ends, the neighbours of powers of two, and numbers of every length, each with each."""
    rng, bits = np.random.default_rng(0), 8 * np.dtype(dtype).itemsize
    near = [
        2**n + step for n in (0, 7, 24, 31, 32, 40, bits - 1) if n < bits for step in (-1, 0, 1)
    ]
    odd = [int(rng.integers(2**62)) * 4 + 3 >> n for n in range(64 - bits, 64, 5)]
    ties = [(2**24 + 1 << 20) + step for step in (-1, 0, 1)]
    numbers = np.array([x % 2**64 for y in (*near, *odd, *ties) for x in (y, -y)], "uint64")
    return [x.ravel()[1:] for x in np.meshgrid(*[numbers.astype(dtype)] * 2)]


def same_bits(function, device, *operands):
    with np.errstate(all="ignore"):
        expected = function(np, *operands)
    results = pumice.jit(lambda *x: function(xp, *x))(
        *(xp.asarray(x, device=device) for x in operands)
    )
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(result), wanted, strict=True)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_arithmetic(dtype, bare):
    def function(xp, a, b):
        count = b & (8 * a.itemsize - 1)
        results = [a + b, a - b, a * b, -a, a // b, a % b, a << count, a >> count, ~a & b ^ a]
        return [xp.stack(results), xp.stack([a < b, a <= b, a == b]), xp.maximum(a, b)]

    same_bits(function, bare, *pairs(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_conversions(dtype, bare):
    def function(xp, a, halved):
        others = [a.astype(other) for other in (*INTEGERS, "int32", "float32", "float16", "bool")]
        return [*others, halved.astype(dtype)]

    a = pairs(dtype)[0]
    same_bits(function, bare, a, a.astype("float32") * 0.49)


def test_every_float16(bare):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    with np.errstate(invalid="ignore"):
        between = (halves[:-1].astype("float32") + halves[1:]) / 2
    singles = np.concatenate([between, np.nextafter(between, 0), np.float32([65520, 1e9, 1e-30])])
    same_bits(lambda xp, a, b: [a.astype("float32"), b.astype("float16")], bare, halves, singles)


@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_shared_memory(dtype, bare):
    def function(xp, a):
        return [xp.sum(a, dtype=dtype), xp.cumsum(a, dtype=dtype), xp.sort(a), xp.argmax(a)]

    same_bits(function, bare, pairs(dtype)[0])


def test_a_model_with_indices_and_masks():
    text = """(int64[n] ids, bool[n] kept) => (float[n,5] y, int64[n] best) {
        rows = Gather(table, ids)  mask = Unsqueeze(kept, one)  y = Where(mask, rows, zero)
        best = ArgMax<axis=1, keepdims=0>(y)
    }"""
    source = model(text, table=normal(9, 5), one=np.array([1]), zero=np.float32(0))
    feeds = {"ids": np.array([3, -1, 0]), "kept": np.array([True, True, False])}
    ours = session(source, "bare")
    for pair in zip(ours.run(None, feeds), reference(source, feeds), strict=True):
        assert_close(*pair)
    with pytest.raises(IndexError):
        ours.run(None, feeds | {"ids": np.array([0, 2**32, 0])})
