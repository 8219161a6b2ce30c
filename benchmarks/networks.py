"""Whole models, from host arrays to a host array, checked against onnxruntime on the CPU."""

import itertools
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import contestants, models
from benchmarks.timing import median_seconds, relative_error

TOLERANCES = {"float32": 1e-4, "float16": 1e-2}
COLUMNS = ("Pumice", "PyTorch eager", "CUDA graph", "onnxruntime WebGPU")
_processes = partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))


@dataclass(frozen=True)
class Case:
    model: str
    dtype: str
    batch: int
    path: str
    device: str
    feeds: dict
    expected: np.ndarray


def exported(folder, model, dtype):
    path = Path(folder, f"{model}-{dtype}.onnx")
    if not path.exists():
        draft = path.with_suffix(".draft.onnx")
        models.export(model, dtype, draft)
        draft.replace(path)
    return str(path)


def _prepare(options, model, dtype):
    import onnxruntime as ort
    import torch

    torch.set_num_threads(2)
    path, settings = exported(options.folder, model, dtype), ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 2, 3
    reference = ort.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    feeds = {batch: models.feeds(model, dtype, batch) for batch in options.batches}
    return [
        Case(model, dtype, batch, path, options.device, feed, reference.run(None, feed)[0])
        for batch, feed in feeds.items()
    ]


def _measure(contestant, case):
    """The best time under each name. A setting that fails, or is wrong, does not count."""
    best = {}
    try:
        for name, run in contestant(case):
            seconds, error = median_seconds(run), relative_error(run(), case.expected)
            if error <= TOLERANCES[case.dtype]:
                best[name] = min(best.get(name, (np.inf,)), (seconds, error))
            else:
                print(f"{name} is wrong on {case.model} {case.dtype}: {error:.1e}", file=sys.stderr)
    except Exception as error:
        print(f"{contestant.__name__}, {case.model} {case.dtype}: {error}"[:300], file=sys.stderr)
    return best


def run(options):
    work = list(itertools.product(options.models, TOLERANCES))
    with _processes(max(1, min(len(work), os.cpu_count() // 2))) as pool:
        prepared = pool.map(partial(_prepare, options), *zip(*work, strict=True))
        cases = [case for some in prepared for case in some]
    results = [{} for _ in cases]
    peers = [] if options.alone else [contestants.pytorch, contestants.webgpu]
    for contestant in (contestants.pumice, *peers):
        with _processes(1) as pool:  # each runtime has the GPU to itself
            for result, case in zip(results, cases, strict=True):
                result.update(pool.submit(_measure, contestant, case).result())

    yield ("model", "dtype", "batch", *COLUMNS, "WebGPU / Pumice", "our error")
    for case, result in zip(cases, results, strict=True):
        if "Pumice" not in result:
            raise SystemExit(f"Pumice failed on {case.model}, {case.dtype}, batch {case.batch}")
        times = [f"{result[name][0] * 1e3:.2f}" if name in result else "-" for name in COLUMNS]
        (ours, error), (theirs, _) = result["Pumice"], result.get(COLUMNS[-1], (np.nan, 0))
        yield (case.model, case.dtype, case.batch, *times, f"{theirs / ours:.2f}", f"{error:.0e}")
