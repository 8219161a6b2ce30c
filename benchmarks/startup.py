"""What a new process pays: the time to its first result, and memory. Imports are not timed."""

import importlib
import os
import tempfile
import time

import numpy as np
import psutil

from benchmarks import contestants, inputs, sessions, workers
from benchmarks.cells import FAILED, attempt, checked, figure
from benchmarks.networks import TOLERANCES, exported
from benchmarks.timing import median_seconds
from pumice import InferenceSession

NO_DRIVER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def _process(device, path, feeds, variables, goes_on):
    """With no `device`, the WebGPU provider runs. The clock includes opening the GPU."""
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
