"""Sees what a user's function and those it calls read, through Python's trace function.

A float from outside is replaced by a `FloatTracer` for the few instructions that load it.
"""

import gc
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import numpy as np

from pumice.array.lazy.floats import FloatTape, FloatTracer
from pumice.array.transforms import trees
from pumice.array.transforms.accesses import Access, Name, PathStep, Use, accesses
from pumice.array.transforms.guards import ATOMS, MISSING, PythonRead, content, item, outline
from pumice.array.transforms.reads import Place, Reads, is_library, is_users, nested, place_of
from pumice.core.errors import TracingError

_UNWATCHED = ("importlib", "logging", "pumice.lang", "pumice.array.kernels")
"""What these call is not the function's own work. A kernel brings its own guard."""
_OUTWARD = [PathStep(True, name) for name in ("shape", "ndim", "size", "dtype")]
_ENTROPY = random.SystemRandom.getrandbits.__code__  # which seeds NumPy's generators
_MOST_VARYING = 64

_watchers: ContextVar[tuple["Watcher", ...]] = ContextVar("watchers", default=())


def _local(frame: FrameType, name: str, default: Any) -> Any:
    return frame.f_locals.get(name, default)


class Watcher:
    def __init__(self, sums: FloatTape | None) -> None:
        """Without `sums`, floats stay as they are."""
        self.reads, self._sums = Reads(), sums
        self.floats: dict[PythonRead, FloatTracer] = {}
        self.is_complete = True
        """False if a debugger took over."""
        self.has_entropy = False
        self._inner: set[CodeType] = set()
        self._loose: set[Any] = set()
        self._stores: list[Place] = []

    def enter(self, code: CodeType) -> None:
        self._inner.update(nested(code))
        is_known = code in self.reads.closures or code in self._inner
        if not is_known and set(code.co_freevars) - {"__class__"}:
            for x in gc.get_referrers(code):  # slow, but rare: no path has led to its function
                if type(x) is FunctionType:
                    self.reads.admit(x)

    def _roots(self, frame: FrameType, root: Name) -> list[Place]:
        """Several, if closures with the same code hold the same value. None for a local."""
        if root.scope == "global":
            return [(dict.get, frame.f_globals, root.name)]
        if root.scope == "module":
            names = root.name, f"{frame.f_globals.get('__package__')}.{root.name}".rstrip(".")
            return [(dict.get, sys.modules, name) for name in names if name in sys.modules]
        closures = self.reads.closures.get(frame.f_code, ()) if root.scope == "cell" else ()
        cells = {id(x[root.name]): x[root.name] for x in closures if root.name in x}
        value = _local(frame, root.name, MISSING)
        return [(content, x, None) for x in cells.values() if content(x, None, MISSING) is value]

    def _index(self, frame: FrameType, name: Name) -> Any:
        for place in (roots := self._roots(frame, name)):
            self.reads.note(place, name.name)
        names = frame.f_globals if roots and name.scope == "global" else frame.f_locals
        if not isinstance(value := names.get(name.name, MISSING), ATOMS):
            self.reads.open(value, name.name)
        return value

    def see(self, frame: FrameType, access: Access, *, is_handed: bool) -> tuple[Any, Any]:
        """Its value, and what puts a float back, if any. `is_handed` to code that is watched."""
        reads, is_used = self.reads, not access.is_idle
        if access.root is None:
            self._loose.update(access.steps)
            return MISSING, None
        roots = self._roots(frame, access.root)
        for other in roots[1:]:
            reads.note(other, access.root.name, is_used=is_used)
        local: Place = (_local, frame, access.root.name)
        trail, value, label = reads.follow(
            access, (roots or [local])[0], partial(self._index, frame), is_outside=bool(roots)
        )
        place, rest = trail[-1], access.steps[len(trail) - 1 :]
        self._loose.update(x for x in rest[1:] if x.is_attribute)
        for step in (x for x in rest[1:] if type(x.key) is Name):
            self._index(frame, step.key)
        is_outside = id(place[1]) in reads.outside if len(trail) > 1 else bool(roots)
        if access.use in (Use.STORE, Use.UPDATE) and not rest:
            if is_outside:
                if access.use is Use.UPDATE:
                    reads.note(place, label, is_used=False)
                    reads.open(value, label, is_used=False)
                if access.use is Use.STORE or isinstance(value, ATOMS):
                    reads.store(place)
                self._stores.append(place)
            return MISSING, None

        may_vary = self._sums is not None and is_used and not rest and len(roots) < 2
        read = None
        if is_outside and not (value is MISSING and len(trail) == 1):
            read = reads.note(place, label, is_used=is_used, is_pinned=False)
        if place[0] is not _local:
            trail[0] = trail[0] if access.root.scope == "global" else local
        undo = None
        if may_vary and (twin := self._twin(value, read, access, label)) is not None:
            undo = _lend(trail, twin)
        if undo is None:
            if read is not None:
                read.is_pinned = True
            is_outward = isinstance(value, np.ndarray) and bool(rest) and rest[0] in _OUTWARD
            if not is_outward and (rest or not (is_handed or access.use is Use.ALIAS)):
                is_bound = type(value) is MethodType and not is_users(value)
                whole = value.__self__ if is_bound else value
                is_used = is_used and (access.use is not Use.STORE or len(rest) > 1)
                reads.open(whole, label, is_used=is_used, objects=access.is_reflected)
        return MISSING if rest else value, undo

    def _twin(self, value: Any, read: PythonRead | None, access: Access, label: str) -> Any:
        """`value` with stand-ins for its floats, or None."""
        if type(value) is float:
            return None if read is None or value is not read.value else self._varying(read)
        is_plain = type(value) in (list, tuple) or trees.is_named_tuple(value)
        if access.use is not Use.ITERATE or not is_plain or id(value) not in self.reads.outside:
            return None
        if not 0 < len(value) <= _MOST_VARYING or any(type(x) is not float for x in value):
            return None
        self.reads.note((outline, value, None), label)
        places = ((item, value, i) for i in range(len(value)))
        parts = [self.reads.note(place, label, is_pinned=False) for place in places]
        pairs = zip(parts, value, strict=True)
        return [self._varying(part) if part and part.value is x else x for part, x in pairs]

    def _varying(self, read: PythonRead) -> FloatTracer:
        assert self._sums is not None
        if read not in self.floats:
            self.floats[read] = self._sums.given(read.value)
        return self.floats[read]

    def finish(self) -> None:
        """An attribute of a computed object counts as read on each outside object that has it."""
        reads, done = self.reads, 0
        while self._loose and (fresh := list(reads.outside.values())[done:]):
            done += len(fresh)
            for place in filter(None, (place_of(x, y) for x in fresh for y in self._loose)):
                get, owner, name = place
                is_foreign = get is not getattr and isinstance(owner, dict) and is_library(owner)
                if not is_foreign and (value := get(owner, name, MISSING)) is not MISSING:
                    reads.note(place, str(name))
                    reads.open(value, str(name))
        logs = [x for x in self.reads.outside.values() if type(x) is list and self.floats]
        self._stores += [
            (item, x, i) for x in logs for i, y in enumerate(x) if type(y) is FloatTracer
        ]
        for get, owner, key in self._stores:
            if type(value := get(owner, key, None)) is FloatTracer and value.sums is self._sums:
                _put((get, owner, key), value.sums.values[value.position])


def _put(place: Place, value: Any) -> None:
    get, owner, key = place
    if get is _local:
        owner.f_locals[key] = value
    elif get is content:
        owner.cell_contents = value
    elif get is not getattr:
        kind: Any = next(x for x in (dict, list, type(owner)) if isinstance(owner, x))
        kind.__setitem__(owner, key, value)  # a subclass is not to notice
    elif isinstance(owner, type):
        type.__setattr__(owner, key, value)
    else:
        object.__setattr__(owner, key, value)


def _lend(trail: list[Place], twin: Any) -> Callable[[], None] | None:
    """Puts `twin` at the end of `trail`. Returns what undoes that, or None if it cannot be done."""
    get, owner, key = place = trail[-1]
    if isinstance(owner, tuple):
        parts = list(owner)
        parts[key] = twin
        return _lend(trail[:-1], tuple.__new__(type(owner), parts))
    old = get(owner, key, MISSING)
    is_inherited = get is getattr and key not in getattr(owner, "__dict__", (key,))
    is_inherited = is_inherited and getattr(type(owner), key, old) is old
    try:
        _put(place, twin)
    except (AttributeError, TypeError):
        return None

    def undo() -> None:
        if get(owner, key, MISSING) is not twin:  # another thread has assigned meanwhile
            return
        if is_inherited:
            (type.__delattr__ if isinstance(owner, type) else object.__delattr__)(owner, key)
        else:
            _put(place, old)

    return undo


class _Hook:
    """The trace function. That of a debugger or of coverage, `previous`, still gets its events."""

    def __init__(self) -> None:
        self.previous: Any = sys.gettrace()
        self.loans: list[tuple[FrameType, int, Callable[[], None]]] = []
        self._is_paused = False
        self._libraries: dict[int, bool] = {}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = None
        if self.previous is not None:
            theirs = self.previous(frame, event, argument)
            sys.settrace(self)  # coverage installs itself again at each call
        if self._is_paused:
            return theirs
        names = frame.f_globals
        if str(names.get("__name__")).startswith(_UNWATCHED):
            self._is_paused = True
            return partial(self._pause, [theirs])
        if (is_theirs := self._libraries.get(id(names))) is None:
            is_theirs = self._libraries[id(names)] = is_library(names)
        if is_theirs:
            if frame.f_code is _ENTROPY and frame.f_back and not is_library(frame.f_back.f_globals):
                for watcher in _watchers.get():
                    watcher.has_entropy = True
            return theirs
        for watcher in _watchers.get():
            watcher.enter(frame.f_code)
        frame.f_trace = partial(self._step, [theirs], accesses(frame.f_code), set())
        frame.f_trace_opcodes = True
        return frame.f_trace

    def _pause(self, theirs: list[Any], frame: FrameType, event: str, argument: Any) -> None:
        self._is_paused = event != "return"
        if theirs[0] is not None:
            theirs[0] = theirs[0](frame, event, argument) or theirs[0]

    def _step(
        self,
        theirs: list[Any],
        paths: dict[int, list[Access]],
        watched: set[Access],
        frame: FrameType,
        event: str,
        argument: Any,
    ) -> None:
        """`watched` are the paths of this frame that have led to a user's function."""
        loans = self.loans
        while loans and loans[-1][0] is frame:
            if event in ("opcode", "line") and frame.f_lasti <= loans[-1][1]:
                break
            loans.pop()[2]()
        if event != "opcode":
            if theirs[0] is not None:
                theirs[0] = theirs[0](frame, event, argument) or theirs[0]
            return
        for access in paths.get(frame.f_lasti, ()):
            for watcher in reversed(_watchers.get()):  # only the outermost lends
                value, undo = watcher.see(frame, access, is_handed=access.callee in watched)
                (watched.add if is_users(value) else watched.discard)(access)
                if undo is not None:
                    loans.append((frame, access.last, undo))


@contextmanager
def watching(name: str, given: Iterable[Any], sums: FloatTape | None = None) -> Iterator[Watcher]:
    """`given` are the function and its arguments. Raises if it draws from a host's generator."""
    watcher, outer = Watcher(sums), _watchers.get()
    for x in given:
        watcher.reads.admit(x)
    hook: Any = sys.gettrace() if outer else _Hook()
    token = _watchers.set((*outer, watcher))
    try:
        if not outer:
            sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for one at `settrace`
            sys.settrace(hook)
        yield watcher
    finally:
        watcher.is_complete = sys.gettrace() is hook
        if not outer:
            if watcher.is_complete:
                sys.settrace(hook.previous)
            while hook.loans:
                hook.loans.pop()[2]()
        _watchers.reset(token)
        watcher.finish()
    if watcher.has_entropy or watcher.reads.has_drawn():
        raise TracingError(
            f"{name}: the function draws from a random generator of NumPy or Python, and would "
            "repeat those numbers; make one with `pumice.array.random.default_rng` outside it"
        )
