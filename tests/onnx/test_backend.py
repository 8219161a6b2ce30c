"""ONNX's standard backend interface."""

import unittest
import warnings

import numpy as np
import onnx
import onnx.backend.test
import pytest
from onnx.helper import make_node

import pumice
from pumice.onnx import backend
from tests.support import devices
from tests.support.running import assert_close, counted, model, normal

A, B = normal(3, 4), normal(4)
MODEL = onnx.load_from_string(
    model("(float[n,4] a, float[4] b) => (float[n,4] y) { y = Sub(a, b) }")
)


@pytest.fixture(autouse=True)
def on_cpu(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")


def test_onnx_s_own_executor(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", devices.gpu_id())
    with warnings.catch_warnings(action="ignore"):
        executor = onnx.backend.test.BackendTest(backend, __name__, {"test_relu": {"rtol": 1e-6}})
    tests, result = executor.tests, unittest.TestResult()
    names = ["test_relu_cpu", "test_add_bcast_cuda", "test_sign_model_cpu"]
    work = counted(lambda: unittest.TestSuite(map(tests, names)).run(result))
    assert (result.errors, result.failures, result.skipped) == ([], [], [])
    assert result.testsRun == work["dispatches"] == 3


def test_inputs_by_position_or_name():
    prepared = backend.prepare(MODEL, precision="exact")
    assert_close(prepared.run([A, B])[0], A - B)
    assert_close(prepared.run({"b": B, "a": A})["y"], A - B)
    assert_close(backend.run_model(MODEL, (A, B), devices.gpu_id()).y, A - B)
    with pytest.raises(pumice.InputError, match="1 were given"):
        prepared.run(A)


def test_run_node():
    assert_close(backend.run_node(make_node("Mul", ["a", "a"], ["y"]), [A, A])[0], A * A)
    clip = make_node("Clip", ["a", "", "most"], ["y"])
    assert_close(backend.run_node(clip, [A, np.float32(0)])[0], np.minimum(A, 0))
    assert_close(backend.run_node(make_node("Less", ["a", "b"], ["y"]), [A, B])[0], A < B)
    old = make_node("Unsqueeze", ["a"], ["y"], axes=[0])
    assert_close(backend.run_node(old, [A], opset_version=11)[0], A[None])
    info = [(np.dtype(np.float32), (3, 4))]
    assert_close(backend.run_node(make_node("Neg", ["a"], ["y"]), A, outputs_info=info)[0], -A)
    with pytest.raises(pumice.UnsupportedError, match="Unknown"):
        backend.run_node(make_node("Unknown", ["a"], ["y"], domain="com.example"), [A])


def test_what_is_supported():
    names = ["CPU", "cpu", devices.gpu_id(), "CUDA:0", "vulkan:99", "TPU"]
    assert [*map(backend.supports_device, names)] == [True] * 3 + [False] * 3
    assert backend.is_compatible(MODEL) and not backend.is_compatible(MODEL, "TPU")
    assert not backend.is_compatible(model("(float x) => (float y) { y = com.example.No(x) }"))
