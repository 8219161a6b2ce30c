"""A model under `jit` and `grad`."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support import slopes
from tests.support.arrays import assert_same, sample
from tests.support.running import model, reference


def network(dtype="float32"):
    kind = {"float32": "float", "float64": "double"}[dtype]
    text = f"""({kind}[n,2,4,4] x) => ({kind}[n,3] y) {{
        a = Conv<pads=[1,1,1,1]>(x, filters)
        b = BatchNormalization(a, gain, shift, mean, variance)
        c = Relu(b)
        d = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)
        e = Flatten(d)
        y = Gemm<transB=1>(e, matrix)
    }}"""
    weights = {"filters": (2, 2, 3, 3), "gain": 2, "shift": 2, "mean": 2, "matrix": (3, 8)}
    arrays = {name: sample(shape, dtype, i) / 2 for i, (name, shape) in enumerate(weights.items())}
    return model(text, variance=np.ones(2, dtype), **arrays)


def test_its_gradients():
    session = pumice.InferenceSession(network("float64"), device="cpu")
    weights = session.get_weights()
    assert sorted(weights) == ["filters", "gain", "matrix", "shift"]

    def run(x, *values):
        return session.run(None, {"x": x}, weights=dict(zip(weights, values, strict=True)))

    slopes.check(run, (2, 2, 4, 4), *map(np.asarray, weights.values()))
    slopes.check(lambda x: session.run(None, {"x": x}), (1, 2, 4, 4))


def test_it_fuses_with_what_comes_before_and_after(gpu):
    session = pumice.InferenceSession(network(), device=gpu)
    predict = pumice.jit(lambda x: nn.softmax(session.run(None, {"x": x.astype("f") / 9})[0]))
    for count in (3, 5):
        pixels = sample((count, 2, 4, 4), "uint8")
        (logits,) = reference(network(), {"x": pixels.astype("f") / 9})
        result = predict(pixels)
        assert_same(result, np.exp(logits) / np.exp(logits).sum(1, keepdims=True), 1e-5)
    text = pumice.explain(result)
    assert text.device == gpu and "divide" in text.splitlines()[1] and "conv" in text


def test_fine_tuning(gpu):
    session = pumice.InferenceSession(network(), device=gpu)
    x, labels, weights = sample((6, 2, 4, 4)), np.arange(6) % 3, session.get_weights()
    before, optimizer = session.run(None, {"x": x}), nn.Adam(weights, 0.05)

    def loss(weights):
        return nn.cross_entropy(session.run(None, {"x": x}, weights=weights)[0], labels)

    step = pumice.jit(lambda: optimizer.update(weights, pumice.grad(loss)(weights)))
    for _ in range(40):
        step()
    assert loss(weights) < 0.1 < loss({})
    np.testing.assert_array_equal(session.run(None, {"x": x}), before)


def test_each_replay_draws_anew():
    text = "(float[9] x) => (float[9] y) { y = RandomUniformLike(x) }"
    session = pumice.InferenceSession(model(text), device="cpu", seed=1)
    draw, x = pumice.jit(lambda x: session.run(None, {"x": x})[0]), np.zeros(9, "f")
    found = [draw(x), draw(x), *session.run(None, {"x": x})]
    assert len(np.unique(np.array(found))) == 27


def test_mistakes():
    session, x = pumice.InferenceSession(network(), device="cpu"), xp.ones((1, 2, 4, 4), "float32")
    with pytest.raises(pumice.InputError, match="no weight 'bias'"):
        session.run(None, {"x": x}, weights={"bias": x})
    with pytest.raises(pumice.InputError, match=r"'gain' must be float32 \[2\]"):
        session.run(None, {"x": x}, weights={"gain": x})
    with pytest.raises(pumice.InputError, match="'x' must be float32"):
        pumice.jit(lambda x: session.run(None, {"x": x[0]}))(x)
    text = "(float[n] x) => (int64[1,m] y) { y = NonZero(x) }"
    varying = pumice.InferenceSession(model(text), device="cpu")
    with pytest.raises(TypeError, match="depend on its data"):
        pumice.jit(lambda x: varying.run(None, {"x": x}))(x[0, 0, 0])
