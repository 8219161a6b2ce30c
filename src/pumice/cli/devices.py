"""`pumice devices`."""

from pathlib import Path
from typing import Annotated

import typer

from pumice.cli.output_files import check_target
from pumice.cli.terminal import say, table
from pumice.core.errors import DeviceError, InputError
from pumice.core.text import format_bytes
from pumice.runtime import discovery
from pumice.runtime.device import DeviceInfo

_USUAL_SECONDS = 60
_FAILED, _UNFINISHED = 1, 3  # 2 is for a mistake in the command line


def devices(
    check: Annotated[
        bool, typer.Option("--check", help="Test the kernels against NumPy, and write a report.")
    ] = False,
    device: Annotated[str | None, typer.Option(help='What to check; else "auto".')] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Run just the checks of these names.")
    ] = None,
    seconds: Annotated[
        int | None,
        typer.Option(min=1, max=3600, help=f"Start no check after this; else {_USUAL_SECONDS}."),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Else pumice-check-DEVICE.json.")
    ] = None,
) -> None:
    """List the devices, and say why a GPU is missing. Or check one."""
    if check:
        raise typer.Exit(_check(device or "auto", only or ["*"], seconds or _USUAL_SECONDS, report))
    if device or only or seconds or report:
        raise InputError("--device, --only, --seconds and --report need --check")
    _list()


def _check(name: str, patterns: list[str], seconds: int, target: Path | None) -> int:
    from pumice.cli.selftest.report import FAILURES, Status
    from pumice.cli.selftest.running import self_test

    device = discovery.resolve(name, warn=True)
    target = target or Path(f"pumice-check-{device.id.replace(':', '-')}.json")
    check_target("--report", target, ".json")
    report = self_test(device, patterns, seconds, target)
    counts = report.counts()
    say("")
    if left := [x.name for x in report.checks if x.status is Status.not_reached]:
        say(f"Not reached: {', '.join(left)}.")
    say(f"{device.id}: {', '.join(f'{counts[x]} {x}' for x in Status if counts[x])}.")
    say(f"The report is in {target}. It names no user, machine or folder.")
    if any(counts[status] for status in FAILURES):
        return _FAILED
    if left:
        say("A second run gets further, since its kernels are cached. So does more --seconds.")
    return _UNFINISHED if left or not counts[Status.passed] else 0


def _card(device: DeviceInfo) -> tuple[str, str, str]:
    return device.name, device.kind, format_bytes(device.memory) if device.memory else ""


def _list() -> None:
    table(
        ("name", "kind", "memory", "id", "driver", "features"),
        (
            (
                *(_card(device) if device is card[0] else ("", "", "")),
                device.id,
                device.driver,
                ", ".join(sorted(device.features)),
            )
            for card in discovery.cards()
            for device in card
        ),
    )
    say("")
    try:
        say(f'"auto" is {discovery.resolve("auto").id}.')
    except DeviceError as error:
        say(f'"auto" fails: {error}')
    for problem in discovery.problems():
        say(f"- {problem}")
