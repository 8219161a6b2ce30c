"""Where tensors live: results on the device, weights in files, and weights that a feed replaces."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import pumice
from tests.support.devices import EVERYWHERE
from tests.support.running import assert_close, collect_garbage, counted, model, normal, session

DECODER = """(float[n, 8] past, float[1, 8] token) => (float[?, 8] present, float[1, 8] y) {
    new = Tanh(token)
    present = Concat<axis = 0>(past, new)
    y = ReduceMean(present, axes)
}"""


@pytest.mark.parametrize("profile", ["cpu", "small"])
def test_a_cache_stays_on_the_device_and_later_steps_compile_nothing(profile):
    loaded, tokens = session(model(DECODER, axes=[0]), profile), normal(30, 1, 8)
    caches = [np.zeros((0, 8), np.float32)]

    def step():
        feeds = {"past": caches[-1], "token": tokens[len(caches) - 1]}
        present, y = loaded.run_on_device(None, feeds, download=["y"])
        assert_close(y[0], np.tanh(tokens[: len(caches), 0]).mean(0, np.float64))
        caches.append(present)

    for _ in range(4):
        step()
    totals = counted(lambda: [step() for _ in range(26)])
    assert totals["kernels_compiled"] == 0
    assert totals["bytes_uploaded"] == totals["bytes_downloaded"] == 26 * 32 * (profile != "cpu")
    for length, cache in enumerate(caches[1:], 1):  # no later call wrote over an earlier result
        assert (cache.shape, cache.dtype, cache.device) == ((length, 8), "f", loaded.device.id)
        assert_close(np.asarray(cache), np.tanh(tokens[:length, 0]))


PLAIN = """(float[n] x) => (float[n] same, float[n] y, float[n] twin, int64[1] size, float[2] w) {
    same = Identity(x)
    y = Neg(x)
    twin = Identity(y)
    size = Shape(x)
}"""


@pytest.mark.parametrize("first", EVERYWHERE)
@pytest.mark.parametrize("second", EVERYWHERE)
@pytest.mark.parametrize("length", [0, 5])
def test_every_kind_of_output_can_stay_and_be_fed_to_any_session(first, second, length):
    source, x = model(PLAIN, w=normal(2)), normal(length)
    given = x.copy()
    results = session(source, first).run_on_device(None, {"x": given}, download=["twin"])
    given[:] = 0
    assert [type(result) for result in results].count(pumice.DeviceArray) == 4
    for result, expected in zip(results, (x, -x, -x, [length], normal(2)), strict=True):
        np.testing.assert_array_equal(result, expected)
    for run in (session(source, second).run, session(source, second).run_on_device):
        same, y = run(["same", "y"], {"x": results[1]})
        np.testing.assert_array_equal([same, y], [-x, x])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(results[1])), -x)


def test_results_give_their_memory_back_and_threads_keep_theirs_apart():
    loaded = session(model("(float[4096] x) => (float[4096] y) { y = Add(x, x) }"), "subgroup")

    def doubled(seed):
        x = normal(4096, seed=seed)
        for _ in range(10):
            (x,) = loaded.run_on_device(None, {"x": x})
        return x

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(doubled, range(6)))
    for seed in range(6):
        np.testing.assert_array_equal(results[seed], normal(4096, seed=seed) * 1024)
    collect_garbage()
    assert counted(results.clear)["device_bytes"] == -6 * 4096 * 4


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_feed_overrides_an_initialiser_that_is_an_input(profile):
    text = "(float[3] x, float[3] w) => (float[3] y) { v = Exp(w) y = Mul(x, v) }"
    loaded, x = session(model(text, w=normal(3, seed=1)), profile), normal(3)
    assert [x.name for x in loaded.get_inputs()] == ["x"]
    assert [x.name for x in loaded.get_overridable_initializers()] == ["w"]
    for feeds in ({}, {"w": x}, {"w": -x}, {}):
        assert_close(
            *loaded.run(None, {"x": x, **feeds}), x * np.exp(feeds.get("w", normal(3, seed=1)))
        )
    with pytest.raises(pumice.InputError, match=r"'w' must be float32 \[3\]"):
        loaded.run(None, {"x": x, "w": normal(4)})


@pytest.mark.parametrize("profile", ["cpu", "subgroup"])
def test_external_weights_are_mapped_from_any_offset_of_a_file_of_over_4_gib(profile, tmp_path):
    weights, offset = normal(3000, 800), 2**32 + 2
    with (tmp_path / "weights").open("wb") as file:
        file.seek(offset)
        file.write(weights.tobytes())
    proto = onnx.load_from_string(model("(int64[2] i) => (float[2, 800] y) { y = Gather(w, i) }"))
    stored = proto.graph.initializer.add(name="w", data_type=1, dims=weights.shape, data_location=1)
    stored.external_data.add(key="location", value="weights")
    stored.external_data.add(key="offset", value=str(offset))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    loaded = session(tmp_path / "model.onnx", profile)
    assert not loaded._model.graph.initializers["w"].primitive.array.flags.writeable
    assert_close(*loaded.run(None, {"i": [2999, 0]}), weights[[2999, 0]])

    fresh = session(tmp_path / "model.onnx", profile)
    (tmp_path / "weights").write_bytes(b"exported again")
    with pytest.raises(pumice.ModelError, match="has changed: load the model again"):
        fresh.run(None, {"i": [2999, 0]})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_weights(indices):
    proto = onnx.load_from_string(model("(float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }"))
    parts = (onnx.numpy_helper.from_array(a, "w") for a in (np.float32([7, 8]), np.array(indices)))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    (y,) = session(proto.SerializeToString(), "cpu").run(None, {"x": np.ones((2, 3), "f")})
    assert y.tolist() == [[1, 8, 1], [1, 1, 9]]
