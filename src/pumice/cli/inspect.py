"""`pumice inspect`."""

from typing import Annotated

import typer

from pumice.cli import models
from pumice.cli.inputs import Files, SizeOption, describe, given_or_invented
from pumice.cli.terminal import counted, progress, say, table
from pumice.core.text import format_bytes


def inspect(
    model: models.Model,
    files: Files = None,
    size: SizeOption = None,
    nodes: Annotated[bool, typer.Option(help="Name the model's nodes in each kernel.")] = False,
    device: models.DeviceOption = "auto",
    precision: models.PrecisionOption = models.Precision.high,
    optimize: models.OptimizeOption = True,
) -> None:
    """Show a model's kernels, what was fused into each, its barriers and its memory."""
    session = models.open_session(model, device, precision, optimize)
    parameters, outputs = session._model.inputs, session._model.outputs
    feeds = given_or_invented(files, parameters, size)
    with progress("Compiling"):
        report = session._report(feeds)

    say(f"Device: {session.device.id} ({session.device.name})")
    for kind, declared in (("Input", parameters), ("Output", outputs)):
        for parameter in declared:
            say(f"{kind} {parameter.name}: {parameter}")
    say(f"Planned for: {describe(feeds)}")
    say("")
    table(
        ("level", "kernel", "fused", "writes", *(["nodes"] if nodes else [])),
        (
            (
                operation.level,
                f"{operation.kernel} {operation.variant}".strip(),
                counted(operation.fused),
                ", ".join(operation.results) or "partial sums",
                *([", ".join(operation.origins)] if nodes else []),
            )
            for operation in report.operations
        ),
    )
    say("")
    weights = f"{format_bytes(report.weight_bytes)} of weights"
    if session.device.id == "cpu":
        say(f"{len(report.operations)} NumPy operations, none fused; {weights}.")
        return
    count = len(session._model.graph.nodes)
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
