"""Processes that do their slow work together, and are then timed one at a time."""

import contextlib
import multiprocessing
import time

context = multiprocessing.get_context("spawn")


def _serve(pipe, job, arguments):
    with contextlib.suppress(EOFError, ConnectionError):
        for value in job(*arguments):
            pipe.send(value)
            pipe.recv()
        pipe.send(StopIteration)


class Worker:
    """Runs a generator in a new process: to its first value at once, and further when asked."""

    def __init__(self, job, *arguments):
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, job, arguments))
        self.process.start()
        theirs.close()
        self._began, self._is_paused = time.monotonic(), False

    def next(self, patience=None):
        """The next value. A process that takes more than `patience` seconds over it is ended."""
        try:
            if self._is_paused:
                self.pipe.send(None)
                self._began = time.monotonic()
            if patience and not self.pipe.poll(max(0, self._began + patience - time.monotonic())):
                self.process.kill()
                raise TimeoutError(f"no answer after {patience:.0f} s")
            value, self._is_paused = self.pipe.recv(), True
        except (EOFError, ConnectionError):
            self.process.join(5)
            raise ChildProcessError(f"its process ended with {self.process.exitcode}") from None
        return value

    def rest(self, patience=None):
        while (value := self.next(patience)) is not StopIteration:
            yield value


def dismiss(workers):
    for worker in workers:
        worker.pipe.close()
    deadline = time.monotonic() + 10  # drivers save their caches on the way out
    for worker in workers:
        worker.process.join(max(0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()


@contextlib.contextmanager
def started(jobs):
    """A `Worker` for each tuple of a generator function and its arguments."""
    workers = [Worker(*job) for job in jobs]
    try:
        yield workers
    finally:
        dismiss(workers)
