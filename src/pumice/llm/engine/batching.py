"""Continuous batching: sequences join and leave between any two steps.

There is no thread of its own. Whoever waits for a token takes a step for all sequences.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import NamedTuple, Protocol
from weakref import WeakSet

import numpy as np

from pumice.core.dtypes import FLOAT32, INT32, NDArray
from pumice.core.errors import Error, ModelError, OutOfMemoryError
from pumice.core.interrupts import deferred
from pumice.llm.checkpoint import Config, Delta
from pumice.llm.engine.pages import Lease, Pages
from pumice.llm.engine.placement import CHUNK, logit_rows
from pumice.llm.engine.sampling import NOT_FINITE, Draw, Picked, Sampler, Sampling, Token
from pumice.llm.engine.stages import Stage
from pumice.llm.models.caches import PAGE
from pumice.runtime.arrays import Data

_MOST_UNREAD = 32
_PATIENCE = 0.1  # seconds, in case an interrupt has kept a bell from ringing
_LEAST_WIDTH = 9  # pages. Fewer get another plan, and a reply would stall when it outgrew that.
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
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)
    """It tells the reader that a turn has ended."""
    has_failed: bool = False

    @property
    def is_wanted(self) -> bool:
        """One that its reader has left is not decoded further until the reader comes back."""
        return not self.is_closed and len(self.results) < _MOST_UNREAD

    def take(self, token: Token) -> None:
        with deferred():
            self.tokens.append(token.id)
            self.results.append(token)
            if token.id in self.ends or len(self.tokens) >= self.most:
                self.is_closed = True
            elif self.constraint:
                try:
                    self.constraint.take(token.id)
                    self.allowed = self.constraint.allowed()
                except Error as error:
                    self.fail(error)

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
        self._sampler, self._lock = (
            Sampler(config.vocabulary, stages[-1].executor),
            threading.Lock(),
        )
        self._requests: list[Request] = []
        """The oldest first. Those that are not running wait. Any thread may append one."""
        self._suspect: Request | None = None
        """That which an error in this step is put down to."""
        self._start_over()
        _engines.add(self)

    def _start_over(self) -> None:
        """With an empty cache. Running sequences read their tokens again, and lose nothing."""
        self._running: dict[Request, Lease] = {}
        self._queued: _Queued | None = None
        for stage in self._stages:
            stage.clear()

        def reserve(pages: int, slots: int, stages: Sequence[Stage] = self._stages) -> None:
            for stage in stages:
                stage.reserve(pages, slots)

        is_recurrent = any(isinstance(layer, Delta) for layer in self._config.layers)
        self.pages = Pages(self._most_pages, self._batch, reserve, is_recurrent=is_recurrent)
        self._is_torn = False

    def _try_turn(self, work: Callable[[], bool]) -> bool:
        """False if another thread has the turn. Waiting for the lock could take as long as a reply.

        Work writes in place. Unless it says that it ended well, the next gets an empty cache.
        """
        has_turn = False
        try:
            with deferred():
                has_turn = self._lock.acquire(blocking=False)
            if has_turn:
                if self._is_torn:
                    self._start_over()
                self._is_torn = True
                self._is_torn = not work()
        finally:
            if has_turn:
                self._lock.release()
                for request in [x for x in self._requests.copy() if x.bell.empty()]:
                    request.bell.put(None)
        return has_turn

    def upload(self) -> None:
        """Run a token through the GPUs, which then have the weights."""
        if all(stage.executor.device for stage in self._stages):
            self.logits([0])

    def tokens(self, request: Request) -> Iterator[Token]:
        """Its end only marks the request, since a collection may end it, which must not wait."""
        request.allowed = request.constraint.allowed() if request.constraint else None
        try:
            self._requests.append(request)
            while True:
                is_last = request.is_closed
                try:
                    result = request.results.popleft()
                except IndexError:
                    if is_last:
                        return
                    if not self._try_turn(partial(self._advance, request)):
                        with suppress(Empty):
                            request.bell.get(timeout=_PATIENCE)
                    continue
                if isinstance(result, Error):
                    raise result
                yield result
        finally:
            request.is_closed = True

    def logits(self, tokens: Sequence[int]) -> NDArray:
        """Those after each token."""
        result = np.empty((len(tokens), self._config.vocabulary), FLOAT32)

        def fill() -> bool:
            if not self._guarded(self._settle):
                self._start_over()
            lease = self.pages.lease()
            while not self.pages.extend(lease, len(tokens)):
                self._preempt()
            step = min(CHUNK, logit_rows(self._config.vocabulary))
            for start in range(0, len(tokens), step):
                chunk = tokens[start : start + step]
                logits = self._forward(np.array([chunk], INT32), [lease], all_logits=len(chunk) > 1)
                result[start : start + step] = np.asarray(logits)[0]
                lease.tokens += chunk
            self.pages.end(lease)
            return bool(np.isfinite(result[:, 0]).all())

        while not self._try_turn(fill):
            time.sleep(_PATIENCE / 100)
        return result

    def _advance(self, request: Request) -> bool:
        """Another thread's step may have served `request` while it waited for its turn."""
        return bool(request.results) or request.is_closed or self._guarded(self._step)

    def _guarded(self, work: Callable[[], object]) -> bool:
        """Whether it ended. A request gets a second try, since another may have left it a NaN in
        a page, or too little memory."""
        self._suspect = None
        try:
            work()
        except Error as error:
            if (request := self._suspect) is None:
                raise
            if request.has_failed:
                request.fail(error)
            request.has_failed = True
            return False
        return True

    def _step(self) -> None:
        """A chunk of one prompt, and a token for each sequence that has read its prompt."""
        if self._queued and (ahead := self._queue_ahead(self._queued)):
            self._read(self._queued, is_fed=True)
            self._queued = ahead
            return
        if self._settle():
            return
        self._admit()
        if reader := next((x for x, count in self._unread().items() if count > 1), None):
            self._feed([reader])
            self._settle()
        self._feed([request for request, count in self._unread().items() if count == 1])

    def _unread(self) -> dict[Request, int]:
        """For each running sequence that is wanted, the tokens that the cache lacks."""
        running = self._running.items()
        return {x: len(x.tokens) - len(lease.tokens) for x, lease in running if x.is_wanted}

    def _waiting(self) -> list[Request]:
        return [x for x in self._requests if x not in self._running and x.is_wanted]

    def _settle(self) -> bool:
        """Read what is queued, and end the sequences that are closed. True if there was any."""
        queued, self._queued = self._queued, None
        if queued:
            self._read(queued, is_fed=False)
        for request in [x for x in self._requests if x.is_closed]:
            self._requests.remove(request)
        for request in [x for x in self._running if x.is_closed]:
            self.pages.end(self._running.pop(request))
        return queued is not None

    def _admit(self) -> None:
        for request in self._waiting():
            while self._running and not self._has_room(request):
                if all(x.is_wanted for x in self._running):
                    return
                self._preempt()
            self._suspect = request
            # The last token is always read, for its logits.
            lease = self._running[request] = self.pages.lease(request.tokens[:-1])
            request.cached = len(lease.tokens) if request.cached is None else request.cached

    def _has_room(self, request: Request) -> bool:
        more = *self._unread().values(), len(request.tokens)
        return len(self._running) < self._batch and self.pages.can_hold(*more)

    def _preempt(self) -> None:
        """A sequence that nobody reads gives up its pages, or else the newest."""
        if not self._running:
            raise OutOfMemoryError("the cache has no room for one sequence")
        request = min(reversed(self._running), key=lambda x: x.is_wanted)
        self.pages.end(self._running.pop(request))

    def _feed(self, requests: list[Request]) -> None:
        """Their next chunks, which are equally long. Those that end there pick a token."""
        for request in requests:
            self._suspect = request
            while (lease := self._running.get(request)) and not self.pages.extend(
                lease, min(len(request.tokens), len(lease.tokens) + CHUNK)
            ):
                self._preempt()
        if not (leases := {x: self._running[x] for x in requests if x in self._running}):
            return
        chunks = [x.tokens[len(own.tokens) : len(own.tokens) + CHUNK] for x, own in leases.items()]
        logits = self._forward(np.array(chunks, INT32), [*leases.values()])
        for lease, chunk in zip(leases.values(), chunks, strict=True):
            lease.tokens += chunk
        if all(len(x.tokens) == len(lease.tokens) for x, lease in leases.items()):
            self._queued = self._pick([*leases], logits, 0)

    def _queue_ahead(self, queued: _Queued) -> _Queued | None:
        """The next step, from tokens that are still on the device, unless other work waits."""
        requests = queued.requests
        if [x for x in self._running if x.is_wanted or x.is_closed] != requests:
            return None
        if len(requests) < self._batch and self._waiting():
            return None
        if any(x.is_closed or x.constraint or len(x.tokens) + 1 >= x.most for x in requests):
            return None
        leases, self._suspect = [self._running[request] for request in requests], requests[-1]
        if not all(self.pages.extend(lease, len(lease.tokens) + 1) for lease in leases):
            return None
        return self._pick(requests, self._forward(queued.picked.ids, leases), 1)

    def _forward(self, x: Data, leases: Sequence[Lease], *, all_logits: bool = False) -> Data:
        longest = max(len(lease.tokens) for lease in leases) + x.shape[1]
        width = max(_LEAST_WIDTH, -(-longest // PAGE))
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
        self._suspect = queued.requests[-1]
        for request, token in zip(queued.requests, queued.picked.read(), strict=True):
            if token.id == NOT_FINITE:
                self._suspect = request
                raise ModelError(_NOT_FINITE)
            if is_fed:
                self._running[request].tokens.append(token.id)
            if not request.is_closed:
                request.take(token)


def _unlock_all() -> None:
    """A forked process lacks the thread that had the turn. Its step counts as torn."""
    for engine in _engines:
        engine._lock = threading.Lock()


_engines = WeakSet[Engine]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
