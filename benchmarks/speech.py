"""A piper voice: 6,000 nodes, and sizes that depend on data. `--voice` names its file."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnxruntime as ort

import pumice
from benchmarks.cells import checked
from benchmarks.startup import NO_DRIVER_CACHE
from benchmarks.timing import median_seconds, timed
from pumice.runtime import background

TOLERANCE = 1e-3


def _sentence(length):
    """Random phonemes, spoken with no noise."""
    phonemes = np.random.default_rng(length).integers(14, 38, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def _cold(path, device):
    """In a new process, with neither our cache nor the driver's."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "PUMICE_CACHE_DIR": cache, **NO_DRIVER_CACHE}
        command = [sys.executable, "-m", __name__, str(path), device]
        return map(float, subprocess.check_output(command, env=variables).split())


def run(options):
    yield
    if options.voice is None:
        return
    yield "piper", "Pumice", "onnxruntime on the CPU"
    first, second, meanwhile = _cold(options.voice, options.device)
    start = time.perf_counter()
    peer = ort.InferenceSession(options.voice, providers=["CPUExecutionProvider"])
    peer.run(None, _sentence(40))
    yield (
        "loading and the first sentence, empty caches",
        f"{first:.1f} s",
        f"{time.perf_counter() - start:.1f} s",
    )
    yield "the second length", f"{second:.2f} s", ""
    yield "it again, while other variants compile", f"{1e3 * meanwhile:.0f} ms", ""

    sessions = pumice.InferenceSession(options.voice, device=options.device), peer
    for feed in map(_sentence, (40, 130)):
        checked(*(s.run(None, feed)[0] for s in sessions), TOLERANCE)
    background.settle()
    feeds = [_sentence(length) for length in range(90, 111)]
    new = (np.median([timed(s.run, None, f)[0] for f in feeds]) for s in sessions)
    yield "a new length, of about 100 phonemes", *(f"{1e3 * seconds:.0f} ms" for seconds in new)
    again = (median_seconds(lambda s=s: s.run(None, feeds[10])) for s in sessions)
    yield "the same length again", *(f"{1e3 * seconds:.0f} ms" for seconds in again)


if __name__ == "__main__":
    began = time.perf_counter()
    session = pumice.InferenceSession(sys.argv[1], device=sys.argv[2])
    session.run(None, _sentence(40))
    first = time.perf_counter() - began
    second, *later = (timed(session.run, None, _sentence(100))[0] for _ in range(20))
    print(first, second, np.median(later))
