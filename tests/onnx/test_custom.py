"""Operators that users add."""

import operator as python
from unittest import mock

import numpy as np
import onnx
import pytest

import pumice
from pumice.onnx import node, operator, registry
from tests.support.running import assert_close, counted, model, normal, reference, session

X = normal(3, 4)
both = pytest.mark.parametrize("profile", ["cpu", "gpu"])


@pytest.fixture(autouse=True)
def forget_operators():
    with mock.patch.dict(registry.HANDLERS):
        yield


def apply(function, *arrays, result="float"):
    operator("com.example.Mine")(function)
    feed = {f"x{i}": x for i, x in enumerate(arrays)}
    kinds = {"float32": "float", "float64": "double"}
    declared = ", ".join(f"{kinds.get(x.dtype.name, x.dtype.name)}[] {n}" for n, x in feed.items())
    body = f"y = com.example.Mine({', '.join(feed)})"
    text = f"({declared}) => ({kinds.get(result, result)}[] y) {{ {body} }}"
    return session(model(text), "cpu").run(None, feed)[0]


@both
def test_it_fuses_and_sizes_stay_symbolic(profile):
    traces = []

    @operator("com.example.Snake")
    def snake(x, bias=None, *, alpha=1.0, table):
        traces.append((x.ndim, x.dtype, bias, type(table)))
        y = x + node("Sin", alpha * x) ** 2 / alpha + table
        return node("Reshape", node("Clip", y, None, 1), [x.shape[0] * 2, -1])

    text = """(float[n,4] x) => (float[m,2] y) {
        a = Neg(x)  b = com.example.Snake<alpha = 2.0, table = float[4] {0, 1, 0, -1}>(a)
        y = Abs(b)
    }"""
    mine = session(model(text), profile)
    for n in (3, 5, 7):
        x = normal(n, 4)
        expected = np.minimum(-x + np.sin(-2 * x) ** 2 / 2 + [0, 1, 0, -1], 1).reshape(-1, 2)
        assert_close(mine.run(None, {"x": x})[0], abs(expected))
    assert counted(lambda: mine.run(None, {"x": x}))["dispatches"] == (profile == "gpu")
    assert traces == [(2, np.float32, None, np.ndarray)]


@both
def test_nodes_mean_what_they_do_in_a_model(profile):
    @operator("com.example.Mine")
    def mine(x, *, outputs):
        wide = node("Resize", x, None, [1, 2], mode="linear")
        old = node("Unsqueeze", node("Shrink", wide, lambd=1), axes=[0], opset=11)
        return node(
            "Split", node("Cast", old, to=np.float16), axis=2, num_outputs=2, outputs=outputs
        )

    head = "(float[3,4] x) => (float16[1,3,4] y, float16[1,3,4] z)"
    spelled = """{
        wide = Resize<mode = "linear">(x, "", scales)  shrunk = Shrink<lambd = 1.0>(wide)
        old = Unsqueeze(shrunk, axes)  half = Cast<to = 10>(old)
        y, z = Split<axis = 2, num_outputs = 2>(half)
    }"""
    expected = reference(model(head + spelled, scales=np.float32([1, 2]), axes=[0]), {"x": X})
    results = session(model(head + "{ y, z = com.example.Mine(x) }"), profile).run(None, {"x": X})
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
)
def test_python_s_operators_act_as_numpy_s(name, dtype):
    a, b = np.array([[7, -7, 7, -7, 3, 6], [2, 2, -2, -2, 3, -3]], dtype)
    function = getattr(python, name)
    for form in (function, lambda a, _: function(a, 3), lambda _, b: function(3, b)):
        expected = form(a, b)
        np.testing.assert_array_equal(apply(form, a, b, result=expected.dtype.name), expected)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: 2**x / (1 + abs(-x)) ** 0.5 - 1 / +x,
        lambda x: X * x @ X.T,
        lambda x: x.shape[1] * x / (x.shape[0] - 1),
        lambda x: x // 0.3 + x % -0.3,
        lambda x: ~(x > 0) & (x > -1) | (x > 1) ^ True,
    ],
)
def test_more_of_python_s_operators(form):
    assert_close(apply(form, X, result=form(X).dtype.name), form(X))


def test_random_nodes_differ():
    y = apply(lambda x: node("RandomNormalLike", x) - node("RandomNormalLike", x), normal(4000))
    assert y.std() == pytest.approx(2**0.5, rel=0.1)


def test_opsets_choose_the_function():
    operator("com.example.Mine", until=1)(lambda x: x * np.sqrt(4))
    operator("com.example.Mine", since=2)(lambda x: node("com.example.Mine", -x, opset=1))
    for version, factor in ((1, 2), (2, -2)):
        proto = onnx.load_from_string(
            model("(float[] x) => (float[] y) { y = com.example.Mine(x) }")
        )
        proto.opset_import.add(domain="com.example", version=version)
        assert_close(session(proto.SerializeToString(), "cpu").run(None, {"x": X})[0], X * factor)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else -x, "no truth value"),
        (lambda x: node("Unknown", x), "lacks: Unknown"),
        (lambda x: node("Relu", x, slope=1), "slope"),
        (lambda x: node("Cast", x, to=np.int32) * 0.5, "0.5 does not fit the int32"),
        (lambda x: node("Cast", x, to=np.int32) / 2, "needs floats"),
        (lambda x: x + np.zeros(4), "float64"),
        (lambda x: "x", "expected a tensor"),
        (lambda x: None, "no output"),
        (lambda x, y: x, "wrong inputs"),
    ],
)
def test_mistakes_name_the_node(function, message):
    with pytest.raises(pumice.Error, match=f"Mine node 'y'.*{message}"):
        apply(function, X)


def test_misuse():
    with pytest.raises(pumice.InputError, match="only inside"):
        node("Relu", X)
    with pytest.raises(pumice.InputError, match="needs a name"):
        operator(lambda x: x)
