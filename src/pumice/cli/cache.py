"""`pumice cache`."""

from typing import Annotated

import typer

from pumice.cli.terminal import say, table
from pumice.core.errors import FileError
from pumice.core.text import format_bytes
from pumice.runtime import cache as disk


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove it, with the tuning results.")
    ] = False,
) -> None:
    """Show or clear the cache of compiled kernels."""
    contents = {folder: disk.entries(folder) for folder in disk.FOLDERS}
    everything = [entry for entries in contents.values() for entry in entries]
    if clear:
        _remove(everything)
        say(f"Removed {_size(everything)} from {disk.root()}.")
        return
    table(("kind", "files", "size"), ((name, len(x), _size(x)) for name, x in contents.items()))
    say("")
    say(f"{disk.root()} holds {_size(everything)}, of at most {format_bytes(disk.MOST_BYTES)}.")


def _size(entries: list[disk.Entry]) -> str:
    return format_bytes(sum(entry.size for entry in entries))


def _remove(entries: list[disk.Entry]) -> None:
    problems = []
    for entry in entries:
        try:
            entry.path.unlink(missing_ok=True)
        except OSError as error:
            problems.append(error.strerror)
    if problems:
        raise FileError(
            f"cannot remove {len(problems)} of {len(entries)} files in {disk.root()}: {problems[0]}"
        )
