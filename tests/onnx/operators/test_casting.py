"""Narrow types, against ml_dtypes."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import pumice
from pumice.core import dtypes
from tests.support.quantized import codes, graph, node, number, run
from tests.support.running import session

pytestmark = [
    pytest.mark.parametrize("profile", ["cpu", "gpu"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
NARROW = [dtype.name for dtype in dtypes.NARROW]
INTEGERS = [name for name in NARROW if "int" in name]
EXPONENT = "float8_e8m0fnu"
FLOATS = [name for name in NARROW if name not in (*INTEGERS, EXPONENT)]


def every(dtype):
    return np.arange(2 ** dtypes.bits(np.dtype(dtype)), dtype=np.uint8).view(dtype)


def cast(x, dtype, profile, attributes=""):
    return run(*node(f"Cast<to={number(dtype)}{attributes}>", dtype, x, opset=25), profile)


def assert_same(result, expected):
    """Zeros must agree in sign too."""
    assert result.dtype == expected.dtype
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(result, expected)
    np.testing.assert_array_equal(
        np.signbit(result[expected == 0]), np.signbit(expected[expected == 0])
    )


def boundaries(dtype, source):
    """Each value, each tie, the neighbours of those in `source`, and what lies far outside."""
    values = every(dtype).astype(np.float64)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(source)
    info = np.finfo(source)
    far = np.array([info.smallest_subnormal, info.max, np.inf, np.nan], source)
    return np.concatenate([points, *(np.nextafter(points, end) for end in (0, np.inf)), far])


def single_rounded(x):
    """float32 that rounds on as `x` would, whether or not ml_dtypes goes through that type."""
    near = x.astype(np.float32)
    away = np.nextafter(near, np.where(x > near, np.inf, -np.inf).astype(np.float32))
    return np.where((near != x) & (near.view(np.uint32) % 2 == 0), away, near)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_code_is_decoded(dtype, profile):
    assert_same(cast(every(dtype), "float32", profile), every(dtype).astype(np.float32))


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_floats_round_to_nearest_even(dtype, source, profile):
    x = boundaries(dtype, source)
    x = np.concatenate([x, -x[~np.isnan(x)]])
    limit = float(ml_dtypes.finfo(dtype).max)
    expected = single_rounded(x)
    assert_same(cast(x, dtype, profile, ", saturate=0"), expected.astype(dtype))
    assert_same(cast(x, dtype, profile), np.clip(expected, -limit, limit).astype(dtype))


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_exponents_round_as_asked(mode, source, profile):
    x = np.append(boundaries(EXPONENT, source), np.zeros(1, source))
    fraction, exponent = np.frexp(x.astype(np.float64))
    carry = {"up": fraction > 0.5, "down": 0, "nearest": fraction >= 0.75}[mode]
    powers = np.where(np.isfinite(x) & (x > 0), np.ldexp(0.5, exponent + carry), x)
    least, greatest = 2.0**-127, 2.0**127
    for saturate, expected in enumerate(
        [np.where((x < least) | (powers > greatest), np.nan, powers), powers.clip(least, greatest)]
    ):
        result = cast(x, EXPONENT, profile, f', round_mode="{mode}", saturate={saturate}')
        np.testing.assert_array_equal(result.astype(np.float64), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_and_floats_are_cut(dtype, profile):
    whole = np.append(np.arange(-40, 40), 2**40 + 1)
    assert_same(cast(whole, dtype, profile), whole.astype(dtype))
    info = ml_dtypes.iinfo(dtype)
    x = np.arange(info.min, info.max + 1, 0.25, np.float32)
    assert_same(cast(x, dtype, profile), np.trunc(x).astype(dtype))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("int4", "uint4"),
        ("int4", "float8_e5m2"),
        ("float4_e2m1fn", "float8_e4m3fn"),
        ("float4_e2m1fn", "int64"),
        ("float8_e4m3fn", "bfloat16"),
        ("float8_e5m2", "bool"),
    ],
)
def test_between_other_types(source, dtype, profile):
    x = every(source)
    exact = x.astype(np.int32 if source in INTEGERS else np.float32)
    assert_same(cast(x, dtype, profile), exact.astype(dtype))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", EXPONENT, "int4"])
def test_narrow_types_are_moved(dtype, profile):
    x, table, fill = codes(3, 5, dtype=dtype), codes(900, 5, dtype=dtype), codes(1, dtype=dtype)
    feeds = {"x": x, "rows": np.array([7, -1]), "mask": codes(5, 1) > 99, "fill": fill[0, ...]}
    nodes = """
        picked = Gather(table, rows)
        shape = Shape(x)
        same = ConstantOfShape(shape)
        one = Constant()
        joined = Concat<axis=0>(x, picked, same)
        turned = Transpose(joined)
        chosen = Where(mask, turned, one)
        filled = Pad(chosen, widths, fill)
        y = Pad(filled, widths)
    """
    proto = onnx.load_from_string(
        graph(nodes, feeds, {"y": dtype}, 25, table=table, widths=[0, 1, 1, 0])
    )
    for constant in proto.graph.node[2:4]:
        value = onnx.numpy_helper.from_array(fill)
        constant.attribute.append(onnx.helper.make_attribute("value", value))
    joined = np.concatenate([x, table[[7, -1]], np.broadcast_to(fill, x.shape)])
    expected = np.where(feeds["mask"], joined.T, fill).view(np.uint8)
    for byte in (fill.view(np.uint8), np.zeros(1).astype(dtype).view(np.uint8)):
        expected = np.pad(expected, [(0, 1), (1, 0)], constant_values=byte)
    assert_same(run(proto.SerializeToString(), feeds, profile), expected.view(dtype))


@pytest.mark.parametrize(
    ("source", "dtype"), [("uint4", "float4_e2m1fn"), ("int2", "uint2"), ("int8", "float8_e5m2")]
)
def test_bits_are_kept(source, dtype, profile):
    x = every(source)
    assert_same(
        run(*node(f"BitCast<to={number(dtype)}>", dtype, x, opset=26), profile), x.view(dtype)
    )


def test_empty_tensors_and_bad_attributes(profile):
    assert cast(np.zeros((0, 3), "float8_e5m2"), "int4", profile).shape == (0, 3)
    with pytest.raises(pumice.Error, match="'sideways' is not a mode of rounding"):
        cast(np.ones(2, np.float32), EXPONENT, profile, ', round_mode="sideways"')
    source, feeds = node("BitCast<to=2>", "uint8", every("uint4"), opset=26)
    with pytest.raises(pumice.Error, match="bits of uint4 as uint8"):
        session(source, profile).run(None, feeds)
