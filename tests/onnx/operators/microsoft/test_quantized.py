"""The quantised operators of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

import pumice
from tests.support.quantized import codes, graph, node, run, scales
from tests.support.running import assert_close, normal, reference, session

pytestmark = pytest.mark.parametrize("profile", ["cpu", "gpu"])


def quantized(*shape, dtype="uint8", seed=0):
    zero = np.array(seed + (3 if dtype == "int8" else 125), dtype)
    return codes(*shape, dtype=dtype, seed=seed), scales(seed=seed), zero


def check(call, dtype, profile, *operands):
    case = node(f"com.microsoft.{call}", dtype, *operands)
    result, (expected,) = run(*case, profile), reference(*case)
    assert result.dtype == expected.dtype
    assert_close(result, expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("call", "scale"),
    [
        ("QLinearSigmoid", 1 / 256),
        ("QLinearLeakyRelu<alpha=0.2>", 0.015),
        ("QLinearSoftmax<opset=13, axis=1>", 1 / 256),
        ("QLinearSoftmax<opset=11, axis=2>", 1 / 256),
        ("QLinearGlobalAveragePool", 0.003),
        ("QLinearGlobalAveragePool<channels_last=1>", 0.003),
        ("QLinearAveragePool<kernel_shape=[3,2], pads=[1,0,1,1]>", 0.01),
        ("QLinearAveragePool<kernel_shape=[2,2], strides=[2,2], channels_last=1>", 0.01),
    ],
)
def test_one_operand(call, scale, dtype, profile):
    least = np.iinfo(dtype).min
    zero = np.array(least if scale == 1 / 256 else least + 100, dtype)
    check(call, dtype, profile, *quantized(2, 4, 5, 6, dtype=dtype), np.float32(scale), zero)


def test_mean(profile):
    """onnxruntime has no kernel for it."""
    x, scale, zero = quantized(2, 4, 5)
    call = "com.microsoft.QLinearReduceMean<axes=[0,-1], keepdims=0>"
    expected = np.rint(((x - np.float64(zero)) * scale).mean((0, 2)) / 0.01).clip(0, 255)
    assert_close(run(*node(call, "uint8", x, scale, zero, np.float32(0.01)), profile), expected)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_several_operands(dtype, profile):
    a, b = quantized(3, 4, 5, dtype=dtype), quantized(4, 1, dtype=dtype, seed=1)
    y = np.float32(0.03), np.array(77, dtype)
    check("QLinearAdd", dtype, profile, *a, *b, *y)
    check("QLinearMul", dtype, profile, *a, *b, y[0])
    check("QLinearWhere", dtype, profile, codes(5) > 128, *a, *b, *y)
    parts = *a, *quantized(3, 2, 5, dtype=dtype, seed=2)
    check("QLinearConcat<axis=-2>", dtype, profile, np.asarray(y[0]), y[1], *parts)


def test_quantize_and_dequantize(profile):
    parameters = scales(4) / 99, codes(4, dtype="int16")
    check("QuantizeLinear<axis=0>", "int16", profile, normal(4, 9), *parameters)
    check("DequantizeLinear", "float32", profile, codes(9, 4, dtype="int16"), *parameters)


def test_windows_with_channels_last(profile):
    pool = "NhwcMaxPool<kernel_shape=[3,2], pads=[1,1,0,0], strides=[2,1]>"
    check(pool, "int8", profile, codes(2, 6, 7, 5, dtype="int8"))
    weights = codes(4, 5, 3, 3), scales(4), np.uint8(128)
    rest = np.float32(0.3), np.uint8(100), np.arange(4, dtype=np.int32) * 999
    call = "QLinearConv<channels_last=1, pads=[1,1,0,0]>"
    check(call, "uint8", profile, *quantized(2, 6, 7, 5), *weights, *rest)


@pytest.mark.parametrize("columns", [(), (4,)])
def test_products_that_give_floats(columns, profile):
    (a, a_scale, a_zero), b, bias = quantized(2, 3, 50), codes(50, 4), normal(4)
    scale, zero = scales(*columns), codes(*columns)
    check("DynamicQuantizeMatMul", "float32", profile, normal(2, 3, 50), b, scale, zero, bias)
    check("MatMulIntegerToFloat", "float32", profile, a, b, a_scale, scale, a_zero, zero, bias)
    check("MatMulIntegerToFloat", "float32", profile, a, b, a_scale, scale)


def test_gemm(profile):
    b, c = (codes(4, 50), scales(4), codes(4)), codes(4, dtype="int16").astype(np.int32)
    check("QGemm<transB=1, alpha=0.5>", "float32", profile, *quantized(3, 50), *b, c)
    y = np.float32(1.5), np.uint8(128)
    check("QGemm<transA=1, transB=1>", "uint8", profile, *quantized(50, 3), *b, None, *y)


@pytest.mark.parametrize(
    ("bits", "depth", "zero"),
    [
        (4, 512, None),
        (4, 512, "packed"),
        (4, 470, "packed"),
        (4, 512, "float"),
        (8, 470, "packed"),
        (8, 512, None),
        (2, 470, "packed"),
        (2, 512, None),
    ],
)
def test_matmul_n_bits(bits, depth, zero, profile):
    blocks = -(-depth // 32)
    b, scale = codes(600, blocks, 4 * bits), scales(600 * blocks)
    zeros = {"packed": codes(600 * -(-blocks * bits // 8)), "float": normal(600, blocks) + 8}
    call = f"com.microsoft.MatMulNBits<K={depth}, N=600, bits={bits}, block_size=32>"
    operands = normal(1, 1, depth), b, scale, zeros.get(zero), None, normal(600)
    source, feeds = node(call, "float32", *operands)
    ours = session(source, profile)
    assert_close(*ours.run(None, feeds), *reference(source, feeds))
    report = ours._report(feeds)
    assert report.weight_bytes < 1.1 * sum(x.nbytes for x in operands[1:] if x is not None)
    assert report.arena_bytes < 600 * depth


def test_matmul_n_bits_with_groups_float16_and_no_weights(profile):
    call = "MatMulNBits<K=64, N=200, block_size=16>"
    a, b, scale = normal(1, 64), codes(200, 4, 8), scales(200, 4)
    groups = np.random.default_rng(0).permutation(64).astype(np.int32) // 16
    check(call, "float32", profile, a, b, scale, normal(200, 4) + 8, groups)
    check(call, "float16", profile, a.astype(np.float16), b, scale.astype(np.float16))
    omitted = node(f"com.microsoft.{call}", "float32", a, b[:0], scale[:0], None, None, normal(200))
    assert_close(run(*omitted, profile), normal(200)[None])


@pytest.mark.parametrize(("kind", "transposed"), [(0, 1), (1, 1), (1, 0)])
def test_matmul_bnb4(kind, transposed, profile):
    """onnxruntime gives the weights, since it transposes them whatever `transB` says."""
    call = f"com.microsoft.MatMulBnb4<K=99, N=201, block_size=64, quant_type={kind}"
    a, b = normal(1, 99 if transposed else 201), (codes(9950), scales(311))
    (weights,) = reference(*node(f"{call}>", "float32", np.eye(99, dtype=np.float32), *b))
    ours = session(node(f"{call}, transB={transposed}>", "float32", a, *b)[0], profile)
    assert_close(*ours.run(None, {"x": a}), a @ (weights if transposed else weights.T))
    assert ours._report({"x": a}).arena_bytes < weights.size


@pytest.mark.parametrize(
    ("dtype", "attributes", "shapes"),
    [
        ("int4", "", [(200, 75), (200, 5), (200, 5)]),
        ("uint4", ", gather_axis=1", [(9, 200, 32), (9, 13, 32)]),
        ("uint4", ", quantize_axis=0", [(200, 32), (13, 32), (13, 32)]),
        ("uint8", "", [(200, 40), (200, 5), (200, 3)]),
        ("uint8", "", [(200, 32), (200, 4)]),
        ("uint8", ", bits=8", [(200, 48), (200, 3), (200, 3)]),
    ],
)
def test_gather_block_quantized(dtype, attributes, shapes, profile):
    data, scale, feeds = (
        codes(*shapes[0], dtype=dtype),
        scales(*shapes[1]),
        {"x": np.array([[5, -2], [199, 0]])},
    )
    zero = codes(*shapes[2], dtype=dtype) if shapes[2:] else None
    names = "data, x, scale" + (", zero" if shapes[2:] else "")
    nodes = f"y = com.microsoft.GatherBlockQuantized<block_size=16{attributes}>({names})"
    source = graph(nodes, feeds, {"y": "float32"}, data=data, scale=scale, zero=zero)
    ours = session(source, profile)
    assert_close(*ours.run(None, feeds), *reference(source, feeds))
    assert ours._report(feeds).arena_bytes < data.size
    with pytest.raises(pumice.Error, match="out of range"):
        ours.run(None, {"x": feeds["x"] + 1})


@pytest.mark.parametrize(
    ("attributes", "b", "message"),
    [
        ("bits=3", codes(2, 1, 6), "3 bits are not supported"),
        ("weight_prepacked=1", codes(2, 1, 8), "prepacked"),
        ("bits=4", codes(2, 1, 7), "cannot reshape"),
        ("bits=4", normal(2, 1, 8), "must be uint8"),
    ],
)
def test_bad_weights(attributes, b, message, profile):
    call = f"com.microsoft.MatMulNBits<K=16, N=2, block_size=16, {attributes}>"
    with pytest.raises(pumice.Error, match=message):
        run(*node(call, "float32", normal(1, 16), b, scales(2)), profile)
