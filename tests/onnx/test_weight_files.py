"""A session keeps the weights that it opened, or says that it cannot."""

import os
import pickle

import numpy as np
import onnx
import pytest

import pumice
from tests.support.nodes import BOTH
from tests.support.running import model, session

READ, MAPPED = 5000, 2**22 + 5
EITHER = pytest.mark.parametrize("count", [READ, MAPPED])


@pytest.fixture(autouse=True)
def unpickled_on_cpu(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")


def saved(folder, count, operator="Identity"):
    text = f"(int64[1] i) => (float[1] y) {{ last = Gather(w, i)  y = {operator}(last) }}"
    proto = onnx.load_from_string(model(text, w=np.ones(count, "f")))
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights")
    return folder / "model.onnx", folder / "weights"


def last_weight(loaded):
    return loaded.run(None, {"i": [-1]})[0].item()


def write_over(path):
    """With the size and the time that it had, as `cp -p` may leave them."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(2).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    np.full(path.stat().st_size // 4, 2, "f").tofile(new := path.with_name("new"))
    new.replace(path)


@BOTH
@EITHER
def test_files_with_the_same_weights_serve_whatever_their_times(profile, count, tmp_path):
    path, weights = saved(tmp_path, count)
    loaded = session(path, profile)
    pickled = pickle.dumps(loaded)
    weights.write_bytes(weights.read_bytes() + b"more")
    for file in (path, weights):
        os.utime(file, (1, 1))
    for each in (loaded, pickle.loads(pickled), pickle.loads(pickle.dumps(loaded))):
        assert last_weight(each) == 1


@EITHER
@pytest.mark.parametrize("change", [write_over, replace])
def test_a_pickle_refuses_other_weights(count, change, tmp_path):
    path, weights = saved(tmp_path, count)
    loaded = session(path, "cpu")
    before = pickle.dumps(loaded)
    change(weights)
    for pickled in (before, pickle.dumps(loaded)):
        with pytest.raises(pumice.ModelError, match=r"'weights' of .* has changed since"):
            pickle.loads(pickled)


def test_a_pickle_refuses_another_model_over_the_same_weights(tmp_path):
    pickled = pickle.dumps(session(saved(tmp_path, READ)[0], "cpu"))
    saved(tmp_path, READ, "Neg")
    with pytest.raises(pumice.ModelError, match=r"model\.onnx' has changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("count", "change"), [(READ, write_over), (MAPPED, replace), (MAPPED, os.unlink)]
)
def test_a_live_session_keeps_its_weights(count, change, tmp_path):
    path, weights = saved(tmp_path, count)
    loaded = session(path, "cpu")
    change(weights)
    assert last_weight(loaded) == 1


@pytest.mark.parametrize("name", ["weights", "moved"])
def test_a_live_session_notices_a_write_to_its_mapped_file(name, tmp_path):
    path, weights = saved(tmp_path, MAPPED)
    loaded = session(path, "cpu")
    assert last_weight(loaded) == 1
    write_over(weights.rename(tmp_path / name))
    with pytest.raises(pumice.ModelError, match="has changed: load the model again"):
        last_weight(loaded)
