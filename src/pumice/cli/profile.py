"""`pumice profile`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.inputs import Files, SizeOption, describe, given_or_invented
from pumice.cli.terminal import counted, progress, say, table
from pumice.core.text import format_bytes
from pumice.execution.executor.profiling import Ceilings, Timing

_TRANSFERS = ("upload", "download")  # these cross the bus, which has no measured ceiling


def profile(
    model: models.Model,
    files: Files = None,
    size: SizeOption = None,
    trace: Annotated[Path | None, typer.Option(help="Write a JSON trace for Perfetto.")] = None,
    device: models.DeviceOption = "auto",
    precision: models.PrecisionOption = models.Precision.high,
    optimize: models.OptimizeOption = True,
) -> None:
    """Time each kernel of a model on the GPU. Missing inputs are made up."""
    session = models.open_session(model, device, precision, optimize)
    feeds = given_or_invented(files, session._model.inputs, size)
    with progress("Profiling"):
        timings, reach = session._profile(feeds)

    say(f"Device: {session.device.id} ({session.device.name})")
    say(f"Inputs: {describe(feeds)}")
    rates = f"{reach.bandwidth / 1e9:,.0f} GB/s, {reach.arithmetic / 1e12:.3g} TFLOP/s in float32"
    on_matrices = f", {reach.matrices / 1e12:.3g} on matrices" if reach.matrices else ""
    say(f"Ceilings, as measured: {rates}{on_matrices}")
    say("")
    total = sum(timing.seconds for timing in timings)
    headings = (
        "time",
        "calls",
        "µs each",
        "kernel",
        "fused",
        "writes",
        "bytes",
        "MFLOP",
        "of ceiling",
    )
    table(headings, _rows(timings, reach, total))
    say("")
    say(f"{len(timings)} commands took {total * 1e3:.3f} ms, run one at a time.")
    if trace:
        trace.write_text(json.dumps({"traceEvents": list(_events(timings, reach))}), "utf-8")


def _share(timing: Timing, reach: Ceilings) -> str:
    share, kind = timing.bound(reach)
    return "" if timing.operation.kernel in _TRANSFERS else f"{share:.0%} of {kind}"


def _rows(timings: Sequence[Timing], reach: Ceilings, total: float) -> Iterator[tuple[object, ...]]:
    """Kernels that do the same work share a row. The longest come first."""
    alike: dict[Timing, list[float]] = defaultdict(list)
    for timing in timings:
        operation = replace(timing.operation, level=0, origins=())
        alike[replace(timing, operation=operation, seconds=0)].append(timing.seconds)
    for timing, times in sorted(alike.items(), key=lambda item: -sum(item[1])):
        mean, operation = replace(timing, seconds=sum(times) / len(times)), timing.operation
        yield (
            f"{sum(times) / (total or 1):.1%}",
            len(times),
            f"{mean.seconds * 1e6:,.1f}",
            f"{operation.kernel} {operation.variant}".strip(),
            counted(operation.fused),
            ", ".join(operation.results),
            format_bytes(timing.bytes),
            f"{timing.flops / 1e6:,.1f}",
            _share(mean, reach),
        )


def _events(timings: Sequence[Timing], reach: Ceilings) -> Iterator[dict[str, object]]:
    """In Chrome's format, which counts in microseconds."""
    starts = accumulate((timing.seconds for timing in timings), initial=0.0)
    for timing, start in zip(timings, starts, strict=False):
        operation = timing.operation
        details = {
            "variant": operation.variant,
            "fused": counted(operation.fused),
            "nodes": operation.origins,
            "writes": operation.results,
            "bytes": timing.bytes,
            "flops": timing.flops,
            "of ceiling": _share(timing, reach),
        }
        span = {"ph": "X", "ts": start * 1e6, "dur": timing.seconds * 1e6, "pid": 0, "tid": 0}
        yield {"name": operation.kernel, **span, "args": details}
