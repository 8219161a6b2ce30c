"""Products with weights in blocks. The ONNX tests compare the decoders with their definition."""

import numpy as np
import pytest

from pumice import ops
from pumice.core.blocks import FORMATS, decoded
from pumice.onnx.operators.microsoft.block_quantized import matmul_n_bits
from pumice.ops.quant import gguf
from tests.support import devices
from tests.support.running import Compiled, assert_close, normal

DOTS = {"byte_dots": True}


def blocks(name, *shape):
    """Random bytes, of the blocks whose numbers are moderate, and those numbers."""
    elements, length = FORMATS[name][:2]
    pool = np.random.default_rng(0).integers(0, 256, (4000, length), np.uint8)
    with np.errstate(all="ignore"):
        numbers = decoded(pool.reshape(-1), name, len(pool))
    peaks = np.abs(numbers).max(1)
    (usable,) = np.nonzero((peaks > 0.5) & (peaks < 8))
    picks = np.random.default_rng(1).choice(usable, np.prod(shape) // elements)
    return ops.constant(pool[picks].reshape(-1)), numbers[picks].reshape(shape).astype("f8")


def rounded(x):
    groups = x.reshape(-1, 16)
    peaks = np.abs(groups).max(1, keepdims=True)
    return (np.rint(groups * (np.float32(127) / peaks).astype("f8")) * peaks / 127).reshape(x.shape)


def product(data, name, shape, is_coarse=False):
    return lambda x: ops.matmul(
        x, ops.transpose(gguf.decode([data], name, shape, is_coarse=is_coarse))
    )


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_few_rows_and_with_many(name):
    data, weights = blocks(name, 37, 768)
    compiled = Compiled(product(data, name, weights.shape), "gpu")
    for x in normal(1, 768), normal(20, 768):
        assert_close(compiled(x), x @ weights.T, 1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_with_rows_in_int8(name):
    (data, weights), x = blocks(name, 37, 768), normal(2, 768)
    compiled = Compiled(product(data, name, weights.shape, True), "gpu", features=DOTS)
    assert_close(compiled(x), rounded(x) @ weights.T, 1e-5)


@pytest.mark.parametrize("rows", [5, 16, 250])
def test_tiles_decode_the_weights_at_half_precision(rows):
    (data, weights), x = blocks("q4_k", 200, 1024), normal(rows, 1024)
    compiled = Compiled(product(data, "q4_k", weights.shape), "gpu", precision="half")
    assert_close(compiled(x), x @ weights.T, 2e-3)
    assert "matmul" in compiled.kernels(x)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(("block", "has_zero"), [(32, False), (32, True), (128, False), (64, True)])
def test_matmul_n_bits_rounds_only_at_its_lowest_accuracy(block, has_zero, level, dtype):
    random, k_size = np.random.default_rng(0), 6 * block
    codes, zeros = (random.integers(0, 16, (1400, 6, n), np.uint8) for n in (block, 1))
    scales, x = normal(1400, 6, 1).astype(dtype), normal(2, k_size).astype(dtype)
    weights = ((codes - (zeros * 1.0 if has_zero else 8.0)) * scales).reshape(-1, k_size)
    packed = [codes[..., ::2] | codes[..., 1::2] << 4, scales.ravel()]
    packed += [(zeros[:, ::2] | zeros[:, 1::2] << 4).ravel()] * has_zero

    def build(x):
        sizes = {"K": k_size, "N": 1400, "block_size": block}
        y = matmul_n_bits(x, *map(ops.constant, packed), **sizes, accuracy_level=level)
        return ops.convert(y, np.dtype("f4"))

    compiled, wide = Compiled(build, "gpu", features=DOTS), x.astype("f4")
    tolerance = 1e-3 if dtype == "float16" else 1e-5
    assert_close(compiled(x), (rounded(wide) if level else wide) @ weights.T, tolerance)
    assert any("nibbles" in name for name in compiled.report(x).operations[0].fused)


def _factor(x):
    return 1 / ops.elementwise("sqrt", ops.mean(x * x, [-1]))


UNUSUAL = {
    "weights that are an output": lambda x, y, w, times: [times(x), w],
    "two norms": lambda x, y, w, times: [times(x * y * _factor(z)) for z in (x, y)],
    "a norm of the product": lambda x, y, w, times: [times(x * _factor(times(x)))],
    "only the factor": lambda x, y, w, times: [times(ops.broadcast_to(_factor(x), x.shape))],
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("optimize", [True, False])
def test_unusual_graphs(name, optimize):
    data, _ = blocks("q4_0", 64, 64)

    def build(x, y):
        weights = gguf.decode([data], "q4_0", (64, 64))
        return [*UNUSUAL[name](x, y, weights, product(data, "q4_0", (64, 64))), y + 1]

    arrays = normal(2, 64), normal(2, 64, seed=1) * 5
    ours, plain = Compiled(build, "gpu", optimize=optimize), Compiled(build, "cpu")
    for pair in zip(ours(*arrays), plain(*arrays), strict=True):
        assert_close(*pair, 1e-5)


def test_exact_precision_rounds_nothing():
    (data, weights), x = blocks("q4_k", 8, 256), normal(1, 256)
    build = product(data, "q4_k", weights.shape, True)
    assert_close(Compiled(build, "gpu", precision="exact", features=DOTS)(x), x @ weights.T, 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_only_its_own_results(bad):
    (data, weights), x = blocks("q4_0", 8, 64), normal(3, 64)
    x[1, 40], x[2] = bad, 0
    found = Compiled(product(data, "q4_0", weights.shape, True), "gpu", features=DOTS)(x)
    assert np.isfinite(found).sum(1).tolist() == [8, 0, 8] and not found[2].any()


@pytest.mark.parametrize("profile", ["gpu", "one-core", "small", "apple", "ampere"])
@pytest.mark.parametrize(("name", "columns", "k_size"), [("q5_0", 70, 96), ("q6_k", 67, 9216)])
def test_a_norm_and_an_epilogue_share_the_kernel(profile, name, columns, k_size):
    if devices.gpu_id(profile) is None:
        pytest.skip("there is no such device")
    (data, weights), gains = blocks(name, columns, k_size), normal(k_size, seed=3)

    def build(x, residual):
        normed = ops.rms_norm(x, [-1], 1e-5) * ops.constant(gains)
        return product(data, name, weights.shape)(normed) + residual

    compiled = Compiled(build, profile)
    for rows in 1, 3, 11:
        x, residual = normal(rows, k_size) * 50, normal(rows, columns)
        normed = x / np.sqrt((x.astype("f8") ** 2).mean(1, keepdims=True) + 1e-5) * gains
        assert_close(compiled(x, residual), normed @ weights.T + residual, 1e-5)
        assert len(compiled.report(x, residual).operations) == 1


@pytest.mark.parametrize("rows", [1, 32])
def test_matrices_that_an_index_picks_are_read_in_place(rows):
    data, weights = blocks("q4_k", 5, 40, 512)

    def build(x, picks):
        picked = ops.gather(gguf.decode([data], "q4_k", weights.shape), [picks])
        return ops.matmul(x, ops.transpose(picked))

    compiled, x, picks = Compiled(build, "gpu"), normal(3, rows, 512), np.array([4, 0, 4])
    assert_close(compiled(x, picks), x @ weights[picks].mT, 1e-4)
    assert set(compiled.kernels(x, picks)) <= {"matvec", "matmul", "combine"}


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "mxfp4"])
def test_any_view_of_the_weights(name):
    data, weights = blocks(name, 6, 512)

    def build(x):
        whole = gguf.decode([data], name, weights.shape)
        return ops.transpose(ops.pad(ops.slice_axis(whole, 1, 3, 500, 3), [(1, 0), (0, 2)])) + x

    expected = np.pad(weights[:, 3:500:3], [(1, 0), (0, 2)]).T
    np.testing.assert_array_equal(Compiled(build, "gpu")(np.zeros(7, "f")), expected)
