"""`pumice exec`. A new interpreter runs the program, so nothing of the command reaches it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from pumice.cli.models import DeviceOption, Precision, PrecisionOption
from pumice.runtime import discovery

_STARTUP = Path(__file__).with_name("startup")
_ARGUMENTS = "_PUMICE_INSTALL"  # read by startup/sitecustomize.py


def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGS]...", help="As `python` takes them.")
    ],
    module: Annotated[bool, typer.Option("-m", help="SCRIPT is the name of a module.")] = False,
    device: DeviceOption = "auto",
    precision: PrecisionOption = Precision.high,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave these models to the real onnxruntime."),
    ] = None,
) -> None:
    """Run a Python program, with Pumice in the place of onnxruntime."""
    from pumice.onnxruntime import installing, routing

    patterns = installing.checked_patterns(exclude or ())
    chosen, environment = discovery.resolve(device), dict(os.environ)
    is_settled = routing.is_named(device) or chosen is not discovery.CPU
    if is_settled:
        environment["PUMICE_DEVICE"] = chosen.id
    if not is_settled and routing.real():
        routing.say_no_gpu()
    else:
        paths = (str(_STARTUP), environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        environment[_ARGUMENTS] = json.dumps({"precision": precision.value, "exclude": patterns})
    _become([sys.executable, "-m" if module else "--", *command], environment)


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    if os.name == "posix":
        os.execve(command[0], command, environment)
    # Windows cannot replace a process. Its console sends Ctrl-C to the child as well.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command, env=environment))
