"""A progress bar for any of Dask's schedulers."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import distributed
from dask.callbacks import Callback
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

_INTERVAL = 0.2  # seconds between two questions to a cluster's scheduler
_UNFINISHED = ("waiting", "queued", "no-worker", "processing", "erred")


@contextmanager
def progress() -> Iterator[None]:
    """Shows, on standard error, how many tasks of what is computed within it are done."""
    columns = BarColumn(), MofNCompleteColumn(), "tasks", TimeElapsedColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    tally = _Tally(partial(bar.update, bar.add_task("", total=0)))
    with bar, Callback(start_state=tally.start, posttask=tally.finish_one), ExitStack() as stack:
        if (client := _current_client()) is not None:
            stack.enter_context(_watching(client, tally))
        yield


class _Tally:
    """Local schedulers report each task. A cluster is asked for its totals."""

    def __init__(self, show: Callable[..., None]) -> None:
        self._show = show
        self._done = self._total = 0
        self._cluster = (0, 0)

    def start(self, _: Any, state: dict[str, Any]) -> None:
        self._total += len(state["ready"]) + len(state["waiting"])
        self._update()

    def finish_one(self, *_: Any) -> None:
        self._done += 1
        self._update()

    def ask(self, client: distributed.Client, span: str) -> None:
        # A scheduler that is gone is for the computation to report, not for its bar.
        with suppress(OSError, RuntimeError):
            self._cluster = client.run_on_scheduler(_count, span)
            self._update()

    def _update(self) -> None:
        done, total = self._cluster
        self._show(completed=self._done + done, total=self._total + total)


def _current_client() -> distributed.Client | None:
    try:
        return cast(distributed.Client, distributed.Client.current())
    except ValueError:
        return None


@contextmanager
def _watching(client: distributed.Client, tally: _Tally) -> Iterator[None]:
    """A span marks this work, so that of other clients is not counted."""
    ended = threading.Event()

    def watch(span: str) -> None:
        while not ended.wait(_INTERVAL):
            tally.ask(client, span)

    with distributed.span("pumice") as span:
        (watcher := threading.Thread(target=watch, args=[span], name="pumice-progress")).start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()
        tally.ask(client, span)  # not after an error: what was cancelled would count as done


def _count(span: str, dask_scheduler: Any) -> tuple[int, int]:
    """Done and in all. A task that is lost with its worker is no longer done."""
    found = dask_scheduler.extensions["spans"].spans.get(span)
    states = {} if found is None else found.states
    total = sum(states.values())
    return total - sum(states.get(state, 0) for state in _UNFINISHED), total
