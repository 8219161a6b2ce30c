"""`pumice.llm` beside llama-bench, which must be on the PATH, on the same GGUF files.

Our rates include sampling and turning tokens into text, and llama-bench's do not.
"""

import gc
import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np

import pumice
from benchmarks import llamas
from benchmarks.cells import attempt, checked, figure, row
from benchmarks.networks import written
from pumice import llm
from pumice.runtime import background, discovery

MIXES = "Q4_0", "Q4_K_M"
STREAMS, TOLERANCE = 16, 0.05
_WARMING_SECONDS = 1
_FIRST_TOKEN = """
import sys, pumice.llm
next(pumice.llm.load(sys.argv[1], device=sys.argv[2]).generate("Once upon a time").steps())
print(flush=True)
"""
_random = np.random.default_rng(0)


def prompt(length):
    """A new one each time, so that no cache has it."""
    return _random.integers(256, size=length).tolist()


def _times(model, tokens, count):
    """Of the start, and of each token."""
    began = time.perf_counter()
    steps = model.generate(tokens, max_tokens=count, temperature=0).steps()
    return [began, *(time.perf_counter() for _ in steps)]


def decoding(model, tokens, count):
    times = _times(model, tokens, count + 1)
    return (len(times) - 2) / (times[-1] - times[1])


def reading(model, length):
    began, ended = _times(model, prompt(length), 1)
    return length / (ended - began)


def _streaming(model, count):
    """While all streams are under way."""
    with ThreadPoolExecutor(STREAMS) as pool:
        each = list(pool.map(lambda _: _times(model, prompt(16), count), range(STREAMS)))
    start, stop = max(times[1] for times in each), min(times[-1] for times in each)
    return sum(start < x <= stop for times in each for x in times) / (stop - start)


def settled(measure):
    """The median of three, once the compiling in the background has ended.

    Meanwhile the GPU has lowered its clocks, and takes a while to raise them.
    """
    measure()
    background.settle()
    end = time.perf_counter() + _WARMING_SECONDS
    while time.perf_counter() < end:
        measure()
    return statistics.median(measure() for _ in range(3))


def error(model, tokens, expected):
    """Of a prompt's logits, and of a step of decoding."""
    last = expected[-1] - np.logaddexp.reduce(expected[-1])
    list(model.generate(tokens[:-1], max_tokens=1))
    ids, found = zip(*next(model.generate(tokens, logprobs=20).steps()).token.top, strict=True)
    stepped = checked(np.array(found) - last.mean(), last[list(ids)] - last.mean(), TOLERANCE)
    return max(stepped, checked(model.logits(tokens), expected, TOLERANCE))


def _ours(path, device, size, count, cache, reference):
    before = pumice.stats()["device_bytes"]
    model, deep = llm.load(path, device=device), prompt(size)
    _times(model, prompt(size // 8), count)
    held = (pumice.stats()["device_bytes"] - before - cache) / path.stat().st_size
    rates = [settled(partial(decoding, model, prompt(1), count))]
    dispatches = pumice.stats()["dispatches"]
    _times(model, prompt(1), 1)
    dispatches = pumice.stats()["dispatches"] - dispatches
    rates.append(settled(partial(reading, model, size // 8)))
    rates.insert(1, settled(partial(decoding, model, deep, count)))
    rates.append(settled(partial(_streaming, model, count)))
    found = error(model, *reference)
    del model
    gc.collect()
    for _ in range(2):  # the first fills the caches
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-c", _FIRST_TOKEN, path, device], stdout=subprocess.PIPE
        ) as child:
            start = time.perf_counter() - began if child.stdout.readline() else math.nan
    read = figure(rates[0] * path.stat().st_size / 1e9, 0)
    return (
        *(figure(x, 0) for x in rates),
        read,
        dispatches,
        figure(held),
        figure(start),
        f"{found:.0e}",
    )


def _theirs(path, size, count):
    """The best of three, since the first may compile shaders."""
    command = ["llama-bench", "-m", path, "-ngl", "99", "-fa", "1", "-r", "3", "-o", "json"]
    rates = []
    for options in (f"-p 0 -n {count} -d 0,{size}", f"-p {size // 8} -n 0"):
        found = json.loads(
            subprocess.check_output([*command, *options.split()], stderr=subprocess.DEVNULL)
        )
        rates += [max(test["samples_ts"]) for test in found]
    return [figure(rate, 0) for rate in rates]


def run(options):
    files = {}
    for name, mix in product(options.llamas, MIXES):
        write = partial(llamas.write, own=llamas.SHAPES[name], mix=mix)
        files[name, mix] = written(options.folder / f"llama-{name}-{mix}.gguf", write)
    yield
    size, count = options.size, options.tokens
    yield (
        "tokens a second",
        "decoding",
        f"after {size:,} tokens",
        f"a prompt of {size // 8}",
        f"{STREAMS} streams",
        "GB/s of the file",
        "dispatches a token",
        "memory beside the cache / file",
        "first token, s",
        "error",
    )
    for (name, mix), path in files.items():
        tokens = prompt(65)
        reference = tokens, llamas.logits(llamas.SHAPES[name], mix, tokens)
        own = llamas.SHAPES[name]
        cache = (size // 8 + count) * own.layers * 4 * own.width // own.heads * own.kv_heads
        for device in (discovery.resolve(x).id for x in (options.device, *options.beside)):
            yield row(f"{name} {mix}, {device}", _ours, path, device, size, count, cache, reference)
        if shutil.which("llama-bench"):
            rates = attempt("llama-bench", _theirs, path, size, count, otherwise=["-"])
            yield f"{name} {mix}, llama.cpp", *rates
