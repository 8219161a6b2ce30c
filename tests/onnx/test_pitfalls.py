"""Faults that users have reported of other GPU runtimes, as models with their right results.

Those about files, arrays and processes are in test_session.py and runtime/test_processes.py, and
very large tensors in compiler/test_shapes.py.
"""

import math
from unittest import mock

import numpy as np
import pytest

import pumice
from pumice.runtime import submits as cutting
from pumice.runtime.vulkan.queue import VulkanQueue
from tests.support import devices
from tests.support.nodes import ints, run
from tests.support.running import assert_close, model, normal, reference, session

pytestmark = pytest.mark.parametrize("profile", ["cpu", "gpu"])
NAN, INF = math.nan, math.inf


def floats(*values, dtype="float32"):
    return np.array(values, dtype)


def test_nearest_resize_by_300(profile):
    body = """y = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric",
        nearest_mode = "floor">(x, , scales)"""
    x = np.arange(37, dtype="f")
    np.testing.assert_array_equal(run(body, profile, {"x": x}, scales=floats(300)), x.repeat(300))


@pytest.mark.parametrize(("mode", "expected"), [("pytorch_half_pixel", 0), ("half_pixel", 4.5)])
def test_linear_resize_to_one_element(profile, mode, expected):
    body = f'y = Resize<mode = "linear", coordinate_transformation_mode = "{mode}">(x, , , size)'
    assert run(body, profile, {"x": np.arange(10, dtype="f")}, size=ints(1)) == [expected]


def test_conv_transpose_doubles_a_length(profile):
    text = """(float[1, 2, n] x) => (float[1, 3, ?] y) {
        y = ConvTranspose<strides = [2], pads = [1, 1], output_padding = [1]>(x, w)
    }"""
    source, feeds = model(text, w=normal(2, 3, 3)), {"x": normal(1, 2, 7)}
    (y,) = session(source, profile).run(None, feeds)
    assert y.shape == (1, 3, 14)
    assert_close(y, *reference(source, feeds))


def test_no_pooling_window_starts_in_the_end_padding(profile):
    body = """y = MaxPool<kernel_shape = [3, 3, 3], strides = [3, 3, 3], pads = [1, 1, 1, 1, 1, 1],
        ceil_mode = 1>(x)"""
    y = run(body, profile, {"x": normal(1, 2, 3, 6, 5)})
    assert y.shape == (1, 2, 2, 3, 2) and np.isfinite(y).all()


def test_a_spelled_out_float16_layer_norm_with_deviations_near_800(profile):
    body = """m = ReduceMean(x, last)  d = Sub(x, m)  s = Pow(d, two)  v = ReduceMean(s, last)
        r = Sqrt(v)  y = Div(d, r)"""
    x = (normal(3, 64) * 800).astype("float16")
    y = run(body, profile, {"x": x}, outputs="float16 y", last=ints(-1), two=np.float16(2))
    wide = x.astype("float64")
    assert_close(y, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True))


def test_layer_norm_around_40000(profile):
    feeds = {"x": floats(40000, 40001, 40002, 40003)}
    y = run("y = LayerNormalization(x, w)", profile, feeds, w=floats(1, 1, 1, 1))
    assert_close(y, np.array([-1.5, -0.5, 0.5, 1.5]) / math.sqrt(1.25 + 1e-5))


def test_tanh_saturates(profile):
    assert run("y = Tanh(x)", profile, {"x": floats(-100, 100)}).tolist() == [-1, 1]
    half = {"x": floats(-12, 12, dtype="float16")}
    assert run("y = Tanh(x)", profile, half, outputs="float16 y").tolist() == [-1, 1]
    assert abs(run('y = Gelu<approximate = "tanh">(x)', profile, {"x": floats(-13.24)})) < 1e-30


def test_powers_of_a_negative_number(profile):
    y = run("y = Pow(x, e)", profile, {"x": floats(-2, -2), "e": floats(3, 0.5)})
    np.testing.assert_array_equal(y, [-8, NAN])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(("fmod", "expected"), [(0, 767), (1, -1)])
def test_minus_one_modulo_768(profile, dtype, fmod, expected):
    feeds = {"x": np.array([-1], dtype), "m": np.array([768], dtype)}
    assert run(f"y = Mod<fmod = {fmod}>(x, m)", profile, feeds, outputs=f"{dtype} y") == [expected]


def test_integer_division_rounds_towards_zero(profile):
    feeds = {"a": ints(8, -8, 7, -7), "b": ints(-3, 3, -2, 2)}
    assert run("y = Div(a, b)", profile, feeds, outputs="int64 y").tolist() == [-2, -2, -3, -3]


def test_int64_near_2_to_the_40(profile):
    a, b = ints(2**40 + 1, 2**40, -(2**40)), ints(2**40, 2**40 + 1, 3)
    body = "s = Add(a, b)  p = Mul(s, three)  y = Div(p, two)  less = Less(a, b)"
    options = {"outputs": "int64 y,bool less", "three": ints(3), "two": ints(2)}
    y, less = run(body, profile, {"a": a, "b": b}, **options)
    assert y.tolist() == [3 * 2**40 + 1, 3 * 2**40 + 1, -3 * 2**39 + 5]
    assert less.tolist() == [False, True, True]


@pytest.mark.parametrize("node", ["Relu(x)", "Clip(x, a, b)", "Min(a, x)", "Max(x, b)"])
def test_nan_passes(profile, node):
    bounds = {"a": np.float32(0), "b": np.float32(6)}
    assert np.isnan(run(f"y = {node}", profile, {"x": floats(NAN, 1)}, **bounds)).tolist() == [1, 0]


def test_a_wholly_masked_row(profile):
    feeds = {"q": normal(1, 1, 2, 4), "mask": np.array([[False, False], [True, True]])}
    y = run("y = Attention(q, q, q, mask)", profile, feeds, opset=23)
    assert not y[0, 0, 0].any() and y[0, 0, 1].all()
    body = "s = Where(mask, q, least)  y = Softmax(s)"
    y = run(body, profile, feeds | {"q": normal(2, 2)}, least=np.float32(-INF))
    assert np.isnan(y).tolist() == [[True, True], [False, False]]


@pytest.mark.parametrize(
    ("start", "end", "step"), [(2, 2**63 - 1, 1), (-1, -(2**63), -2), (2**63 - 1, -(2**63), -1)]
)
def test_slices_to_the_ends_of_int64(profile, start, end, step):
    x, bounds = normal(7), {"a": ints(start), "b": ints(end), "s": ints(step)}
    body = "t = Slice(x, a, b, axes, s)  y = Neg(t)"
    for feeds, weights in (({"x": x}, bounds), ({"x": x, **bounds}, {})):
        y = run(body, profile, feeds, axes=ints(0), **weights)
        np.testing.assert_array_equal(y, -x[start:end:step])


def test_empty_inputs(profile):
    feeds = {"x": normal(2, 3), "none": normal(2, 0)}
    body = (
        "y = Concat<axis = 1>(none, x)  top = ReduceMax(none, last)  all = ReduceProd(none, last)"
    )
    y, top, product = run(body, profile, feeds, outputs="float y,float top,float all", last=ints(1))
    np.testing.assert_array_equal(y, feeds["x"])
    assert (top.tolist(), product.tolist()) == ([[-INF]] * 2, [[1]] * 2)


def test_more_than_65535_workgroups(profile):
    x = np.arange(65_537 * 256 + 1, dtype="int32")
    y = run("y = Neg(x)", profile, {"x": x}, outputs="int32 y")
    np.testing.assert_array_equal(y, -x)


@devices.vulkan_only
def test_a_large_picture_is_cut_into_short_submits(profile, monkeypatch):
    if profile == "cpu":
        pytest.skip("cpu has no submits")
    body = "  ".join(f"x{i + 1} = Conv<pads = [1, 1, 1, 1]>(x{i}, w)" for i in range(4))
    text = f"(float[1, 8, 32, 32] x0) => (float[1, 8, 32, 32] x4) {{ {body} }}"
    source, feeds = model(text, w=normal(8, 8, 3, 3) / 8), {"x0": normal(1, 8, 32, 32)}
    one_conv = 32 * 32 * 8 * 8 * 9 / devices.real().features.performance.rate()
    monkeypatch.setattr(cutting, "_SUBMIT_SECONDS", one_conv * 1.5)
    loaded = pumice.InferenceSession(source, device=devices.gpu_id())
    loaded.run(None, feeds)
    with mock.patch.object(
        VulkanQueue, "submit", autospec=True, side_effect=VulkanQueue.submit
    ) as submits:
        assert_close(*loaded.run(None, feeds), *reference(source, feeds))
    assert submits.call_count >= 4


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Mul(x, zero)", INF, NAN),
        ("y = Sub(x, x)", INF, NAN),
        ("y = Div(x, x)", 0, NAN),
        ("t = Add(x, large)  y = Sub(t, large)", 1, 0),
        ("t = Log(x)  y = Exp(t)", -1, NAN),
        ("t = Sqrt(x)  y = Mul(t, t)", -1, NAN),
        ("t = Cast<to = 10>(x)  y = Cast<to = 1>(t)", 2049, 2048),
        ("t = Add(x, zero)  y = Reciprocal(t)", -0.0, INF),
    ],
)
def test_what_is_almost_always_valid_is_not_applied(profile, body, x, expected):
    y = run(body, profile, {"x": floats(x, x)}, zero=np.float32(0), large=np.float32(1e30))
    np.testing.assert_array_equal(y, [expected] * 2)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "w = Cast<to = 1>(a)  m = ReduceMax(w)  n = CastLike(m, a)  r = Equal(a, n)",
            lambda a: a == a.max(),
        ),
        ("r = Floor(a)", np.floor),
        ("r = Cast<to = 6>(a)", np.trunc),
        ("w = Cast<to = 1>(a)  v = Add(w, w)  r = Ceil(v)", lambda a: np.ceil(2 * a)),
        ("r = ArgMax(a)", lambda a: [a.argmax()]),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_floats_are_rounded_before_they_decide(profile, dtype, body, expected):
    x, c = np.linspace(1, 700, 5000).astype(dtype), np.array(0.37, dtype)
    text = f"({dtype}[n] x) => (float[m] y) {{ a = Mul(x, c)  {body}  y = Cast<to = 1>(r) }}"
    (y,) = session(model(text, c=c), profile).run(None, {"x": x})
    np.testing.assert_array_equal(y, expected((x * c).astype("f4")))
