from unittest import mock

import numpy as np
import pytest
import torch

from pumice import ops
from pumice.core.dtypes import FLOAT32, INT32
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.template import Option
from pumice.ops.quant.quantization import centered, dequantize, quantize
from tests.support.running import Compiled, assert_close, model, normal, session, variants_of


def codes(*shape, dtype="int8", seed=0):
    limits = np.iinfo(dtype)
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)


def less(x, zero):
    return x.astype(np.int64) - zero


def on_bytes(compiled, *arrays):
    variants = [x.variant for x in compiled.report(*arrays).operations]
    return sum("int8" in variant for variant in variants)


def convolved(x, weights, stride, padding, groups):
    x, weights = (torch.from_numpy(operand.astype(np.float64)) for operand in (x, weights))
    return torch.conv2d(x, weights, None, stride, padding, 1, groups).numpy()


@pytest.mark.parametrize(
    ("profile", "features"),
    [
        ("gpu", {}),
        ("bare", {"byte_dots": False}),
        ("webgpu", {}),
        ("cuda", {}),
        ("ampere", {}),
    ],
)
def test_every_variant_is_exact(profile, features):
    weights = codes(528, 72)

    def product(a, zero):
        return ops.matmul(centered(a, zero), centered(ops.constant(weights), None))

    arrays = codes(70, 528, dtype="uint8"), np.array(201, np.uint8)
    found = variants_of(MatmulTemplate, Compiled(product, profile, features=features), arrays)
    for variant in found:
        assert "int8" in str(variant)
        with mock.patch.object(MatmulTemplate, "options", return_value=[Option(variant, 2)]):
            result = Compiled(product, profile, features=features)(*arrays)
        assert_close(result, less(*arrays) @ weights)


@pytest.mark.parametrize("seed", range(8))
def test_random_matmuls_with_a_zero_for_each_row_and_column(seed):
    rng = np.random.default_rng(seed)
    (left, right), (rows, k, columns) = rng.choice(["int8", "uint8"], 2), rng.integers(1, 50, 3)
    batch = [(), (3,)][seed % 2]
    a, a_zero = (codes(*batch, rows, n, dtype=left, seed=seed) for n in (k, 1))
    b, b_zero = (codes(*batch, n, columns, dtype=right, seed=seed) for n in (k, 1))

    def product(a, a_zero, b, b_zero):
        return ops.matmul(centered(a, a_zero), centered(b, b_zero))

    compiled = Compiled(product, "gpu", symbolic=seed >= 4)
    assert_close(compiled(a, a_zero, b, b_zero), less(a, a_zero) @ less(b, b_zero))
    assert on_bytes(compiled, a, a_zero, b, b_zero) == 1 or min(rows, columns) <= 4


@pytest.mark.parametrize(
    ("profile", "channels", "groups", "stride", "dtype"),
    [
        ("gpu", 32, 1, 1, "int8"),
        ("gpu", 3, 1, 2, "uint8"),
        ("gpu", 24, 24, 1, "uint8"),
        ("gpu", 48, 3, 2, "int8"),
        ("bare", 16, 1, 1, "uint8"),
        ("webgpu", 16, 1, 1, "int8"),
        ("cuda", 32, 1, 1, "uint8"),
    ],
)
def test_a_convolution_is_padded_with_its_zero_point(profile, channels, groups, stride, dtype):
    x, zero = codes(2, channels, 9, 7, dtype=dtype), np.array(77, dtype)
    weights, zeros = (
        codes(24, channels // groups, 3, 3, dtype=dtype),
        codes(24, 1, 1, 1, dtype=dtype),
    )
    sliding = ops.Sliding((3, 3), (stride,) * 2, (1, 1), ((1, 1), (2, 2)))

    def conv(x, zero):
        filters = centered(ops.constant(weights), ops.constant(zeros))
        return ops.conv(ops.permute(centered(x, zero), (0, 3, 1, 2)), filters, sliding, groups)

    compiled = Compiled(conv, profile)
    expected = convolved(less(x, zero), less(weights, zeros), stride, (1, 2), groups)
    x = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    assert_close(compiled(x, zero), expected)
    assert on_bytes(compiled, x, zero) or "depthwise" in compiled.kernels(x, zero)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_quantised_residual_block_stores_only_bytes(dtype):
    """Scales are powers of two, so that floats give the same codes."""
    weights, zero = [codes(16, 16, 3, 3, seed=i) for i in (0, 1)], np.array(9, dtype)
    scales = 2.0 ** -np.random.default_rng(0).integers(9, 12, (16, 1, 1, 1))
    sliding = ops.Sliding((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))

    def rounded(x):
        parameters = ops.constant(2**-5, FLOAT32), ops.constant(zero)
        return dequantize(quantize(x, *parameters), *parameters)

    def conv(x, filters):
        filters = dequantize(ops.constant(filters), ops.constant(scales, FLOAT32))
        return rounded(ops.conv(x, filters, sliding))

    def block(x):
        x = conv(rounded(x), weights[0])
        return ops.mean(rounded(conv(conv(x, weights[1]), weights[0]) + x), [2, 3])

    x, compiled = normal(2, 16, 8, 8), Compiled(block, "gpu")
    assert_close(compiled(x), Compiled(block, "cpu")(x))
    convs = [step for step in compiled.report(x).operations if step.kernel == "conv"]
    assert [step.results for step in convs[:2]] == [("int8[2, 8, 8, 16]",)] * 2
    assert on_bytes(compiled, x) == 3


def test_floats_do_not_wrap_where_int32_would():
    a, b = np.full((5, 140_000), -128, np.int8), np.full((140_000, 5), -128, np.int8)

    def products(a, b):
        return [ops.matmul(*(ops.cast(x, dtype) for x in (a, b))) for dtype in (FLOAT32, INT32)]

    floats, integers = Compiled(products, "gpu")(a, b)
    assert_close(floats, np.full((5, 5), 140_000 * 2**14))
    assert_close(integers, np.full((5, 5), 140_000 * 2**14).astype(np.int32))


LOOKALIKES = {
    "a zero between codes": lambda x: x - 0.5,
    "a zero that is no code": lambda x: x - 300,
    "a scale along K": lambda x: x * ops.constant(normal(1, 12)),
    "a zero after the scale": lambda x: x * 0.5 - 3,
    "a zero after padding": lambda x: ops.pad(x, [(1, 1), (0, 0)]) - 3,
    "other padding": lambda x: ops.pad(x - 3, [(1, 1), (0, 0)], 2),
    "a wrapped zero": lambda x: ops.cast(ops.cast(x, np.dtype("int8")) - 3, FLOAT32),
    "a rounding": lambda x: ops.cast(ops.cast(x * 0.37, np.dtype("float16")), FLOAT32),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_quantised_is_right(name):
    def product(a, b):
        return ops.matmul(LOOKALIKES[name](ops.cast(a, FLOAT32)), ops.cast(b, FLOAT32))

    arrays = codes(9, 12), codes(12, 7)
    assert_close(Compiled(product, "gpu")(*arrays), Compiled(product, "cpu")(*arrays))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_matmul_of_bytes_wraps_as_in_numpy(dtype):
    a, b = codes(20, 33, dtype=dtype), codes(33, 9, dtype=dtype)
    assert_close((compiled := Compiled(ops.matmul, "gpu"))(a, b), a @ b)
    assert on_bytes(compiled, a, b) == 1


def test_whole_quotients_are_exact():
    source = model(
        "(int8[100,41] a, int8[41,40] b) => (float[100,40] y) { x = DequantizeLinear(a, s)"
        " w = DequantizeLinear(b, s) p = MatMul(x, w) q = Div(p, d) y = Floor(q) }",
        s=np.float32(2),
        d=np.float32(41),
    )
    a, b = np.arange(1, 101, dtype="i1")[:, None].repeat(41, 1), np.ones((41, 40), "i1")
    (y,) = session(source, "gpu").run(None, {"a": a, "b": b})
    np.testing.assert_array_equal(y, 4.0 * a[:, :40])


def test_ties_of_a_later_quantize_linear():
    """Every number is a small integer, and each quotient is exactly n + 0.5."""
    source = model(
        "(int8[100,41] a, int8[41,40] b) => (int8[100,40] y) { x = DequantizeLinear(a, s)"
        " w = DequantizeLinear(b, s) p = MatMul(x, w) y = QuantizeLinear(p, d, z) }",
        s=np.float32(1),
        d=np.float32(82),
        z=np.int8(0),
    )
    a, b = np.arange(1, 101, dtype="i1")[:, None].repeat(41, 1), np.ones((41, 40), "i1")
    (y,) = session(source, "gpu").run(None, {"a": a, "b": b})
    np.testing.assert_array_equal(y, np.rint(a[:, :40] / 2))
