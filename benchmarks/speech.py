"""A piper voice: 6,000 nodes, and sizes that depend on data. `--voice` names its file."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnxruntime as ort

import pumice
from benchmarks.cells import checked, figure
from benchmarks.inputs import sentence
from benchmarks.startup import NO_DRIVER_CACHE, SPEECH_TOLERANCE
from benchmarks.timing import first_and_repeated, timed
from pumice.runtime import background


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
    peer.run(None, sentence(40))
    yield (
        "loading and the first sentence, empty caches",
        f"{first:.1f} s",
        f"{time.perf_counter() - start:.1f} s",
    )
    yield "the second length", f"{second:.2f} s", ""
    yield "it again, while other variants compile", f"{1e3 * meanwhile:.0f} ms", ""

    sessions = pumice.InferenceSession(options.voice, device=options.device), peer
    for feed in map(sentence, (40, 60, 130)):
        checked(*(s.run(None, feed)[0] for s in sessions), SPEECH_TOLERANCE)
    background.settle()
    feeds = [sentence(length) for length in range(90, 111)]
    calls = [[first_and_repeated(session, feed) for feed in feeds] for session in sessions]
    for ours, theirs in zip(*calls, strict=True):
        checked(ours[2], theirs[2], SPEECH_TOLERANCE)
    new, again = (np.array([[call[i] for call in some] for some in calls]) for i in (0, 1))
    for name, times in (
        ("a new length, of about 100 phonemes", new),
        ("the same length again", again),
    ):
        yield name, *(f"{1e3 * seconds:.1f} ms" for seconds in np.median(times, 1))
    yield "new / repeated", *map(figure, np.median(new / again, 1))


if __name__ == "__main__":
    began = time.perf_counter()
    session = pumice.InferenceSession(sys.argv[1], device=sys.argv[2])
    session.run(None, sentence(40))
    first = time.perf_counter() - began
    second, *later = (timed(session.run, None, sentence(100))[0] for _ in range(20))
    print(first, second, np.median(later))
