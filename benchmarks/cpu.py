"""`cpu` beside onnxruntime, llama.cpp, NumPy and torch.compile, on one thread and on all cores.

llama-bench must be on the PATH, and built for this processor. Some packages' builds use no vectors.
"""

import json
import math
import os
import statistics
import subprocess
from functools import partial

import numpy as np

import pumice
from benchmarks import arrays, inputs, int8, language, networks, workers
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.timing import median_seconds, timed
from pumice import llm
from pumice.runtime.cpu import host

_TURNS, _BUDGET = 5, 0.3
_TOLERANCES = {False: 1e-3, True: 0.15}
"""By whether a model is quantised. Its roundings then differ, and the differences grow."""


def _models(options):
    """The name, the file and the feeds of each."""
    for name in (x for x in options.models if x in inputs.NAMES):
        path = networks.exported(options.folder, name, "float32")
        yield name, path, (feeds := inputs.feeds(name, "float32", 1))
        if name in int8.SCHEMES:
            write = partial(int8.SCHEMES[name][1], path)
            yield (
                f"{name}-int8",
                networks.written(options.folder / f"{name}-int8.onnx", write),
                feeds,
            )
    for file in sorted(options.more.glob("*.npz")) if options.more else ():
        yield (
            file.stem.replace(".", ", "),
            file.with_name(file.name.split(".")[0] + ".onnx"),
            dict(np.load(file)),
        )


def _in_turns(*actions):
    """The median of each. They take turns, so that a busy neighbour slows all alike."""
    turns = [[median_seconds(action, _BUDGET, 1) for action in actions] for _ in range(_TURNS)]
    return [*map(statistics.median, zip(*turns, strict=True))]


def _model(name, path, feeds, threads, ratios):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # between its calls
    peer = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    session = pumice.InferenceSession(path, device="cpu", threads=threads)
    first, (result, *_) = timed(session.run, None, feeds)
    error = checked(result, peer.run(None, feeds)[0], _TOLERANCES["int8" in name])
    ours, theirs = _in_turns(*(partial(x.run, None, feeds) for x in (session, peer)))
    ratios.append(ours / theirs)
    return (
        milliseconds(ours),
        milliseconds(theirs),
        figure(ratios[-1]),
        figure(first, 1),
        f"{error:.0e}",
    )


def _llama_bench(path, threads, count):
    sizes = f"-t {threads} -p 512 -n {count} -r 3 -ngl 0 -o json".split()
    found = subprocess.check_output(["llama-bench", "-m", path, *sizes], stderr=subprocess.DEVNULL)
    return [max(test["samples_ts"]) for test in json.loads(found)]


def _language(path, threads, count):
    """Its logits are checked against those of the same weights with no rounding to int8."""
    model, tokens = llm.load(path, device="cpu"), language.prompt(65)
    language.error(model, tokens, llm.load(path, device="cpu", precision="exact").logits(tokens))
    reading = language.settled(partial(language.reading, model, 512))
    decoding = language.settled(partial(language.decoding, model, language.prompt(1), count))
    theirs = attempt("llama-bench", _llama_bench, path, threads, count, otherwise=[math.nan] * 2)
    pairs = zip((reading, decoding), theirs, strict=True)
    return [x for a, b in pairs for x in (figure(a, 0), figure(b, 0), figure(a / b))]


def _torch():
    import torch

    return arrays.Library(torch, torch.from_numpy, np.asarray, torch.randn_like, id, torch.compile)


def _workload(ours, compiled, plain):
    seconds = [ours(), attempt("torch.compile", compiled) if compiled else math.nan]
    seconds.append(min(plain(), timed(plain.__wrapped__)[1]))
    return *map(milliseconds, seconds), *(figure(seconds[0] / x) for x in seconds[1:])


def _tables(options, threads):
    title, ratios = f"{threads} thread" + "s" * (threads > 1), []
    yield title, "Pumice", "onnxruntime", "ratio", "our first call, s", "difference"
    for name, path, feeds in _models(options):
        yield row(name, _model, name, path, feeds, threads, ratios)
    yield "geometric mean", "", "", figure(statistics.geometric_mean(ratios or [math.nan]))
    yield None
    if options.gguf:
        yield (
            f"{title}, tokens a second",
            "a prompt of 512",
            "llama.cpp",
            "ratio",
            "decoding",
            "llama.cpp",
            "ratio",
        )
        yield row(options.gguf.stem, _language, options.gguf, threads, options.tokens)
        yield None
    yield title, "Pumice", "torch.compile", "NumPy", "of torch.compile", "of NumPy"
    peers = attempt("torch", _torch, otherwise=None), arrays.NUMPY
    every = arrays.workloads_of(arrays.ours_on("cpu"), peers, (options.size / 4096) ** 2 / 16)
    for name, clocks in every:
        yield row(name, _workload, *clocks)
    yield None


def run(options):
    list(_models(options))
    yield
    del os.environ["OMP_NUM_THREADS"]
    for threads in dict.fromkeys([1, host.usable_threads()]):
        os.environ["OMP_NUM_THREADS"] = str(threads)
        with workers.started([(_tables, options, threads)]) as (worker,):
            yield from worker.rest()
