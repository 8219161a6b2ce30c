"""Continuous batching: sequences join and leave between any two steps.

There is no thread of its own. Whoever waits for a token takes a step for all sequences.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pumice.core.dtypes import FLOAT32, INT32, NDArray
from pumice.core.errors import Error, ModelError, OutOfMemoryError
from pumice.core.interrupts import deferred
from pumice.llm.checkpoint import Config, Delta
from pumice.llm.engine.pages import LEAST, Lease, Pages
from pumice.llm.engine.placement import CHUNK
from pumice.llm.engine.sampling import NOT_FINITE, Draw, Picked, Sampler, Sampling, Token
from pumice.llm.engine.stages import Stage
from pumice.llm.models.caches import PAGE
from pumice.runtime.arrays import Data

_NOT_FINITE = (
    "the model gave logits that are not finite: its weights are damaged, or its activations "
    'outgrow float16, which precision="high" avoids'
)


class Constraint(Protocol):
    def allowed(self) -> NDArray: ...

    def take(self, token: int) -> object: ...


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, and then all that has been picked."""
    most: int
    """The length at which it ends."""
    ends: frozenset[int]
    sampling: Sampling
    constraint: Constraint | None = None
    allowed: NDArray | None = None
    """The constraint's mask for the next token."""
    is_closed: bool = False
    """Any thread may set it."""
    cached: int | None = None
    """How many tokens of the prompt the cache had."""
    results: deque[Token | Error] = field(default_factory=deque)

    def fail(self, error: Error) -> None:
        self.results.append(error)
        self.is_closed = True


class _Queued(NamedTuple):
    """A step whose tokens have not been read."""

    requests: list[Request]
    picked: Picked


class Engine:
    def __init__(self, config: Config, stages: Sequence[Stage], pages: int, batch: int) -> None:
        self._config, self._stages, self._most_pages, self._batch = config, stages, pages, batch
        self._sampler = Sampler(config.vocabulary, stages[-1].executor)
        self._changed, self._is_busy = threading.Condition(), False
        self._waiting = deque[Request]()
        self._running: dict[Request, Lease] = {}
        self._queued: _Queued | None = None
        self._start_over()

    def _start_over(self) -> None:
        """With an empty cache. Running sequences read their tokens again, and lose nothing."""
        self._waiting.extendleft(reversed(self._running))
        self._running, self._queued = {}, None
        for stage in self._stages:
            stage.clear()

        def reserve(pages: int, slots: int, stages: Sequence[Stage] = self._stages) -> None:
            for stage in stages:
                stage.reserve(pages, slots)

        is_recurrent = any(isinstance(layer, Delta) for layer in self._config.layers)
        self.pages = Pages(self._most_pages, self._batch, reserve, is_recurrent=is_recurrent)

    @contextmanager
    def _turn(self, is_needless: Callable[[], object] = lambda: False) -> Iterator[bool]:
        """Whether this thread has the engine. It stops waiting for that once it `is_needless`."""
        has_turn = False
        try:
            with self._changed:
                self._changed.wait_for(lambda: is_needless() or not self._is_busy)
                if not is_needless():
                    has_turn = self._is_busy = True
            yield has_turn
        except BaseException:
            if has_turn:  # a step writes in place, so the cache may be torn
                self._start_over()
            raise
        finally:
            if has_turn:
                with self._changed:
                    self._is_busy = False
                    self._changed.notify_all()

    def tokens(self, request: Request) -> Iterator[Token]:
        request.allowed = request.constraint.allowed() if request.constraint else None
        self._waiting.append(request)
        try:
            while True:
                with self._turn(lambda: request.results or request.is_closed) as has_turn:
                    if has_turn:
                        self._step()
                        continue
                if not request.results:
                    return
                if isinstance(result := request.results.popleft(), Error):
                    raise result
                yield result
        finally:
            request.is_closed = True
            with self._turn(lambda: self._is_busy) as has_turn:  # or the next step ends it
                if has_turn:
                    self._settle()

    def logits(self, tokens: Sequence[int]) -> NDArray:
        """Those after each token."""
        result = np.empty((len(tokens), self._config.vocabulary), FLOAT32)
        with self._turn():
            self._settle()
            lease = self.pages.lease()
            while not self.pages.extend(lease, len(tokens)):
                self._preempt()
            for start in range(0, len(tokens), CHUNK):
                chunk = tokens[start : start + CHUNK]
                logits = self._forward(np.array([chunk], INT32), [lease], all_logits=True)
                result[start : start + CHUNK] = np.asarray(logits)[0]
                lease.tokens += chunk
            self.pages.end(lease)
        return result

    def _step(self) -> None:
        """A chunk of one prompt, and a token for each sequence that has read its prompt."""
        if self._queued and (ahead := self._queue_ahead(self._queued)):
            self._read(self._queued, is_fed=True)
            self._queued = ahead
            return
        if self._settle():
            return
        self._admit()
        unread = (x for x, lease in self._running.items() if len(x.tokens) - len(lease.tokens) > 1)
        if request := next(unread, None):
            self._feed([request])
            self._settle()
        ready = [x for x, lease in self._running.items() if len(x.tokens) - len(lease.tokens) == 1]
        self._feed(ready)

    def _settle(self) -> bool:
        """Read what is queued, and end the sequences that are closed. True if there was any."""
        queued, self._queued = self._queued, None
        if queued:
            self._read(queued, is_fed=False)
        for request in [x for x in self._running if x.is_closed]:
            self.pages.end(self._running.pop(request))
        return queued is not None

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._batch:
            if not (request := self._waiting[0]).is_closed:
                if self._running and not self.pages.can_hold(len(request.tokens) + PAGE):
                    return
                # The last token is always read, for its logits.
                lease = self._running[request] = self.pages.lease(request.tokens[:-1])
                request.cached = len(lease.tokens) if request.cached is None else request.cached
            self._waiting.popleft()

    def _preempt(self) -> None:
        """The newest sequence gives up its pages, and waits."""
        if not self._running:
            raise OutOfMemoryError("the cache has no room for one sequence")
        request, lease = self._running.popitem()
        self.pages.end(lease)
        self._waiting.appendleft(request)

    def _feed(self, requests: list[Request]) -> None:
        """Their next chunks, which are equally long. Those that end there pick a token."""
        for request in requests:
            while (lease := self._running.get(request)) and not self.pages.extend(
                lease, min(len(request.tokens), len(lease.tokens) + CHUNK)
            ):
                self._preempt()
        if not (leases := {x: self._running[x] for x in requests if x in self._running}):
            return
        chunks = [
            x.tokens[len(lease.tokens) : len(lease.tokens) + CHUNK] for x, lease in leases.items()
        ]
        logits = self._forward(np.array(chunks, INT32), [*leases.values()])
        for lease, chunk in zip(leases.values(), chunks, strict=True):
            lease.tokens += chunk
        if all(len(x.tokens) == len(lease.tokens) for x, lease in leases.items()):
            self._queued = self._pick([*leases], logits, 0)

    def _queue_ahead(self, queued: _Queued) -> _Queued | None:
        """The next step, from tokens that are still on the device, unless other work waits."""
        requests = queued.requests
        has_room = len(requests) < self._batch
        if len(requests) < len(self._running) or (self._waiting and has_room):
            return None
        if any(x.is_closed or x.constraint or len(x.tokens) + 1 >= x.most for x in requests):
            return None
        leases = [self._running[request] for request in requests]
        if not all(self.pages.extend(lease, len(lease.tokens) + 1) for lease in leases):
            return None
        return self._pick(requests, self._forward(queued.picked.ids, leases), 1)

    def _forward(self, x: Data, leases: Sequence[Lease], *, all_logits: bool = False) -> Data:
        longest = max(len(lease.tokens) for lease in leases) + x.shape[1]
        width = max(LEAST, -(-longest // PAGE))
        table = np.empty((len(leases), 2 + width), INT32)
        for row, lease in zip(table, leases, strict=True):
            pages = lease.pages[:width]
            row[:] = [len(lease.tokens), lease.slot, *pages, *pages[:1] * (width - len(pages))]
        for stage in self._stages:
            x = stage.run(x, table, all_logits=all_logits)
        return x

    def _pick(self, requests: list[Request], logits: Data, unread: int) -> _Queued:
        draws = [Draw(x.sampling, len(x.tokens) + unread, x.allowed) for x in requests]
        return _Queued(requests, self._sampler.pick(logits, draws))

    def _read(self, queued: _Queued, *, is_fed: bool) -> None:
        """`is_fed` says that the next step has taken these tokens."""
        for request, token in zip(queued.requests, queued.picked.read(), strict=True):
            if is_fed:
                self._running[request].tokens.append(token.id)
            if token.id == NOT_FINITE and not request.is_closed:
                request.fail(ModelError(_NOT_FINITE))
            if not request.is_closed:
                self._take(request, token)

    @staticmethod
    def _take(request: Request, token: Token) -> None:
        with deferred():
            request.tokens.append(token.id)
            request.results.append(token)
            if token.id in request.ends or len(request.tokens) >= request.most:
                request.is_closed = True
            elif request.constraint:
                try:
                    request.constraint.take(token.id)
                    request.allowed = request.constraint.allowed()
                except Error as error:
                    request.fail(error)
