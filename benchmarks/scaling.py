"""Time and memory from loading a model to its first result, or to its refusal at a limit.

Each figure is of a new process. Its time is the processor's, since other work does not disturb it.
"""

import importlib
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks import workers
from benchmarks.cells import checked, row
from pumice import Error, InferenceSession
from tests.support import oversized

WIDTH = 16
TOLERANCE = 1e-4
_DEFERRED = "compiling", "translate", "loading.loader", "loading.parsing"
"""A session imports these when it needs them, which is no part of a model's cost."""
_FULL_SIZE = 4096
_LAYER = 1024  # wide, and so of 4 MiB


class _Builder:
    """Makes a model, and works out its results meanwhile."""

    def __init__(self, width=WIDTH):
        self._random = np.random.default_rng(0)
        self.nodes, self._weights = [], []
        self.values = {"x": self._random.standard_normal((2, width), np.float32)}

    def weight(self, *shape):
        name = f"w{len(self._weights)}"
        self.values[name] = (self._random.random(shape, np.float32) - 0.5) * 3 / shape[0] ** 0.5
        self._weights.append(numpy_helper.from_array(self.values[name], name))
        return name

    def node(self, operator, *inputs):
        function = {"Add": np.add, "Mul": np.multiply, "MatMul": np.matmul, "Tanh": np.tanh}.get(
            operator, lambda *parts: sum(parts)
        )
        name = f"v{len(self.nodes)}"
        self.values[name] = function(*(self.values[x] for x in inputs))
        self.nodes.append(helper.make_node(operator, inputs, [name]))
        return name

    def save(self, path, outputs, is_external):
        """Returns the input and the expected results."""
        ports = (
            [helper.make_tensor_value_info(x, TensorProto.FLOAT, self.values[x].shape) for x in xs]
            for xs in (["x"], outputs)
        )
        model = helper.make_model(helper.make_graph(self.nodes, "scaling", *ports, self._weights))
        onnx.save(model, path, save_as_external_data=is_external, location="weights")
        return self.values["x"], [self.values[name] for name in outputs]


def _chain(model, nodes):
    x = "x"
    while len(model.nodes) < nodes:
        x = model.node("Tanh", model.node("Add", x, model.weight(WIDTH)))
    return [x]


def _residual(model, nodes):
    x = "x"
    while len(model.nodes) < nodes:
        inner = model.node("Add", model.node("MatMul", x, model.weight(WIDTH, WIDTH)), "x")
        x = model.node("Tanh", model.node("Add", model.node("Mul", x, model.weight(WIDTH)), inner))
    return [x]


def _branches(model, nodes):
    return [
        model.node("Tanh", model.node("MatMul", "x", model.weight(WIDTH, WIDTH)))
        for _ in range(nodes // 2)
    ]


def _fan(model, nodes):
    return [model.node("Sum", *_branches(model, nodes))]


def _layers(model, megabytes):
    x = "x"
    for _ in range(max(1, megabytes * 10**6 // (4 * _LAYER**2))):
        x = model.node("Tanh", model.node("MatMul", x, model.weight(_LAYER, _LAYER)))
    return [x]


CASES = {
    "a chain": (_chain, WIDTH, False),
    "residual blocks": (_residual, WIDTH, False),
    "a fan out and in": (_fan, WIDTH, False),
    "many outputs": (_branches, WIDTH, False),
    "weights in the file": (_layers, _LAYER, False),
    "external weights": (_layers, _LAYER, True),
}


def _memory(field):
    """In bytes. `getrusage` would give the peak of the parent, if that is higher."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def _process(device, path, feeds):
    os.environ["PUMICE_CACHE_DIR"] = tempfile.mkdtemp(dir=path.parent)
    for module in _DEFERRED:
        importlib.import_module(f"pumice.onnx.{module}")
    before, start = _memory("VmRSS"), time.process_time()
    try:
        outcome = InferenceSession(path, device=device).run(None, feeds)
    except Error as error:
        outcome = error
    yield time.process_time() - start, (_memory("VmHWM") - before) / 1e6, outcome


def _first_call(device, path, feeds):
    """Seconds, megabytes, and the results or the error."""
    with workers.started([(_process, device, path, feeds)]) as (worker,):
        return worker.next()


def _saved(path, case, size):
    build, width, is_external = CASES[case]
    model = _Builder(width)
    return model.save(path, build(model, size), is_external)


def _measure(device, case, size):
    with tempfile.TemporaryDirectory() as folder:
        x, expected = _saved(path := Path(folder, "model.onnx"), case, size)
        seconds, memory, outcome = _first_call(device, path, {"x": x})
    if isinstance(outcome, Error):
        raise outcome
    checked(outcome, expected, TOLERANCE)
    return seconds, memory


def _cells(device, case, small):
    seconds, memory = zip(*(_measure(device, case, n) for n in (small, 10 * small)), strict=True)
    return (
        "{:.2f} s, {:.2f} s".format(*seconds),
        f"{seconds[1] / seconds[0]:.1f}",
        "{:.0f} MB, {:.0f} MB".format(*memory),
        f"{memory[1] / memory[0]:.1f}",
    )


def _refusal(device, case):
    make, words = oversized.CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(make())
        seconds, memory, outcome = _first_call(device, path, oversized.FEEDS)
    if not isinstance(outcome, Error) or not re.search(words, str(outcome)):
        raise ValueError(f"it should be refused with {words!r}, but gave {outcome!r}")
    return f"{seconds:.2f} s", f"{memory:.0f} MB"


def run(options):
    yield
    yield "model", "time", "ratio", "peak memory", "ratio"
    for case, (build, _, _) in CASES.items():
        full, unit = (100, "MB") if build is _layers else (2000, "nodes")
        small = max(1, full * options.size // _FULL_SIZE)
        for device in ("cpu", options.device):
            name = f"{case}, {small:,} and {10 * small:,} {unit}, {device}"
            yield row(name, _cells, device, case, small)
    yield None
    yield "refused for", "time", "peak memory"
    for case in oversized.CASES:
        yield row(case, _refusal, options.device, case)
