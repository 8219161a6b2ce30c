"""A later session takes its traces and plans from the disk, and never stale ones."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import pumice
from pumice.execution.executor import planning
from pumice.onnx import caching, registry
from pumice.onnx.loading import outlines
from tests.support import devices
from tests.support.running import assert_close, model, normal, reference, session, traces

LAYERS = """(float[n,96] x, int64[k] i) => (float[?,96] y, float[n,96] b) {
    m = MatMul(x, w)  a = Add(m, bias)  s = Softmax(a)  b = MatMul(s, v)  y = Gather(b, i) }"""
FORKS = """(float[n] x) => (float[?] y) {
    a = Tanh(x)  b = Mul(a, a)  s = ReduceSum<keepdims = 0>(x)  is_positive = Greater(s, zero)
    y = If(is_positive) <
        then_branch = yes () => (float[?] t) { c = Greater(a, zero)  t = Compress(b, c) },
        else_branch = no () => (float[?] e) { e = Add(a, b) }> }"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(caching, "_LEAST_NODES", 0)
    return tmp_path / "cache" / "plans"


def layers(seed=0, shift=0):
    weights = {"w": normal(96, 96, seed=seed) / 9, "v": normal(96, 96, seed=7)}
    return model(LAYERS, bias=normal(96) * (1 + shift), **weights)


def traced(source, rows=5, profile="gpu", **options):
    """Whether a new session has to trace. Its results are checked."""
    feed = {"x": normal(rows, 96), "i": np.array([1, 0, -1])}
    with (
        traces() as count,
        mock.patch.object(planning, "lowered", wraps=planning.lowered) as planned,
    ):
        results = session(source, profile, **options).run(None, feed)
    for pair in zip(results, reference(source, feed), strict=True):
        assert_close(*pair, 1e-4)
    assert count.call_count == planned.call_count
    return count.call_count > 0


def test_a_second_session_neither_traces_nor_plans(folder):
    assert [traced(layers(), rows) for rows in (5, 5, 70)] == [True, False, False]
    (entry,) = folder.iterdir()
    assert entry.stat().st_size < 96 * 96 * 4 / 2  # it has no copy of a weight
    with pytest.raises(IndexError, match=r"Gather node 'y'.* \[5, 96\]"):
        session(layers(), "gpu").run(None, {"x": normal(5, 96), "i": np.array([0, 5])})


def test_all_that_a_plan_depends_on_is_in_its_key(monkeypatch):
    assert traced(layers()) and not traced(layers())
    assert traced(layers(seed=1)) and traced(layers(shift=1))
    assert traced(layers(), precision="exact") and traced(layers(), optimize=False)
    assert traced(layers(), profile="small")
    monkeypatch.setattr(outlines, "SOURCE", "another release")
    assert traced(layers())


def test_external_weights_are_in_the_key(tmp_path):
    for seed, is_new in ((0, True), (0, False), (1, True)):
        source = onnx.load_from_string(layers(shift=seed))
        (tmp_path / "weights").unlink(missing_ok=True)
        where = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(source, path := tmp_path / "model.onnx", **where)
        assert traced(str(path)) == is_new


def test_a_damaged_entry_costs_only_time(folder):
    traced(layers())
    (entry,) = folder.iterdir()
    for damaged in (entry.read_bytes().replace(b'"add"', b'"xor"'), entry.read_bytes()[:99]):
        entry.write_bytes(damaged)
        assert traced(layers()) and not traced(layers())


@pytest.mark.parametrize(("name", "node"), [("Tanh", "Neg"), ("example.Twice", "example.Twice")])
def test_a_model_that_may_reach_a_users_operator_is_not_stored(folder, monkeypatch, name, node):
    monkeypatch.setitem(registry.HANDLERS, name, [])
    pumice.onnx.operator(name)(lambda x: x * 2)
    head = '<ir_version: 10, opset_import: ["" : 21, "example" : 1]>'
    text = f"{head} graph (float[n] x) => (float[n] y) {{ y = {node}(x) }}"
    session(onnx.parser.parse_model(text).SerializeToString(), "gpu").run(None, {"x": normal(9)})
    assert not folder.exists()


def test_another_process_adds_a_branch_to_a_stored_trace(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(source := model(FORKS, zero=np.float32(0)))
    script = f"""if True:
        import numpy as np, pumice, pumice.onnx.caching
        pumice.onnx.caching._LEAST_NODES = 0
        session = pumice.InferenceSession({str(path)!r}, device={devices.id_of("vulkan")!r})
        session.run(None, {{"x": np.ones(9, "f4")}})
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    for expected in (1, 0):
        loaded = pumice.InferenceSession(path, device=devices.id_of("vulkan"))
        with traces() as count:
            for feed in ({"x": normal(30) + 1}, {"x": normal(20) - 1}):
                assert_close(*loaded.run(None, feed), *reference(source, feed))
        assert count.call_count == expected
