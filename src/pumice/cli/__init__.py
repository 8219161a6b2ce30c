"""The `pumice` command."""

import io
import sys
import warnings
from typing import Any

import typer

from pumice.cli import bench, cache, chat, devices, execute, inspect, profile, run, serve
from pumice.cli.terminal import messages
from pumice.core.errors import Error
from pumice.core.text import printable

app = typer.Typer(
    help="GPU compute for Python on any vendor's card.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for _command in (devices.devices, run.run, bench.bench, inspect.inspect, profile.profile):
    app.command()(_command)
# All that follows the script's name belongs to the script.
app.command("exec", context_settings={"allow_interspersed_args": False})(execute.execute)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(cache.cache)


def _say(kind: str, message: object) -> None:
    messages.print(f"{kind}: {printable(str(message))}", soft_wrap=True)


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main() -> None:
    warnings.showwarning = _warn
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names may be in any script
    try:
        app(prog_name="pumice", windows_expand_args=sys.argv[1:2] != ["exec"])
    except (Error, MemoryError, OSError) as error:
        _say("error", str(error) or "out of memory")
        sys.exit(1)
