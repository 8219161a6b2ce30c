"""`jit`: a function is traced once for each kind of arguments, and then recorded as one node."""

import functools
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from pumice.array.lazy import tracing
from pumice.array.transforms.open_sizes import Axis
from pumice.array.transforms.replays import JitCall, NeedsRealNumbers, Replay, take_apart
from pumice.core.sizes import LEAST_SYMBOLIC

P = ParamSpec("P")
R = TypeVar("R")

_MOST_REPLAYS = 256
_MOST_ALIKE = 16
_MANY_TRACES = 10
_LONGEST_WAIT = 5.0  # seconds


def _in_front(replay: Replay, others: Sequence[Replay]) -> list[Replay]:
    return [replay, *others[: _MOST_ALIKE - 1]]


class _Family:
    """The traces for arguments that differ only in their sizes.

    The first is for exact sizes. An axis that has then had another size is left open.
    """

    def __init__(self, call: JitCall) -> None:
        self._shapes = [x.shape for x in call.arrays]
        self._varied, self._fixed = set[Axis](), set[Axis]()
        self._general: list[Replay] = []

    def fitted(self, call: JitCall) -> tuple[Replay, tuple[Replay, list[Any]]] | None:
        for general in self._general:
            if (replay := general.resized(call)) and (fitted := replay.fitted(call)):
                return replay, fitted
        return None

    def trace(self, function: Callable[..., Any], call: JitCall) -> Replay:
        shapes = [x.shape for x in call.arrays]
        for i, (old, new) in enumerate(zip(self._shapes, shapes, strict=True)):
            self._varied.update((i, axis) for axis in range(len(old)) if old[axis] != new[axis])
        varied = sorted(self._varied - self._fixed)
        if axes := [(i, axis) for i, axis in varied if shapes[i][axis] >= LEAST_SYMBOLIC]:
            with suppress(NeedsRealNumbers):
                replay = Replay(function, call, axes)
                self._fixed |= replay.sizes.fixed
                if replay.is_reusable:
                    self._general = _in_front(replay, self._general)
                return replay
        replay = _exact_trace(function, call)
        self._fixed.update(axes)  # only now is it known that the tracers were at fault
        return replay


def _exact_trace(function: Callable[..., Any], call: JitCall) -> Replay:
    with suppress(NeedsRealNumbers):
        return Replay(function, call)
    return Replay(function, call, varies=False)


def _warn_of_traces(function: Callable[..., Any], last: Replay, alike: Sequence[Replay]) -> None:
    if last.advanced:
        reason = f"it changes `{last.advanced[0]}` and also uses it"
    elif not alike:
        reason = "an argument that is neither an array nor a float keeps changing"
    elif culprit := alike[0].guard.culprit:
        reason = f"`{culprit}` keeps changing"
    else:
        reason = "a value that its Python code needs keeps changing"
    warnings.warn(
        f"jit: {getattr(function, '__name__', 'the function')} has been traced {_MANY_TRACES} "
        f"times for the same shapes, because {reason}; make that a Pumice array",
        stacklevel=5,
    )


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Trace `function` once, and replay it at the cost of one operation.

    Arrays and floats may change between calls. Once a size has changed, one more trace serves all
    sizes. Another dtype, or any other argument, traces again. The same goes for the globals,
    closure variables, attributes and items that it reads.
    """
    replays: dict[Hashable, list[Replay]] = {}
    families: dict[Hashable, _Family] = {}
    traces = Counter[Hashable]()
    lock, turn = threading.Lock(), threading.RLock()
    writes_outside: bool | None = None  # until a trace tells

    def keep(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
        with lock:
            table[key] = value
            if len(table) > _MOST_REPLAYS:
                del table[next(iter(table))]

    def traced(call: JitCall, family: _Family, alike: list[Replay]) -> Replay:
        nonlocal writes_outside
        replay = family.trace(function, call)
        writes_outside = writes_outside or replay.writes_outside
        if replay.is_reusable:
            keep(replays, call.key, _in_front(replay, alike))
            keep(families, call.kind, family)
        shapes = tuple([(x.shape, x.dtype, x.device) for x in call.arrays])
        keep(traces, shapes, count := traces[shapes] + 1)
        if count == _MANY_TRACES:
            _warn_of_traces(function, replay, alike)
        return replay

    def run(call: JitCall) -> Any:
        for replay in (alike := replays.get(call.key, [])):
            if (fitted := replay.fitted(call)) is not None:
                return fitted[0](call, fitted[1])
        family = families.get(call.kind) or _Family(call)
        if found := family.fitted(call):
            replay, fitted = found
            keep(replays, call.key, _in_front(replay, alike))
            return fitted[0](call, fitted[1])
        replay = traced(call, family, alike)
        return replay(call, replay.tape.values)

    @functools.wraps(function)
    def replayed(*args: P.args, **kwargs: P.kwargs) -> Any:
        if tracing.active.get() is not None:
            return function(*args, **kwargs)
        call = take_apart((args, kwargs))
        if writes_outside is False:
            return run(call)
        # While it is traced, the arrays that it assigns to hold tracers. The wait for a first
        # trace is bounded, because that may itself be waiting for this thread.
        try:
            turn.acquire(timeout=-1 if writes_outside else _LONGEST_WAIT)
            return run(call)
        finally:
            with suppress(RuntimeError):  # it has not got the lock
                turn.release()

    return replayed
