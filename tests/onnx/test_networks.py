"""Small networks, in the forms that exporters write, against onnxruntime."""

import numpy as np
import pytest

from tests.support.running import assert_close, counted, model, normal, reference, session

KINDS = {"float32": ("float", 1, 1e-4), "float16": ("float16", 10, 1e-2)}


def scaled(dtype, **shapes):
    return {
        name: (normal(*shape, seed=seed) / np.sqrt(max(1, np.prod(shape[1:])))).astype(dtype)
        for seed, (name, shape) in enumerate(shapes.items())
    }


def layer_norm(x, y):
    return f"""
        {y}_m = ReduceMean<axes=[-1]>({x})  {y}_c = Sub({x}, {y}_m)  {y}_p = Pow({y}_c, two)
        {y}_v = ReduceMean<axes=[-1]>({y}_p)  {y}_e = Add({y}_v, epsilon)  {y}_s = Sqrt({y}_e)
        {y}_n = Div({y}_c, {y}_s)  {y}_g = Mul({y}_n, gain)  {y} = Add({y}_g, bias)
    """


def encoder(dtype):
    kind, number, _ = KINDS[dtype]
    heads = " ".join(
        f"{n}0 = MatMul(x, w{n})  {n}1 = Add(bias, {n}0)  {n}2 = Reshape({n}1, split)"
        f" {n} = Transpose<perm={order}>({n}2)"
        for n, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    text = f"""(int64[batch,tokens] ids, int64[batch,tokens] mask) => ({kind}[batch,tokens,64] y) {{
        shape = Shape(ids)  length = Gather(shape, first)  split = Concat<axis=0>(shape, head)
        merge = Concat<axis=0>(shape, width)  place = Slice(places, zero, length)
        words = Gather(table, ids)  embedded = Add(words, place)  {layer_norm("embedded", "x")}
        m0 = Unsqueeze<axes=[1,2]>(mask)  m1 = Cast<to={number}>(m0)  m2 = Sub(one, m1)
        m3 = Mul(m2, masked)  {heads}
        s0 = MatMul(q, k)  s1 = Div(s0, two)  s2 = Add(s1, m3)  s3 = Softmax<axis=3>(s2)
        c0 = MatMul(s3, v)  c1 = Transpose<perm=[0,2,1,3]>(c0)  c2 = Reshape(c1, merge)
        o0 = MatMul(c2, wo)  o1 = Add(o0, x)  {layer_norm("o1", "h")}
        f0 = MatMul(h, up)  f1 = Div(f0, root)  f2 = Erf(f1)  f3 = Add(f2, one)  f4 = Mul(f0, f3)
        f5 = MatMul(f4, down)  f6 = Add(f5, h)  {layer_norm("f6", "y")}
    }}"""
    squares = dict.fromkeys(["wq", "wk", "wv", "wo"], (64, 64))
    weights = scaled(dtype, table=(100, 64), places=(200, 64), gain=(64,), bias=(64,), **squares)
    weights |= scaled(dtype, up=(64, 256), down=(256, 64))
    numbers = {"one": 1, "two": 2, "epsilon": 1e-5, "masked": -1e4, "root": 2**0.5}
    weights |= {name: np.array(value, dtype) for name, value in numbers.items()}
    sizes = {"zero": [0], "first": [1], "head": [4, 16], "width": [64]}
    return model(text, 11, **weights, **sizes)


def sentences(batch, tokens):
    ids = np.random.default_rng(tokens).integers(0, 100, (batch, tokens))
    lengths = tokens - np.arange(batch)[:, None]
    return {"ids": ids, "mask": (np.arange(tokens) < lengths).astype(np.int64)}


def classifier(dtype):
    kind = KINDS[dtype][0]
    text = f"""({kind}[batch,3,32,32] x) => ({kind}[batch,10] y) {{
        a0 = Conv<pads=[3,3,3,3], strides=[2,2]>(x, stem)
        a1 = BatchNormalization(a0, gain, bias, bias, variance)  a2 = Relu(a1)
        a = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a2)
        b0 = Conv(a, expand)  b1 = Clip(b0, zero, six)
        b2 = Conv<group=64, pads=[1,1,1,1]>(b1, depthwise)  b3 = Clip(b2, zero, six)
        b4 = Conv(b3, project, bias)  b = Add(b4, a)
        c0 = Conv<pads=[1,1,1,1]>(b, square, bias)  c1 = Add(c0, b)  c = Relu(c1)
        d = GlobalAveragePool(c)  e = Flatten(d)  y = Gemm<transB=1>(e, head)
    }}"""
    weights = scaled(dtype, stem=(16, 3, 7, 7), gain=(16,), bias=(16,), expand=(64, 16, 1, 1))
    weights |= scaled(dtype, depthwise=(64, 1, 3, 3), project=(16, 64, 1, 1))
    weights |= scaled(dtype, square=(16, 16, 3, 3), head=(10, 16))
    numbers = {"zero": 0, "six": 6, "variance": [0.5] * 16}
    return model(text, **weights, **{name: np.array(x, dtype) for name, x in numbers.items()})


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("profile", ["cpu", "gpu", "small"])
def test_a_convolutional_network(profile, dtype):
    source, feeds = classifier(dtype), {"x": normal(3, 3, 32, 32, dtype=dtype)}
    assert_close(
        *session(source, profile).run(None, feeds), *reference(source, feeds), KINDS[dtype][2]
    )


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize("profile", ["cpu", "gpu", "small"])
def test_a_transformer(profile, dtype):
    source, feeds = encoder(dtype), sentences(2, 37)
    assert_close(
        *session(source, profile).run(None, feeds), *reference(source, feeds), KINDS[dtype][2]
    )


@pytest.mark.parametrize("options", [{"precision": "half"}, {"optimize": False}], ids=str)
def test_a_transformer_with_other_options(options):
    source, feeds = encoder("float32"), sentences(2, 37)
    (result,) = session(source, "gpu", **options).run(None, feeds)
    assert_close(result, *reference(source, feeds), 1e-2 if "precision" in options else 1e-4)


def test_a_transformer_layer_fuses():
    operations = session(encoder("float32"), "one-core")._report(sentences(2, 37)).operations
    kernels = [operation.kernel for operation in operations if operation.kernel != "combine"]
    assert [kernels.count(name) for name in ("matmul", "attention", "rows")] == [4, 1, 3]
    assert len(kernels) <= 10


def test_after_two_lengths_no_other_compiles_a_kernel():
    source = encoder("float32")
    loaded = session(source, "subgroup")
    for tokens in (9, 12):
        loaded.run(None, sentences(2, tokens))

    def others():
        for batch, tokens in ((2, 2), (3, 16), (2, 131), (7, 200), (2, 9)):
            feeds = sentences(batch, tokens)
            assert_close(*loaded.run(None, feeds), *reference(source, feeds), 1e-4)

    assert counted(others)["kernels_compiled"] == 0


@pytest.mark.parametrize(("profile", "optimize"), [("cpu", True), ("gpu", True), ("gpu", False)])
def test_a_float16_layer_norm_whose_squares_would_overflow(profile, optimize):
    numbers = {"two": 2, "epsilon": 1e-5, "gain": 1, "bias": 0}
    weights = {name: np.float16(value) for name, value in numbers.items()}
    source = model(
        f"(float16[4,64] x) => (float16[4,64] y) {{ {layer_norm('x', 'y')} }}", 11, **weights
    )
    x = normal(4, 64, dtype="float16") * np.float16(800)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert_close(*session(source, profile, optimize=optimize).run(None, {"x": x}), expected)
