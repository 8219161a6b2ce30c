import numpy as np
import onnx
import pytest

import pumice
from pumice.onnx.loading import wire
from pumice.onnx.loading.loader import load
from tests.support.running import assert_close, model, normal, session

TEXT = """(float[n,200] x) => (float[n,90] y) {
    m = MatMul(x, w)  wide = Cast<to = 1>(v)  p = MatMul(m, wide)  y = Add(p, bias) }"""
WEIGHTS = {"w": normal(200, 400), "v": normal(400, 90, dtype="f2"), "bias": normal(90)}
SOURCE = model(TEXT, **WEIGHTS)


def test_large_weights_are_left_where_they_lie():
    light = onnx.load_from_string(bytes(wire.detached(memoryview(SOURCE), "here")))
    for tensor in light.graph.initializer:
        entries, array = {x.key: x.value for x in tensor.external_data}, WEIGHTS[tensor.name]
        if tensor.name == "bias":
            assert tensor.raw_data == array.tobytes() and not entries
        else:
            assert not tensor.raw_data and entries["location"] == "here"
            assert SOURCE[int(entries["offset"]) :][: int(entries["length"])] == array.tobytes()
    loaded = load(SOURCE)
    assert all(loaded.files.find(weight.primitive.array) for weight in loaded.weights)
    assert len(loaded.weights) == 2 and not loaded.files.are_used


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_they_give_the_same_results(profile):
    x, (w, v, bias) = normal(3, 200), (a.astype("f8") for a in WEIGHTS.values())
    assert_close(session(SOURCE, profile).run(None, {"x": x})[0], x @ w @ v + bias)


@pytest.mark.parametrize("length", [70_000, len(SOURCE) - 2000, len(SOURCE) - 1])
def test_a_truncated_model_is_refused(length):
    with pytest.raises(pumice.ModelError, match="truncated"):
        load(SOURCE[:length])


def test_data_of_the_wrong_length_is_refused():
    proto = onnx.load_from_string(SOURCE)
    proto.graph.initializer[0].raw_data = np.zeros(200 * 399, np.float32).tobytes()
    with pytest.raises(pumice.ModelError, match="tensor 'w' is not a float32"):
        load(proto.SerializeToString())
