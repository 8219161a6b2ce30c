import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic

import pumice
from tests.support.running import assert_close, model, normal, reference, session, traces

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
WIDTH = 6


def layer(kind, attributes, directions, dtype="float32"):
    rows, type_ = GATES[kind] * WIDTH, {"float32": "float", "float16": "float16"}[dtype]
    shapes = {"w": (rows, 5), "r": (rows, WIDTH), "b": (2 * rows,), "p": (3 * WIDTH,)}
    weights = {
        k: (normal(directions, *s, dtype="float16") / 2).astype(dtype) for k, s in shapes.items()
    }
    more = (f", {type_}[?, ?, ?] c", ", h, p", ", c") if kind == "LSTM" else ("", "", "")
    text = f"""({type_}[t, n, 5] x, int32[n] lengths, {type_}[?, n, {WIDTH}] h)
        => ({type_}[?, ?, ?, ?] y, {type_}[?, ?, ?] last{more[0]}) {{
        y, last{more[2]} = {kind}<hidden_size = {WIDTH}, {attributes}>
            (x, w, r, b, lengths, h{more[1]})
    }}"""
    return model(text, **weights)


def feeds(steps, directions, dtype="float32"):
    x, h = (
        normal(*shape, dtype="float16").astype(dtype)
        for shape in ((steps, 3, 5), (directions, 3, WIDTH))
    )
    return {"x": x, "h": h, "lengths": np.int32([steps, 1, (steps + 1) // 2])}


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", 'direction = "reverse", activations = ["LeakyRelu"], activation_alpha = [0.3]'),
        ("GRU", 'direction = "bidirectional", linear_before_reset = 1'),
        (
            "GRU",
            'clip = 0.7, activations = ["HardSigmoid", "ScaledTanh"], '
            "activation_alpha = [0.1, 1.5], activation_beta = [0.4, 0.8]",
        ),
        ("LSTM", 'direction = "bidirectional"'),
        ("LSTM", "input_forget = 1"),
    ],
)
def test_ragged_batches_of_any_length(profile, kind, attributes):
    directions = 1 + ("bidirectional" in attributes)
    source = layer(kind, attributes, directions)
    loaded = session(source, profile)
    with traces() as count:
        for call in (feeds(steps, directions) for steps in (4, 19, 2)):
            for pair in zip(loaded.run(None, call), reference(source, call), strict=True):
                assert_close(*pair)
    assert count.call_count == 1


@pytest.mark.parametrize("profile", ["cpu", "small"])
def test_float16_stays_close_over_many_steps(profile):
    half, single = (layer("LSTM", "layout = 0", 1, dtype) for dtype in ("float16", "float32"))
    results = session(half, profile).run(None, feeds(60, 1, "float16"))
    for pair in zip(results, reference(single, feeds(60, 1)), strict=True):
        assert_close(*pair)


def test_a_state_of_the_wrong_shape_is_named():
    with pytest.raises(pumice.InputError, match=r"GRU node 'y': a state must be \[1, 3, 6\]"):
        session(layer("GRU", "layout = 0", 1), "cpu").run(None, feeds(4, 2))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_an_lstm_from_onnxruntimes_dynamic_quantiser(profile, per_channel, tmp_path):
    paths = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    paths[0].write_bytes(layer("LSTM", 'direction = "bidirectional"', 2))
    quantize_dynamic(*paths, per_channel=per_channel, reduce_range=True)
    source, call = paths[1].read_bytes(), feeds(5, 2) | {"lengths": np.int32([5, 5, 5])}
    assert b"DynamicQuantizeLSTM" in source
    for pair in zip(session(source, profile).run(None, call), reference(source, call), strict=True):
        assert_close(*pair)


def test_a_sequence_too_long_to_record_is_refused_at_once():
    with pytest.raises(pumice.UnsupportedError, match="RNN node 'y': its steps come to over"):
        session(layer("RNN", "layout = 0", 1), "gpu").run(None, feeds(600_000, 1))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("kind", GATES)
def test_an_empty_sequence_ends_in_zeros(profile, kind):
    source = layer(kind, 'direction = "bidirectional"', 2)
    loaded, call = session(source, profile), feeds(4, 2) | {"lengths": np.int32([4, 0, 2])}
    for pair in zip(loaded.run(None, call), reference(source, call), strict=True):
        assert_close(*pair)
    _, *finals = loaded.run(None, feeds(0, 2) | {"lengths": np.int32([0, 0, 0])})
    assert all(last.shape == (2, 3, WIDTH) and not last.any() for last in finals)
