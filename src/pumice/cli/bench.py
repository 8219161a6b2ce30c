"""`pumice bench`."""

import time
from typing import Annotated

import numpy as np
import typer

from pumice.cli import models
from pumice.cli.inputs import Files, SizeOption, describe, given_or_invented
from pumice.cli.terminal import progress, say
from pumice.core.counters import stats
from pumice.core.text import format_bytes

_LEAST_RUNS = 3


def bench(
    model: models.Model,
    files: Files = None,
    size: SizeOption = None,
    seconds: Annotated[float, typer.Option(min=0, max=3600, help="How long to measure.")] = 2,
    device: models.DevicesOption = "auto",
    precision: models.PrecisionOption = models.Precision.high,
    optimize: models.OptimizeOption = True,
    memory_limit: models.MemoryOption = None,
    tune: Annotated[
        bool, typer.Option(help="Time several kernels, and store the fastest for these sizes.")
    ] = False,
) -> None:
    """Time a model, from host arrays to host arrays. Missing inputs are made up."""
    session = models.open_session(model, device, precision, optimize, tune, memory_limit)
    feeds = given_or_invented(files, session._model.inputs, size)

    def timed() -> float:
        start = time.perf_counter()
        session.run(None, feeds)
        return time.perf_counter() - start

    def repeat(duration: float, least: int) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + duration
        while len(times) < least or time.perf_counter() < end:
            times.append(timed())
        return times

    for used in session.devices:
        say(f"Device: {used.id} ({used.name})")
    say(f"Inputs: {describe(feeds)}")
    with progress("Tuning" if tune else "Compiling"):
        first = timed()
    before = stats()
    timed()
    after = stats()
    with progress("Measuring"):
        repeat(seconds / 4, least=0)  # an idle GPU takes a while to raise its clocks
        times = repeat(seconds, _LEAST_RUNS)
    fast, median, slow = np.percentile(times, (10, 50, 90)) * 1e3
    say(f"First call: {first:.2f} s, compiling {after['kernels_compiled']} kernels")
    say(f"Median: {median:.3f} ms over {len(times)} calls; 80% took {fast:.3f} to {slow:.3f} ms")
    if any(used.id != "cpu" for used in session.devices):
        work = " and ".join(f"{after[x] - before[x]} {x}" for x in ("dispatches", "barriers"))
        say(f"A call: {work}, in {format_bytes(after['device_bytes'])} of memory")
