"""Range, Shrink and ConvTranspose where a plausible formula gives another answer."""

import numpy as np
import onnx
import pytest

from tests.support.nodes import BOTH, check, onnx_reference, run
from tests.support.running import normal, reference


def output_of(dtype):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return f"{onnx.TensorProto.DataType.Name(kind).lower()} y"


@BOTH
@pytest.mark.parametrize("peer", [reference, onnx_reference])
def test_the_length_of_a_range_of_floats(profile, peer):
    bounds = [(0.1, 3, 0.1), (-0.1, -3, -0.1), (0, 0.3, 0.1), (-1e-9, 4, 1), (0.1, 1.1, 0.5)]
    calls = [dict(zip("abc", map(np.array, np.float32(x)), strict=True)) for x in bounds]
    check("y = Range(a, b, c)", profile, calls[0], rare=calls[1:], peer=peer)
    check(
        "y = Range(a, b, c)",
        profile,
        {"a": calls[0]["a"]},
        peer=peer,
        b=calls[0]["b"],
        c=calls[0]["c"],
    )


@BOTH
def test_a_range_up_to_computed_data(profile):
    body = "b = ReduceMax<keepdims = 0>(x)  y = Range(a, b, c)"
    calls = ({"x": np.full(100, limit, "f")} for limit in (4, 7))
    check(body, profile, *calls, a=np.float32(-1e-9), c=np.float32(1))


@BOTH
def test_shrink_of_unsigned_integers(profile):
    feeds = {"x": np.uint8([0, 2, 5, 100])}
    result = run("y = Shrink<lambd = 3.0, bias = 1.0>(x)", profile, feeds, outputs="uint8 y")
    assert result.tolist() == [0, 0, 4, 99]


@pytest.mark.parametrize(
    "dtype", ["uint8", "int8", "uint32", "int32", "uint64", "int64", "float16"]
)
@pytest.mark.parametrize(
    ("lambd", "bias"), [(2.5, 1.5), (1.0, 0.25), (300.0, 1.0), (-1.5, -0.5), (2.9999, 0.0)]
)
def test_shrink_takes_its_attributes_as_floats(dtype, lambd, bias):
    x = np.arange(0 if dtype[0] == "u" else -9, 10).astype(dtype)
    body = f"y = Shrink<lambd = {lambd}, bias = {bias}>(x)"
    check(body, "cpu", {"x": x}, outputs=output_of(dtype))


def test_shrink_is_exact_for_large_integers():
    feeds = {"x": np.int64([2**62 + 3, -(2**62) - 3, 1])}
    result = run("y = Shrink<bias = 2.5>(x)", "cpu", feeds, outputs="int64 y")
    assert result.tolist() == [2**62, -(2**62), -1]


SPREADING = {  # the input, the weights, the attributes
    "ragged": ((2, 2, 7), (2, 3, 5), "strides=[3], pads=[1,2], output_padding=[2]"),
    "doubling": ((2, 4, 5, 6), (4, 2, 3, 3), "group=2, strides=[2,2], pads=[1,1,0,0]"),
    "dilated": ((2, 2, 6, 5), (2, 3, 3, 2), "strides=[2,5], dilations=[3,2]"),
    "common factors": ((2, 2, 7), (2, 3, 4), "strides=[6], dilations=[4]"),
    "cut past the input": ((2, 2, 2), (2, 3, 3), "strides=[2], dilations=[7], pads=[1,13]"),
    "cut before it": ((2, 2, 2), (2, 3, 3), "strides=[2], dilations=[7], pads=[13,0]"),
    "3d": ((2, 2, 3, 4, 3), (2, 1, 3, 2, 4), "strides=[2,1,3]"),
}


@pytest.mark.parametrize("spoilt", ["x", "w"])
@pytest.mark.parametrize(
    ("name", "profile"), [*((name, "cpu") for name in SPREADING), ("doubling", "gpu")]
)
def test_conv_transpose_keeps_nan_and_infinity_in_their_windows(name, profile, spoilt):
    shape, filters, attributes = SPREADING[name]
    tensors = {"x": normal(*shape), "w": normal(*filters)}
    flat = tensors[spoilt].reshape(-1)
    flat[[1, flat.size // 2, -1]] = np.inf, np.nan, -np.inf
    body = f"y = ConvTranspose<{attributes}>(x, w)"
    check(body, profile, {"x": tensors["x"]}, fixed=["x1"], w=tensors["w"])
