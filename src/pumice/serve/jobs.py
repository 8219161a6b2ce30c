"""Runs generations in threads, since a step blocks, and hands their steps to the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing, contextmanager, suppress

from pumice.llm import Generation, Step
from pumice.serve.errors import ApiError


class Job:
    """Its thread never waits for the client, so a slow reader holds no place in the batch."""

    def __init__(self, start: Callable[[], Generation]) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[Step | Exception | None] = asyncio.Queue()
        """A None once the generation is made, its steps, and a None again."""
        self._generation: Generation | None = None
        self._is_closed = False
        # A daemon, so that Ctrl-C need not wait for a step that compiles kernels.
        threading.Thread(target=self._run, args=(start,), name="pumice-serve", daemon=True).start()

    async def started(self) -> Generation:
        """Raises if the model refuses the request."""
        await self._next()
        assert self._generation is not None
        return self._generation

    async def steps(self) -> AsyncIterator[Step]:
        while (step := await self._next()) is not None:
            yield step

    def abort(self, reason: Exception) -> None:
        self._items.put_nowait(reason)  # first, or a part of the reply would pass for all of it
        self.close()

    def close(self) -> None:
        self._is_closed = True
        if self._generation is not None:
            self._generation.close()

    async def _next(self) -> Step | None:
        item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        return item

    def _run(self, start: Callable[[], Generation]) -> None:
        try:
            with closing(start()) as generation:
                self._generation = generation
                if self._is_closed:  # while there was no generation to close
                    return
                self._put(None)
                for step in generation.steps():
                    self._put(step)
            self._put(None)
        except Exception as error:
            self._put(error)

    def _put(self, item: Step | Exception | None) -> None:
        with suppress(RuntimeError):  # the server has stopped, and its loop is closed
            self._loop.call_soon_threadsafe(self._items.put_nowait, item)


class Jobs:
    """The requests that run or wait. Only the event loop uses it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._jobs: set[Job] = set()
        self._is_stopped = False

    @contextmanager
    def admit(self, start: Callable[[], Generation]) -> Iterator[Job]:
        if self._is_stopped:
            raise _stopping()
        if len(self._jobs) >= self._limit:
            message = f"the queue is full, with {self._limit} requests that run or wait"
            raise ApiError(429, "queue_full", message)
        self._jobs.add(job := Job(start))
        try:
            yield job
        finally:
            self._jobs.remove(job)
            job.close()

    def stop(self) -> None:
        self._is_stopped = True
        for job in self._jobs:
            job.abort(_stopping())


def _stopping() -> ApiError:
    return ApiError(503, "server_stopping", "the server is stopping")
