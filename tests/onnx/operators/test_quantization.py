"""The quantised operators of the default domain."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import pumice
from pumice.core.blocks import FORMATS
from tests.support.quantized import codes, graph, node, number, run, scales
from tests.support.running import assert_close, model, normal, reference, session

pytestmark = pytest.mark.parametrize("profile", ["cpu", "gpu"])
GRANULARITIES = {"": (), "<axis=-1>": (6,), "<axis=1, block_size=4>": (3, 3, 6)}


def by_definition(source, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load_from_string(source)).run(None, feeds)[0]


def assert_equal(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(result.astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize("attributes", GRANULARITIES)
@pytest.mark.parametrize("dtype", ["uint8", "int4", "float8_e4m3fn"])
def test_there_and_back(dtype, attributes, profile):
    shape = GRANULARITIES[attributes]
    scale = scales(*shape) * np.float32(10 if dtype in ("int4", "uint2") else 1)
    zero = codes(*shape, dtype=dtype) if "int" in dtype else np.zeros(shape, dtype)
    there = node(f"QuantizeLinear{attributes}", dtype, normal(3, 10, 6), scale, zero, opset=25)
    result = run(*there, profile)
    assert_equal(result, by_definition(*there))
    back = node(f"DequantizeLinear{attributes}", "float32", result, scale, zero, opset=25)
    assert_equal(run(*back, profile), by_definition(*back))


def test_ties_go_to_even_and_the_rest_saturates(profile):
    ties = (np.arange(-140, 140, dtype=np.float32) + 0.5) * 3
    x = np.append(ties, np.float32([np.inf, -np.inf, np.nan, 1e30, -1e30, 0, 0, 0]))
    case = node("QuantizeLinear", "int8", x, np.float32(3), np.int8(1))
    assert_equal(run(*case, profile), *reference(*case))


def test_the_precision_of_the_division(profile):
    x, scale = normal(500, dtype="float16") * 9, np.float16(0.013)
    for attributes, division in (("", np.float16), (", precision=1", np.float32)):
        case = node(f"QuantizeLinear<output_dtype=5{attributes}>", "int16", x, scale, opset=23)
        assert_equal(run(*case, profile), np.rint(x.astype(division) / scale).astype(np.int16))


def test_scales_that_are_exponents(profile):
    x, scale = codes(4, 64, dtype="float4_e2m1fn"), 2.0 ** np.arange(-4, 4).reshape(4, 2)
    expected, scale = x.astype(np.float64) * scale.repeat(32, 1), scale.astype("float8_e8m0fnu")
    back = node("DequantizeLinear<block_size=32, output_dtype=10>", "float16", x, scale, opset=24)
    result = run(*back, profile)
    assert_equal(result, expected.astype(np.float16))
    call = f"QuantizeLinear<block_size=32, output_dtype={number(x.dtype)}>"
    assert_equal(run(*node(call, x.dtype, result, scale, opset=24), profile), x)


def test_dynamic_quantization(profile):
    text = "(float[n,m] x) => (uint8[n,m] y, float s, uint8 z) {y, s, z = DynamicQuantizeLinear(x)}"
    ours = session(model(text), profile)
    for x in (normal(5, 7), abs(normal(3, 9)), -abs(normal(2, 2)), np.zeros((2, 3), np.float32)):
        for pair in zip(ours.run(None, {"x": x}), reference(model(text), {"x": x}), strict=True):
            assert_equal(*pair)
    y, scale, zero = ours.run(None, {"x": normal(0, 3)})
    assert (y.shape, scale, zero) == ((0, 3), 1, 0)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((), ()), ((3,), (4,)), ((2, 3, 1), (2, 1, 4))])
def test_integer_products_are_exact(a_shape, b_shape, profile):
    a, b = codes(2, 3, 3000) | 192, codes(2, 3000, 4, dtype="int8") | np.int8(96)
    a_zero, b_zero = codes(*a_shape) // 8, codes(*b_shape, dtype="int8")
    rows = a_zero[:, None] if a_zero.ndim == 1 else a_zero
    expected = (a.astype(np.int64) - rows) @ (b.astype(np.int64) - b_zero)
    assert_close(run(*node("MatMulInteger", "int32", a, b, a_zero, b_zero), profile), expected)


@pytest.mark.parametrize("b_shape", [(40, 6), (2, 40, 6), (40,)])
def test_qlinear_matmul(b_shape, profile):
    columns = b_shape[1:] if len(b_shape) == 2 else ()
    a = codes(2, 3, 40), scales(), codes()
    b = codes(*b_shape), scales(*columns), codes(*columns, seed=1)
    case = node("QLinearMatMul", "uint8", *a, *b, np.float32(0.9), np.uint8(121))
    assert_equal(run(*case, profile), *reference(*case))


def test_qlinear_matmul_of_float8(profile):
    a, b = (codes(*shape, dtype="float8_e4m3fn") for shape in [(3, 2), (2, 5)])
    zero, scale = np.zeros((), a.dtype), np.float32(0.25)
    case = node("QLinearMatMul", a.dtype, a, scale, zero, b, scale, zero, scale, zero)
    expected = np.clip(a.astype(np.float32) @ b.astype(np.float32) / 4, -448, 448)
    assert_equal(run(*case, profile), expected.astype(a.dtype))


@pytest.mark.parametrize("groups", [6, 24])
def test_convolutions_pad_with_the_zero_point(groups, profile):
    x, weights = codes(2, 24, 7, 6), codes(24, 24 // groups, 3, 3)
    attributes = f"<group={groups}, pads=[1,2,0,1], strides=[2,1]>"
    whole = node(f"ConvInteger{attributes}", "int32", x, weights, np.uint8(99), np.uint8(140))
    assert_equal(run(*whole, profile), *reference(*whole))
    operands = x, scales(), np.uint8(120), weights, scales(24), np.full(24, 128, np.uint8)
    rest = np.float32(0.7), np.uint8(101), codes(24, dtype="int16").astype(np.int32)
    case = node(f"QLinearConv{attributes}", "uint8", *operands, *rest)
    assert_equal(run(*case, profile), *reference(*case))


USES = {  # the node, its other input, and the shape of the weights
    "matmul": ("MatMul(x, w)", normal(9, 256), (256, 128)),
    "matvec": ("MatMul(x, w)", normal(1, 256), (256, 125)),
    "gemm": ("Gemm<transB=1>(x, w)", normal(9, 256), (128, 256)),
    "conv": ("Conv<pads=[1,1,1,1]>(x, w)", normal(1, 64, 3, 3), (64, 64, 3, 3)),
    "gather": ("Gather(w, x)", np.array([[3, -1, 255]]), (256, 128)),
}


@pytest.mark.parametrize(
    ("use", "dtype", "bits"),
    [
        ("matmul", "uint2", 2),
        ("gemm", "int8", 8),
        ("conv", "int4", 4),
        ("matvec", "float4_e2m1fn", 4),
        ("matvec", "float8_e5m2", 8),
        ("gather", "int4", 4),
    ],
)
def test_weights_stay_quantized(use, dtype, bits, profile):
    call, x, shape = USES[use]
    blocks = (shape[0] // 64, *shape[1:])
    q, scale = codes(*shape, dtype=dtype), scales(*blocks)
    zero = codes(*blocks, dtype=dtype) if "int" in dtype else np.zeros(blocks, dtype)
    nodes = f"w = DequantizeLinear<axis=0, block_size=64>(q, scale, zero) y = {call}"
    ours = session(
        graph(nodes, {"x": x}, {"y": "float32"}, 25, q=q, scale=scale, zero=zero), profile
    )
    w = (q.astype(np.float32) - zero.astype(np.float32).repeat(64, 0)) * scale.repeat(64, 0)
    plain = graph(f"y = {call}", {"x": x}, {"y": "float32"}, w=w)
    assert_close(*ours.run(None, {"x": x}), *reference(plain, {"x": x}))
    report = ours._report({"x": x})
    assert report.weight_bytes < q.size * bits / 8 + 8 * scale.size + 2048
    assert report.arena_bytes < q.size


def test_float16_weights_and_zero_points_in_small_blocks(profile):
    x, q = normal(1, 512, dtype="float16"), codes(512, 160, dtype="uint4")
    scale, zero = scales(32, 160, dtype="float16"), codes(32, 160, dtype="uint4")
    nodes = "w = DequantizeLinear<axis=0, block_size=16>(q, scale, zero) y = MatMul(x, w)"
    ours = session(graph(nodes, {"x": x}, {"y": "float16"}, q=q, scale=scale, zero=zero), profile)
    w = (q.astype(np.float64) - zero.astype(np.float64).repeat(16, 0)) * scale.repeat(16, 0)
    assert_close(*ours.run(None, {"x": x}), x @ w)
    report = ours._report({"x": x})
    assert report.weight_bytes < 0.8 * q.size and report.arena_bytes < q.size


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="it is new in onnx 1.24")
@pytest.mark.parametrize("name", FORMATS)
def test_packed_formats(name, profile):
    elements, length = FORMATS[name][:2]
    data = codes(8192 // elements * length * 8)
    call = f'DequantizePacked<format="gguf:{name}", shape=[128, 512]>'
    fed, feeds = node(call, "float32", data, opset=29)
    expected = by_definition(fed, feeds)
    rows = {"rows": np.arange(128)}
    nodes = f"w = {call}(data) y = Gather(w, rows)"
    stored = session(graph(nodes, rows, {"y": "float32"}, 29, data=data), profile)
    results = stored.run(None, rows)
    results.append(run(fed, feeds, profile))
    for result in results:
        np.testing.assert_allclose(result, expected, 0, 1e-35)  # a GPU may flush subnormals
    report = stored._report(rows)
    assert report.weight_bytes < data.size + 512
    assert profile == "cpu" or len(report.operations) == 1


@pytest.mark.parametrize(
    ("call", "operands", "message"),
    [
        ("DequantizeLinear", (codes(2, 3), scales(2)), r"\[2\] do not fit axis 1 of \[2, 3\]"),
        ("DequantizeLinear<axis=2>", (codes(2, 3), scales(3)), "axis 2 is out of range"),
        ("DequantizeLinear<block_size=2>", (codes(2, 6), scales(2, 2)), "2 blocks of 2 do not"),
        ("DequantizeLinear", (codes(2), scales(), np.int8(0)), "int8 does not fit codes of uint8"),
        ("DequantizeLinear<output_dtype=6>", (codes(2), scales()), "cannot dequantise to int32"),
        ("QuantizeLinear<output_dtype=1>", (normal(2), scales()), "float32 is not a quantised"),
        ("MatMulInteger", (normal(2, 2), codes(2, 2)), "must be int8 or uint8"),
        ("MatMulInteger", (codes(2, 2), codes(2, 2), codes(1, 2)), "varies along the matmul"),
        ("ConvInteger<size=1>", (codes(1, 1, 2), codes(1, 1, 2)), "size"),
        ('DequantizePacked<format="gguf:iq1_s", shape=[256]>', (codes(50),), "iq1_s' is not sup"),
        ('DequantizePacked<format="gguf:q4_0", shape=[32]>', (codes(17),), r"needs uint8 \[18\]"),
    ],
)
def test_bad_operands(call, operands, message, profile):
    with pytest.raises(pumice.Error, match=message):
        run(*node(call, "float32", *operands, opset=25), profile)
