"""`pumice inspect`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.inputs import Files, SizeOption, describe, given_or_invented
from pumice.cli.terminal import counted, progress, say, table
from pumice.core.text import format_bytes
from pumice.execution.executor.report import Stage


def inspect(
    model: models.Model,
    files: Files = None,
    size: SizeOption = None,
    nodes: Annotated[bool, typer.Option(help="Name the model's nodes in each kernel.")] = False,
    device: models.DevicesOption = "auto",
    precision: models.PrecisionOption = models.Precision.high,
    optimize: models.OptimizeOption = True,
    memory_limit: models.MemoryOption = None,
) -> None:
    """Show a model's kernels, what was fused into each, its barriers and its memory."""
    session = models.open_session(model, device, precision, optimize, memory_limit=memory_limit)
    parameters, outputs = session._model.inputs, session._model.outputs
    feeds = given_or_invented(files, parameters, size)
    with progress("Compiling"):
        report = session._report(feeds)

    for info in session.devices:
        say(f"Device: {info.id} ({info.name})")
    for kind, declared in (("Input", parameters), ("Output", outputs)):
        for parameter in declared:
            say(f"{kind} {parameter.name}: {parameter}")
    say(f"Planned for: {describe(feeds)}")
    say("")
    has_statistics = any(operation.statistics for operation in report.operations)
    table(
        (
            *["device"] * bool(report.stages),
            "level",
            "kernel",
            "fused",
            "writes",
            *["registers", "spills"] * has_statistics,
            *(["nodes"] if nodes else []),
        ),
        (
            (
                *[operation.device] * bool(report.stages),
                operation.level,
                f"{operation.kernel} {operation.variant}".strip(),
                counted(operation.fused),
                ", ".join(operation.results) or "partial sums",
                *tuple(operation.statistics or ("", "")) * has_statistics,
                *([", ".join(operation.origins)] if nodes else []),
            )
            for operation in report.operations
        ),
    )
    say("")
    if report.stages:
        _placement(report.stages)
        return
    weights = f"{format_bytes(report.weight_bytes)} of weights"
    if any(operation.kernel == "numpy" for operation in report.operations):
        say(f"{len(report.operations)} NumPy operations, none fused; {weights}.")
        return
    count = len(session._model.graph.nodes)
    if session.device.id == "cpu":
        say(f"{count} nodes became {len(report.operations)} kernels.")
        say(f"Memory: {weights}; {format_bytes(report.arena_bytes)} between kernels.")
        return
    say(f"{count} nodes became {len(report.operations)} dispatches and {report.barriers} barriers.")
    say(
        f"Memory: {weights}; {format_bytes(report.arena_bytes)} between kernels "
        f"({format_bytes(report.unplanned_bytes)} without reuse); "
        f"{format_bytes(report.host_bytes)} for inputs and outputs."
    )
    direct = "".join(f", output {outputs[position].name}" for position in report.host_outputs)
    say(f"On the host: size arithmetic{direct}.")
    if report.round_trips:
        say(f"Round trips to the host, for data that decides what runs: {report.round_trips}.")


def _placement(stages: Sequence[Stage]) -> None:
    table(
        ("turn", "device", "kernels", "from", "to", "takes over", "weights", "between kernels"),
        (
            (
                stage.wave + 1,
                stage.device,
                len(stage.report.operations),
                next((name for x in stage.report.operations for name in x.origins), ""),
                next((name for x in stage.report.operations[::-1] for name in x.origins[::-1]), ""),
                format_bytes(stage.taken_bytes),
                format_bytes(stage.report.weight_bytes),
                format_bytes(stage.report.arena_bytes) if stage.report.arena_bytes else "",
            )
            for stage in stages
        ),
    )
    say("")
    say("The stages of one turn run at once.")
