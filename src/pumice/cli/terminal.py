"""Where the commands write. Nothing is read as markup, since names come from users' models."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

from rich import box
from rich.console import Console
from rich.progress import Progress, ProgressColumn, SpinnerColumn, Task, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from pumice.core.counters import stats
from pumice.core.text import printable

results = Console(markup=False, highlight=False, emoji=False)
messages = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(line: str) -> None:
    results.print(printable(line), soft_wrap=True)


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))
    if results.is_terminal:
        results.print(grid)
    else:  # one line a row, for grep
        Console(width=10_000, highlight=False).print(grid)


def counted(names: Iterable[str]) -> str:
    """For example "sum, add x3"."""
    runs = ((name, len(list(run))) for name, run in groupby(names))
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in runs)


class _Activity(ProgressColumn):
    def __init__(self) -> None:
        super().__init__()
        self._before = stats()["kernels_compiled"]

    def render(self, task: Task) -> Text:
        kernels = stats()["kernels_compiled"] - self._before
        return Text(task.description + (f" ({kernels} kernels)" if kernels else ""))


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """A spinner with the time so far, on a terminal."""
    columns = (SpinnerColumn(), _Activity(), TimeElapsedColumn())
    hidden = not messages.is_terminal
    with Progress(*columns, console=messages, transient=True, disable=hidden) as display:
        display.add_task(printable(activity))
        yield
