"""Runs graphs and ONNX models on a profile of the device, and compares results."""

import gc
import threading
from contextlib import contextmanager
from unittest import mock

import numpy as np
import onnx
import onnxruntime

import pumice
from pumice.compiler.options import Options
from pumice.execution import CompiledFunction, Parameter, executor
from pumice.execution.trace.tracing import Trace
from pumice.runtime import background, discovery
from tests.support import devices, processors

TOLERANCES = {"float64": 1e-12, "float32": 3e-6, "float16": 1e-3, "bfloat16": 6e-3}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def assert_close(result, expected, tolerance=None):
    """By relative L2 norm. Integers must be equal, and so must the places of NaN and infinities."""
    expected = np.asarray(expected)
    assert result.shape == expected.shape
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    tolerance = tolerance or TOLERANCES[result.dtype.name]
    result, expected = result.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    error, norm = (
        np.linalg.norm(result[finite] - expected[finite]),
        np.linalg.norm(expected[finite]),
    )
    assert error <= tolerance * norm, f"the relative error is {error / (norm or 1):.1e}"


class Compiled:
    """A Python function of `Value`s. With `symbolic`, no size of its inputs is fixed."""

    def __init__(self, python, profile, *, symbolic=False, features=None, **options):
        self._python, self._symbolic, self._options = python, symbolic, Options(**options)
        self.device = devices.device(profile, **features or {})
        self._profile, self._function, self.traces = profile, None, 0

    def _build(self, _, values):
        self.traces += 1
        results = self._python(*values)
        return list(results) if isinstance(results, list | tuple) else [results]

    def function(self, arrays):
        if self._function is None:
            shapes = [(None,) * x.ndim if self._symbolic else x.shape for x in arrays]
            parameters = [Parameter("x", x.dtype, s) for x, s in zip(arrays, shapes, strict=True)]
            with processors.on(self._profile):
                own = executor(self.device, self._options)
            self._function = CompiledFunction(self._build, parameters, own)
        return self._function

    def __call__(self, *arrays):
        results = self.function(arrays)((), arrays)
        return results[0] if len(results) == 1 else results

    def report(self, *arrays):
        return self.function(arrays).report((), arrays)

    def kernels(self, *arrays):
        return [operation.kernel for operation in self.report(*arrays).operations]


def variants_of(template, compiled, arrays):
    """Those of the last `template` that `compiled` needs."""
    with mock.patch.object(template, "options", autospec=True, side_effect=template.options) as spy:
        compiled.report(*arrays)
    return spy.call_args.args[0].variants(compiled.device.features)


def model(text, opset=21, **weights):
    """A model in ONNX's text form, `(inputs) => (outputs) { nodes }`, as bytes."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> graph {text}')
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return proto.SerializeToString()


def session(source, profile, **options):
    name = "cpu" if profile in processors.PROCESSORS else devices.gpu_id(profile)
    with (
        processors.on(profile),
        mock.patch.object(discovery, "open_device", return_value=devices.device(profile)),
    ):
        return pumice.InferenceSession(source, device=name, **options)


def collect_garbage():
    """Python skips a collection while another thread is in one."""
    background.settle()
    gc.collect()


def wait_for_dead_sessions():
    """One that was recorded empties the arrays' caches, on a thread, when it is collected."""
    collect_garbage()
    for thread in threading.enumerate():
        if thread.name == "pumice-forget":
            thread.join()


def reference(source, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    peer = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return peer.run(None, feeds)


@contextmanager
def measured():
    """Gives a dict that afterwards holds what was added to `pumice.stats()` meanwhile."""
    background.settle()
    before, changes = pumice.stats(), {}
    try:
        yield changes
    finally:
        changes.update((name, total - before[name]) for name, total in pumice.stats().items())


def counted(action):
    with measured() as changes:
        action()
    return changes


def traces():
    """A context whose `call_count` says how many traces were made within it."""
    return mock.patch.object(Trace, "run", autospec=True, side_effect=Trace.run)
