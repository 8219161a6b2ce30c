import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
from tests.support import devices
from tests.support.running import assert_close, collect_garbage, counted, model, normal, session

TABLE = normal(10, 4)
LOOKUP = model(
    """(int64[batch,tokens] ids, float[4] shift) => (float[batch,tokens,4] y, float[?,?,4] z) {
        [lookup] rows = Gather(table, ids)  y = Add(rows, shift)  z = Relu(y)
    }""",
    table=TABLE,
)
FEEDS = {"ids": np.array([[1, 9, -10], [0, 2, -1]]), "shift": normal(4)}
EXPECTED = TABLE[FEEDS["ids"]] + FEEDS["shift"]


@pytest.fixture(params=["cpu", "gpu", "subgroup"])
def lookup(request):
    return session(LOOKUP, request.param)


def test_inputs_and_outputs_are_described_as_in_onnxruntime():
    loaded = pumice.InferenceSession(LOOKUP, device="cpu")
    assert [(i.name, i.type, i.shape) for i in (*loaded.get_inputs(), loaded.get_outputs()[1])] == [
        ("ids", "tensor(int64)", ["batch", "tokens"]),
        ("shift", "tensor(float)", [4]),
        ("z", "tensor(float)", [None, None, 4]),
    ]
    assert loaded.device.id == "cpu"


def test_outputs_are_chosen_by_name_and_are_the_callers_own(lookup):
    z, y, again = lookup.run(["z", "y", "y"], FEEDS)
    lookup.run(["z", "y", "y"], FEEDS | {"shift": np.zeros(4, np.float32)})
    again[:] = 0
    assert_close(y, EXPECTED)
    assert_close(z, np.maximum(EXPECTED, 0))


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: np.asfortranarray(x),
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: x.tolist(),
    ],
    ids=["transposed", "sliced", "read-only", "big-endian", "lists"],
)
def test_any_form_of_an_array_is_as_its_plain_copy(lookup, disguise):
    feeds = {name: disguise(array) for name, array in FEEDS.items()}
    assert_close(lookup.run(None, feeds)[0], EXPECTED)


@pytest.mark.parametrize(
    ("names", "changes", "message"),
    [
        (None, {"idz": 1}, "no input 'idz'; it has 'ids', 'shift'"),
        (None, {"shift": None}, r"no value was given for input 'shift' \(float32 \[4\]\)"),
        (None, {"ids": np.arange(3)}, r"'ids' must be int64 \[batch, tokens\], got int64 \[3\]"),
        (None, {"shift": normal(5)}, r"must be float32 \[4\], got float32 \[5\]"),
        (None, {"shift": np.zeros(4)}, r"must be float32 \[4\], got float64 \[4\]"),
        (None, {"ids": [[0.5]]}, r"must be int64 \[batch, tokens\], got float64"),
        (None, {"ids": [[1], [2, 3]]}, "'ids' is not an array"),
        (
            None,
            {"ids": np.array([[3, 10]])},
            r"node 'lookup': an index is out of range .* \[10, 4\]",
        ),
        (None, {"ids": np.array([[1, 1, 1], [1, -11, 1]])}, "node 'lookup': an index is out of"),
        (None, {"ids": np.array([[2**32 + 1]])}, "node 'lookup': an index is out of range"),
        (["w"], {}, "no output 'w'; it has 'y', 'z'"),
        ("y", {}, "must be a list or None"),
    ],
)
def test_bad_input_is_named_and_the_session_works_afterwards(lookup, names, changes, message):
    feeds = {name: array for name, array in (FEEDS | changes).items() if array is not None}
    with pytest.raises(pumice.InputError, match=message):
        lookup.run(names, feeds)
    assert_close(lookup.run(None, FEEDS)[0], EXPECTED)


@pytest.mark.parametrize("profile", ["cpu", "subgroup"])
def test_outputs_that_need_no_kernel(profile):
    text = """(float[n,2] x)
    => (float[n,2] same, int64[2] shape, float[10,4] fixed, float[0,2] none) {
        same = Identity(x)  shape = Shape(x)  fixed = Neg(table)  none = Slice(x, zero, zero)
    }"""
    loaded = session(model(text, table=TABLE, zero=[0]), profile)
    for rows in (3, 5):
        x = normal(rows, 2)
        results = loaded.run(None, {"x": x})
        for result, expected in zip(results, (x, [rows, 2], -TABLE, x[:0]), strict=True):
            assert_close(result, expected)
            result[...] = 0
        assert x.all()


def test_calls_from_many_threads(lookup):
    def call(seed):
        ids = np.random.default_rng(seed).integers(0, 10, (2 + seed % 3, 2 + seed % 5))
        assert_close(lookup.run(["y"], FEEDS | {"ids": ids})[0], TABLE[ids] + FEEDS["shift"])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, range(120)))


def test_stats_count_the_work_and_memory_returns_with_the_session():
    collect_garbage()
    held = pumice.stats()["device_bytes"]
    loaded = pumice.InferenceSession(LOOKUP, device=devices.gpu_id())
    loaded.run(None, FEEDS)
    work = counted(lambda: loaded.run(None, FEEDS))  # noqa: F821
    assert (work["dispatches"], work["kernels_compiled"], work["device_bytes"]) == (1, 0, 0)
    assert (work["bytes_uploaded"], work["bytes_downloaded"]) == (48 + 16, 2 * EXPECTED.nbytes)
    assert pumice.stats()["device_bytes"] > held
    del loaded
    collect_garbage()
    assert pumice.stats()["device_bytes"] == held


def load(source, **options):
    return pumice.InferenceSession(source, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (LOOKUP[: len(LOOKUP) // 2], "not an ONNX model, or is truncated"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(60), "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "html", "zip", "lfs"],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    (path := tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(pumice.ModelError, match=f"model.onnx .*{message}"):
        load(path)


def test_no_prefix_of_a_model_loads():
    for length in range(len(LOOKUP)):
        with pytest.raises(pumice.Error):
            load(LOOKUP[:length])


def test_a_missing_file_a_folder_and_bad_options(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.onnx' does not exist"):
        load(tmp_path / "nothing.onnx")
    with pytest.raises(pumice.ModelError, match="directory"):
        load(tmp_path)
    with pytest.raises(pumice.InputError, match="precision must be one of"):
        load(LOOKUP, precision="best")
    with pytest.raises(pumice.DeviceError, match=r"no device 'cuda:7'; this machine has .*'cpu'"):
        load(LOOKUP, device="cuda:7")


def test_all_unsupported_operators_are_named_at_load():
    body = "[a] p = com.example.Warp(x)  [b] q = Frobnicate(p)  [c] r = Frobnicate(q)  y = Relu(r)"
    message = r"needs 2 operators .*: com.example.Warp \(node 'a'\), Frobnicate \(node 'b'\)$"
    with pytest.raises(pumice.UnsupportedError, match=message):
        load(model(f"(float[1] x) => (float[1] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Relu(b)  b = Relu(a)  y = Add(a, x)", "is part of a cycle"),
        ("y = Add(x, ghost)", "reads 'ghost', which nothing defines"),
        ("a = Relu(x)", "nothing computes the output 'y'"),
        ("y = Relu(x)  y = Neg(x)", "defines 'y' a second time"),
        ("y = Relu<slope=2>(x)", "Relu node 'y' has the wrong inputs or attributes"),
        ("y = Add(x)", "Add node 'y' has the wrong inputs or attributes"),
    ],
)
def test_a_malformed_graph(body, message):
    with pytest.raises(pumice.ModelError, match=message):
        load(model(f"(float[1] x) => (float[1] y) {{ {body} }}"))


def test_unsorted_nodes_open_sizes_and_unused_domains_load():
    proto = onnx.load_from_string(
        model("(float[2,2] x) => (float[2,2] y) { y = Neg(a)  a = Relu(x) }")
    )
    first, second = proto.graph.input[0].type.tensor_type.shape.dim
    first.dim_value, second.dim_param = -1, "?"
    proto.opset_import.add(domain="com.example", version=3)
    x = normal(3, 5)
    assert_close(*load(proto.SerializeToString()).run(None, {"x": x}), -np.maximum(x, 0))


def test_external_weights(tmp_path):
    store, folder = tmp_path / "store", tmp_path / "snapshot"
    store.mkdir(), folder.mkdir()
    onnx.save(
        onnx.load_from_string(LOOKUP),
        store / "m.onnx",
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    (folder / "m.onnx").symlink_to(store / "m.onnx")
    with pytest.raises(FileNotFoundError, match=r"weights are in .*w\.bin"):
        load(folder / "m.onnx")
    (folder / "w.bin").symlink_to(store / "w.bin")
    assert_close(load(folder / "m.onnx").run(None, FEEDS)[0], EXPECTED)

    data = (store / "m.onnx").read_bytes()
    with pytest.raises(pumice.ModelError, match="load the model by its path"):
        load(data)
    (folder / "escape.onnx").write_bytes(data.replace(b"w.bin", b"../wb"))
    with pytest.raises(pumice.ModelError, match="outside the model's folder"):
        load(folder / "escape.onnx")
    (store / "w.bin").write_bytes(bytes(10))
    with pytest.raises(pumice.ModelError, match=r"'table' is not a float32\[10, 4\].*too short"):
        load(folder / "m.onnx")


def test_an_output_that_is_added_by_name_alone():
    proto = onnx.load_from_string(model("(float[2] x) => (float[2] y) { t = Neg(x) y = Abs(t) }"))
    proto.graph.output.add(name="t")
    loaded = session(proto.SerializeToString(), "cpu")
    assert (loaded.get_outputs()[1].type, loaded.get_outputs()[1].shape) == ("tensor(float)", [2])
    assert loaded.run(["t"], {"x": [1.0, -2.0]})[0].tolist() == [-1, 2]


def test_sequences_are_lists_and_an_optional_may_be_left_out():
    text = """(seq(float[n]) xs, optional(float[2]) extra) => (seq(float[n]) ys, bool has) {
        has = OptionalHasElement(extra)
        ys = SequenceErase(xs)
    }"""
    loaded, peer = session(model(text), "cpu"), onnxruntime.InferenceSession(model(text))
    assert [x.type for x in loaded.get_inputs()] == [x.type for x in peer.get_inputs()]
    (kept,), has = loaded.run(None, {"xs": [normal(3), normal(5)]})
    assert np.array_equal(kept, normal(3)) and not has
    assert loaded.run(None, {"xs": [normal(3)], "extra": normal(2)}) == [[], True]
    with pytest.raises(pumice.InputError, match="'xs' must be a list of float32"):
        loaded.run(None, {"xs": normal(3)})


def test_a_model_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, model("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    os.close(writer)
    loaded = pumice.InferenceSession(f"/dev/fd/{reader}", device="cpu")
    os.close(reader)
    assert loaded.run(None, {"x": [1, -2]})[0].tolist() == [-1, 2]
