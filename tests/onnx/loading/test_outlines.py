"""A session with stored plans does not parse its model, and behaves as if it had."""

import pickle
import subprocess
import sys
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import pytest

import pumice
import pumice.array as xp
from pumice.core import dtypes
from pumice.onnx import caching, contents, registry
from pumice.onnx.descriptions import type_name
from pumice.onnx.loading import parsing
from tests.support import devices
from tests.support.running import (
    assert_close,
    counted,
    model,
    normal,
    reference,
    session,
    traces,
)

LAYERS = """(float[n,96] x) => (float[n,96] y, float[n,96] z) {
    m = MatMul(x, w)  a = Add(m, bias)  y = Tanh(a)  z = MatMul(y, v) }"""
FEED = {"x": normal(5, 96)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "_LEAST_NODES", 0)
    monkeypatch.setattr(contents, "_LEAST_MAPPED", 0)
    return tmp_path / "cache" / "outlines"


@pytest.fixture
def parses():
    with mock.patch.object(parsing, "parse", wraps=parsing.parse) as spy:
        yield spy


def layers(seed=0):
    w, v = normal(96, 96, seed=seed) / 9, normal(96, 96, seed=7) / 9
    v[0] = w[0]  # they begin alike
    return model(LAYERS, w=w, v=v, bias=normal(96, seed=seed))


def saved(folder, source, *, external=False):
    (folder / "weights").unlink(missing_ok=True)
    where = {"save_as_external_data": external, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load_from_string(source), path := folder / "model.onnx", **where)
    return path


def check(loaded, source, names=("y", "z")):
    expected = dict(zip(("y", "z"), reference(source, FEED), strict=True))
    for name, result in zip(names, loaded.run(names, FEED), strict=True):
        assert_close(result, expected[name], 1e-4)


def warm(given, profile="gpu"):
    session(given, "gpu").run(None, FEED)
    return session(given, profile)


def test_a_warm_start_imports_neither_onnx_nor_the_operators(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(
        model(
            f"""(float[n,96] x) => (float[n,96] y) {{ t0 = MatMul(x, w)
            {" ".join(f"t{n + 1} = Neg(t{n})" for n in range(60))}  y = Softmax(t60) }}""",
            w=normal(96, 96),
        )
    )
    script = f"""if True:
        import sys, numpy as np, pumice, pumice.onnxruntime
        pumice.InferenceSession
        print(*sys.modules)
        session = pumice.InferenceSession({str(path)!r}, device={devices.id_of("vulkan")!r})
        session.get_inputs(), session.get_modelmeta()
        print(session.run(None, {{"x": np.ones((3, 96), "f4")}})[0].tobytes().hex())
        print(*sys.modules)
    """
    cold, (early, result, late) = (
        subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
        for _ in range(2)
    )
    heavy = {"onnx", "google.protobuf", "pumice.onnx.operators", "pumice.onnx.translate"}
    assert result == cold[1] and heavy <= set(cold[2].split())
    assert not {*heavy, "pumice.array", "pumice.runtime.webgpu.device"} & set(late.split())
    assert not {"pumice.graph", "pumice.lang"} & set(early.split())  # the driver starts first


@pytest.mark.parametrize("form", ["bytes", "path", "external"])
def test_it_is_parsed_only_to_be_traced(tmp_path, parses, form):
    source = layers()
    given = source if form == "bytes" else saved(tmp_path, source, external=form == "external")
    check(first := session(given, "gpu"), source)
    check(second := session(given, "gpu"), source)
    for question in ("get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta"):
        assert getattr(second, question)() == getattr(first, question)()
    assert parses.call_count == 1
    work = counted(lambda: check(second, source, ["z"]))
    assert parses.call_count == 2 and work["bytes_uploaded"] < 96 * 96 * 4  # no weight again
    with traces() as count:
        check(session(given, "gpu"), source, ["z"])
    assert (parses.call_count, count.call_count) == (2, 0)


def test_weights_in_nodes_and_subgraphs_are_found(parses):
    numbers = ", ".join(map(str, normal(96 * 96) / 9))
    source = model(
        f"""(float[n,96] x) => (float[n,96] y, float[n,96] z) {{
        y = Neg(x)
        z = If(yes) <
            then_branch = a () => (float[n,96] t) {{
                w = Constant<value = float[96,96] {{{numbers}}}>()  t = MatMul(x, w) }},
            else_branch = b () => (float[n,96] e) {{ e = Abs(x) }}> }}""",
        yes=True,
    )
    check(warm(source), source)
    assert parses.call_count == 1


def test_a_weight_that_must_be_decoded_leaves_no_outline(parses):
    text = """(float[n,96] x) => (float[n,96] y, float[n,96] z) {
        w = DequantizeLinear(q, scale)  y = MatMul(x, w)  z = Neg(y) }"""
    packed = (normal(96, 96) * 2).clip(-7, 7).astype(np.int8).astype(ml_dtypes.int4)
    source = model(text, q=packed, scale=np.float32(0.1))
    with traces() as count:
        (y, _) = warm(source).run(None, FEED)
    assert_close(y, FEED["x"] @ packed.astype(np.float32) * 0.1, 1e-4)
    assert (parses.call_count, count.call_count) == (2, 1)


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_noticed(tmp_path, external):
    warm(saved(tmp_path, layers(), external=external))
    check(session(saved(tmp_path, layers(1), external=external), "gpu"), layers(1))


def test_the_file_may_change_once_it_is_open(tmp_path):
    loaded = warm(path := saved(tmp_path, layers()))
    path.write_bytes(layers(1))
    check(loaded, layers(), ["z"])
    with pytest.raises(pumice.ModelError, match="no longer the file"):
        pickle.dumps(loaded)


def test_bad_external_weights_still_fail_at_construction(tmp_path):
    loaded = warm(path := saved(tmp_path, layers(), external=True))
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(pumice.ModelError, match="has changed"):
        loaded.run(["z"], FEED)
    with pytest.raises(pumice.ModelError, match=r"model\.onnx: the data of tensor .* is too short"):
        session(path, "gpu")
    (tmp_path / "weights").unlink()
    with pytest.raises(pumice.MissingFileError, match="which is missing"):
        session(path, "gpu")


def test_a_damaged_entry_is_replaced(folder, parses):
    warm(layers())
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes().replace(b"96", b"48"))
    check(warm(layers()), layers())
    assert parses.call_count == 2


def test_a_users_operator_counts_only_for_later_sessions(monkeypatch):
    earlier = warm(layers())
    monkeypatch.setitem(registry.HANDLERS, "Tanh", [*registry.HANDLERS["Tanh"]])
    pumice.onnx.operator("Tanh")(lambda x: x * 0)
    check(earlier, layers(), ["y"])
    assert not session(layers(), "gpu").run(None, FEED)[0].any()


def test_it_serves_the_cpu_and_arrays(device):
    check(warm(layers(), "cpu"), layers())
    loaded = warm(layers())
    y = pumice.jit(lambda x: loaded.run(["y"], {"x": x})[0])(xp.asarray(FEED["x"]))
    assert_close(np.asarray(y), reference(layers(), FEED)[0], 1e-4)


@pytest.mark.parametrize("dtype", dtypes.BY_NAME.values(), ids=str)
def test_types_are_spelled_as_in_onnx(dtype):
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
    assert type_name(dtype) == f"tensor({name.lower()})"


def test_the_same_file_in_another_folder_takes_the_weights_there(tmp_path):
    paths = []
    for seed in range(2):
        (place := tmp_path / str(seed)).mkdir()
        paths.append(saved(place, layers(seed), external=True))
    assert paths[0].read_bytes() == paths[1].read_bytes()
    warm(paths[0])
    check(loaded := session(paths[1], "gpu"), layers(1))
    check(pickle.loads(pickle.dumps(loaded)), layers(1))
