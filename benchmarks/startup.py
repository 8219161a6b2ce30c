"""What a new process pays: the time to its first result, and memory."""

import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks import contestants, inputs, sessions, workers
from benchmarks.cells import FAILED, attempt, checked, figure, row
from benchmarks.networks import TOLERANCES, exported
from benchmarks.timing import median_seconds
from pumice import InferenceSession

SPEECH_TOLERANCE = 1e-3
NO_DRIVER_CACHE = {
    "__GL_SHADER_DISK_CACHE": "0",
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
}
# A whole program, since a worker has imported both runtimes before it can start a clock.
_PROGRAM = """
import pickle, sys, time
path = sys.argv[1]
{}
(result,) = session.run(None, pickle.load(sys.stdin.buffer))
pickle.dump((time.time(), time.process_time(), result), sys.stdout.buffer)
"""
_OURS = "import pumice; session = pumice.InferenceSession(path, device={!r})"
_THEIRS = """import onnxruntime as ort
options = ort.SessionOptions()
{}
session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])"""
_SAVING = "options.log_severity_level, options.optimized_model_filepath = 3, {!r}"
_AS_IT_IS = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL"


def _process(device, path, feeds, variables, goes_on):
    """With no `device`, the WebGPU provider runs. The clock counts opening the GPU, not imports."""
    os.environ.update(variables)
    for module in () if device else ("onnxruntime", "onnxruntime_ep_webgpu"):
        importlib.import_module(module)
    start = time.perf_counter()
    if device:
        session = InferenceSession(path, device=device)
    else:
        session = contestants.webgpu_session(path, feeds)
    (result,) = session.run(None, feeds)
    seconds = time.perf_counter() - start
    if goes_on:
        seconds = median_seconds(lambda: session.run(None, feeds), 0.5)
        (result,) = session.run(None, feeds)
    yield seconds, psutil.Process().memory_info().rss, result


def _measure(device, path, feeds, expected, variables, goes_on=False):
    with workers.started([(_process, device, path, feeds, variables, goes_on)]) as (worker,):
        seconds, memory, result = worker.next(patience=120)
    checked(result, expected, TOLERANCES["float32"])
    return seconds, memory


def cold_seconds(device, path, feeds, expected, tolerance, patience):
    """From loading to the first result, with Pumice's cache and the driver's both empty."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"PUMICE_CACHE_DIR": cache} | NO_DRIVER_CACHE
        with workers.started([(_process, device, path, feeds, variables, False)]) as (worker,):
            seconds, _, result = worker.next(patience)
    checked(result, expected, tolerance)
    return seconds


def _first_results(*arguments):
    """The run after the cold one may have to fill the driver's cache, so the best counts."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"PUMICE_CACHE_DIR": cache}
        cold, _ = _measure(*arguments, variables | NO_DRIVER_CACHE)
        warm, _ = min(_measure(*arguments, variables) for _ in range(3))
    return f"{figure(cold)} s", f"{figure(warm)} s"


def _steady(*arguments):
    seconds, memory = _measure(*arguments, {}, True)
    return f"{seconds * 1e6:.0f} µs", f"{memory / 2**20:.0f} MiB"


def _rows(names, cells, device, path, feeds):
    arguments = path, feeds, sessions.reference(path).run(None, feeds)[0]
    ours = attempt(f"Pumice on {path}", cells, device, *arguments, otherwise=[FAILED] * 2)
    theirs = attempt(f"WebGPU on {path}", cells, None, *arguments, otherwise=["-"] * 2)
    return zip(names, ours, theirs, strict=True)


def _with_imports(device, path, feeds, tolerance):
    """onnxruntime's best has its optimiser off, on the model or on an optimised copy."""

    def once(opening, path):
        command, start = [sys.executable, "-c", _PROGRAM.format(opening), path], time.time()
        output = subprocess.check_output(command, input=pickle.dumps(feeds), env=variables)
        end, processor, result = pickle.loads(output)
        checked(result, expected, tolerance)
        return end - start, processor

    def warm(*arguments):
        return min(once(*arguments) for _ in range(4))

    expected = sessions.reference(path).run(None, feeds)[0]
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    ours, usual = warm(_OURS.format(device), path), warm(_THEIRS.format(""), path)
    with tempfile.TemporaryDirectory() as folder:
        once(_THEIRS.format(_SAVING.format(saved := str(Path(folder, "saved.onnx")))), path)
        best = min(usual, *(warm(_THEIRS.format(_AS_IT_IS), x) for x in (path, saved)))
    times = (f"{figure(wall)} ({figure(processor)})" for wall, processor in (ours, usual, best))
    return *times, figure(ours[0] / usual[0]), figure(ours[0] / best[0])


def run(options):
    yield
    yield "a new process", "Pumice", "WebGPU"
    names = [f"resnet50, from loading to the first result, {x} caches" for x in ("empty", "warm")]
    path, feeds = (
        exported(options.folder, "resnet50", "float32"),
        inputs.feeds("resnet50", "float32", 1),
    )
    yield from _rows(names, _first_results, options.device, path, feeds)
    if options.mnist:
        names = "mnist-12, a call", "mnist-12, resident host memory"
        feeds = {"Input3": np.random.default_rng(0).random((1, 1, 28, 28), np.float32)}
        yield from _rows(names, _steady, options.device, str(options.mnist), feeds)
    yield None
    titles = "Pumice", "onnxruntime on the CPU", "at its best", "/ onnxruntime", "/ its best"
    yield "with imports and warm caches, s (the processor's)", *titles
    path, feeds = (
        exported(options.folder, "minilm", "float32"),
        inputs.feeds("minilm", "float32", 1),
    )
    yield row("minilm", _with_imports, options.device, path, feeds, TOLERANCES["float32"])
    if options.voice:
        case = str(options.voice), inputs.sentence(40), SPEECH_TOLERANCE
        yield row("piper", _with_imports, options.device, *case)
