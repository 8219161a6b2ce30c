import ml_dtypes
import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import lang as pl
from tests.support import arrays
from tests.support.arrays import assert_same, sample

FORMATS = {
    "int8": 127,
    "uint8": 255,
    "int4": 7,
    "uint4": 15,
    "int2": 1,
    "uint2": 3,
    "float8_e4m3fn": 448,
    "float8_e5m2": 57344,
    "float4_e2m1fn": 6,
}


def round_trip(block, name):
    """Of one block, by NumPy and ml_dtypes."""
    low, high, most = min(block.min(), 0), max(block.max(), 0), np.float32(FORMATS[name])
    if name.startswith("u"):
        zero = np.rint(-low / (scale := high / most - low / most))
        return (np.clip(np.rint(block / scale) + zero, 0, most) - zero) * scale
    steps = np.clip(block / (scale := max(high, -low) / most), -most, most)
    return (np.rint(steps) if "int" in name else steps.astype(getattr(ml_dtypes, name))) * scale


@pytest.mark.parametrize("block", [None, 16])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_against_numpy(name, block):
    x = sample((5, 70))
    expected = round_trip(x, name).astype(np.float32)
    for row, start in np.ndindex(5, 5) if block else ():
        expected[row, 16 * start :][:16] = round_trip(x[row, 16 * start :][:16], name)
    assert_same(
        xp.dequantize(xp.quantize(xp.asarray(x, device="cpu"), name, block=block)), expected
    )


@pumice.kernel
def column_sums(w: pl.Tensor, out: pl.Output):
    if (j := pl.global_id(0)) < w.shape[1]:
        total = 0
        for i in range(len(w)):
            total += w[i, j]
        out[j] = total


@pytest.mark.parametrize("name", ["int8", "uint4", "int2", "float8_e4m3fn", "float4_e2m1fn"])
def test_products_and_kernels_decode_as_they_read(name):
    w, x = sample((40, 70)), sample((9, 70))
    plain = np.asarray(xp.dequantize(xp.quantize(xp.asarray(w, device="cpu"), name, block=32)))
    with arrays.on("webgpu" if name == "uint4" else "gpu") as device:
        q = xp.quantize(xp.asarray(w, device=device), name, block=32)
        column_sums.launch(q, sums := xp.empty(70, xp.float32), threads=70)
        product = q @ xp.asarray(x).T
        assert pumice.explain(sums).kernels == ("column_sums",)
        assert pumice.explain(product).kernels == ("matmul",)
        assert_same([sums, product], [plain.sum(0), plain @ x.T])
    assert q.nbytes < w.nbytes / 3


def test_codes_that_were_packed_elsewhere():
    codes = xp.asarray([[0x0000F721]], xp.uint32)
    q = xp.Quantized(codes, xp.asarray([[0.5, 2]], xp.float32), None, "int4", (1, 4), 2)
    assert pumice.jit(lambda q: q @ xp.eye(4, dtype=xp.float32))(q).tolist() == [[0.5, 1, 14, -2]]
    with pytest.raises(ValueError, match="scales must have shape"):
        xp.Quantized(codes, q.scales, None, "int4", (1, 4), 4)
    with pytest.raises(ValueError, match="not one of the formats"):
        xp.quantize(q, "int3")


def test_a_block_of_zeros_stays_so():
    assert not xp.dequantize(xp.quantize(xp.zeros((2, 8)), "uint4", block=4)).any()
