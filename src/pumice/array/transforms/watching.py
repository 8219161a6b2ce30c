"""Sees what a user's function and those it calls read, through Python's trace function."""

import gc
import io
import math
import random
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.lazy.floats import FloatTape, FloatTracer, NumberTracer, is_traceable
from pumice.array.lazy.sizes import SizeTracer, open_tape
from pumice.array.lazy.tracing import TapeTrace
from pumice.array.transforms import trees
from pumice.array.transforms.accesses import Access, Name, PathStep, Use, accesses, resolved
from pumice.array.transforms.generators import entropy_caller, is_generator
from pumice.array.transforms.guards import (
    ATOMS,
    CONTAINERS,
    LENGTH,
    MISSING,
    PythonRead,
    content,
    item,
    outline,
)
from pumice.array.transforms.objects import (
    Place,
    is_foreign,
    is_library,
    is_users,
    nested,
    place_of,
    users_classes,
)
from pumice.array.transforms.reads import BY_NAME, Followed, Reads
from pumice.array.transforms.substitution import (
    Substitution,
    length_of,
    local,
    remove_tracers,
    substituted,
    substitution,
    type_of,
)
from pumice.core.errors import TracingError

_UNWATCHED = ("importlib", "logging", "pumice.lang", "pumice.array.kernels")
"""What these call is not the function's own work. A kernel brings its own guard."""
_OUTWARD = [PathStep(True, name) for name in ("shape", "ndim", "size", "dtype")]
_FLOATS = (float, np.floating)
_MOST_TRACED = 64
"""The longest list of floats whose items become tracers."""
_LONGEST_WAIT = 5.0 if sys.version_info >= (3, 12) else 0.0  # seconds
_IS_3_12 = sys.version_info[:2] == (3, 12)
"""It crashes if a frame with `f_trace_opcodes` runs untraced while another thread traces."""

_watchers: ContextVar[tuple["Watcher", ...]] = ContextVar("watchers", default=())


class _Turn:
    """From 3.12 on, CPython turns opcode events on and off for all threads at once.

    A thread goes on without its turn only once no trace makes progress, since the traced function
    may itself be waiting for that thread.
    """

    def __init__(self) -> None:
        self._lock, self.calls = threading.RLock(), 0

    def take(self) -> None:
        seen = -1
        while seen != (seen := self.calls) and not self._lock.acquire(timeout=_LONGEST_WAIT):
            if not _LONGEST_WAIT:
                return

    def give_back(self) -> None:
        with suppress(RuntimeError):  # it has not got the lock
            self._lock.release()


_turn = _Turn()


def _is_traceable_number(x: Any) -> bool:
    """Not NaN, which a container finds by its identity."""
    return is_traceable(x) and isinstance(x, _FLOATS) and not math.isnan(x)


def _function_of(attribute: Any) -> Any:
    """The function within a class's property, class method or static method."""
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, classmethod | staticmethod) else attribute


class Watcher:
    def __init__(self, tape: FloatTape | None) -> None:
        """Without a `tape`, floats from outside stay as they are."""
        self.reads, self._tape = Reads(), tape
        self.reads.generators.admit_defaults()
        self.floats: dict[PythonRead, int] = {}
        """The reads that are inputs, each with its position on the tape."""
        self.is_complete = True
        """False if a debugger took over."""
        self.needs_ints = False
        """Whether the function may have told a traced size from an int, or hidden one."""
        self._inner: set[CodeType] = set()
        self._kinds: dict[type, list[type]] = {}
        self._methods: set[tuple[CodeType, type]] = set()
        self._loose: dict[tuple[str, bool], int] = {}
        """The attributes of computed objects, each with how many outside objects were asked."""
        self._stores: list[Place] = []
        self._comparing: set[tuple[CodeType, int]] = set()
        """The lines that compare floats with `is`."""

    def enter(self, frame: FrameType) -> None:
        code, reads = frame.f_code, self.reads
        if code.co_argcount:
            self._enter_method(code, local(frame, code.co_varnames[0], None))
        self._inner.update(nested(code))
        is_known = code in reads.closures or code in self._inner
        if not is_known and set(code.co_freevars) - {"__class__"}:
            for x in gc.get_referrers(code):  # slow, but rare: no path has led to its function
                if type(x) is FunctionType:
                    reads.admit(x)

    def _classes(self, x: Any) -> list[type]:
        """Its `users_classes`, which all count as outside."""
        kind = x if issubclass(type(x), type) else type(x)
        if (found := self._kinds.get(kind)) is None:
            found = self._kinds[kind] = users_classes(kind)
            for y in found:
                self.reads.admit(y)
        return found

    def _enter_method(self, code: CodeType, owner: Any) -> None:
        """No path names a property's getter, `__call__`, or the method that `super` finds."""
        if not (classes := self._classes(owner)):
            return
        if code.co_name.startswith("__") and id(owner) in self.reads.outside:
            self.reads.note((getattr, owner, "__class__"), "__class__")
        if (code, classes[0]) not in self._methods:
            self._methods.add((code, classes[0]))
            members = [(name, _function_of(y)) for x in classes for name, y in vars(x).items()]
            for name in (name for name, y in members if is_users(y) and y.__code__ is code):
                for place in filter(None, (place_of(x, PathStep(True, name)) for x in classes)):
                    self.reads.note(place, f"{place[1].__name__}.{name}")

    def _roots(self, frame: FrameType, root: Name) -> list[Place]:
        """Several, if closures with the same code hold the same value. None for a local."""
        if root.scope == "global":
            return [(dict.get, frame.f_globals, root.name)]
        if root.scope == "globals":
            return [(item, (frame.f_globals,), 0)]
        if root.scope == "module":
            names = root.name, f"{frame.f_globals.get('__package__')}.{root.name}".rstrip(".")
            return [(dict.get, sys.modules, name) for name in names if name in sys.modules]
        closures = self.reads.closures.get(frame.f_code, ()) if root.scope == "cell" else ()
        cells = {id(x[root.name]): x[root.name] for x in closures if root.name in x}
        value = local(frame, root.name, MISSING)
        return [(content, x, None) for x in cells.values() if content(x, None, MISSING) is value]

    def _index(self, frame: FrameType, name: Name, *, is_key: bool = True) -> Any:
        """Unless it `is_key` of a place that is guarded, a tracer stays one."""
        for place in (roots := self._roots(frame, name)):
            self.reads.note(place, name.name)
        get, owner, key = roots[0] if roots else (local, frame, name.name)
        if isinstance(value := get(owner, key, MISSING), NumberTracer):
            return value.concrete() if is_key else value
        self.reads.open(value, name.name)
        return value

    def _follow(self, frame: FrameType, access: Access) -> tuple[Followed, bool]:
        """With whether its root is certain."""
        assert access.root is not None
        root, *others = self._roots(frame, access.root) or [(local, frame, access.root.name)]
        for other in others:
            self.reads.note(other, access.root.name, is_used=not access.is_idle)
        index = partial(self._index, frame)
        return self.reads.follow(access, root, index, is_outside=root[0] is not local), not others

    def see(self, frame: FrameType, access: Access, callee: Any) -> tuple[Any, Substitution | None]:
        """Its value, and what to load in its place. It is an argument of `callee`, if known."""
        reads, is_used = self.reads, not access.is_idle
        if access.root is None:
            for step in access.steps:
                self._spread(step.key, is_used)
            return MISSING, None
        for paths in access.identities:
            if all(isinstance(self._follow(frame, x)[0].value, _FLOATS) for x in paths):
                self._comparing.add((frame.f_code, frame.f_lineno))
        found, is_certain = self._follow(frame, access)
        trail, value, label, is_outside = found
        place, rest = trail[-1], access.steps[len(trail) - 1 :]
        keys = [
            resolved(x.key, partial(self._index, frame, is_key=not i and type(value) is not Array))
            for i, x in enumerate(rest)
        ]
        for step in (x for x in rest[1:] if x.is_attribute):
            self._spread(step.key, is_used)
        if access.use in (Use.STORE, Use.UPDATE) and not rest:
            if is_outside:
                if access.use is Use.UPDATE:
                    reads.note(place, label, is_used=False)
                    reads.open(value, label, is_used=False)
                if access.use is Use.STORE or isinstance(value, ATOMS):
                    reads.store(place)
                self._stores.append(place)
            return MISSING, None
        if value is MISSING and access.root.scope == "global" and len(trail) == 1:
            return self._builtin(frame, access, callee)

        read = None
        if is_outside and not (value is MISSING and len(trail) == 1):
            read = reads.note(place, label, is_used=is_used, is_concrete=False)
        self._classes(value)
        if any(x is value or x is callee for x in BY_NAME):
            reads.names.update(x for x in (value, *frame.f_code.co_consts) if type(x) is str)
        if value is np.random.RandomState or (callee is np.random.RandomState and value is None):
            reads.generators.discards_entropy = bool(access.arguments)

        def take_value() -> None:
            if read is not None:
                read.is_concrete = True
            self._open(access, value, label, rest, keys, callee)

        new = None
        if not rest and self._needs_values(frame):
            new = value.concrete() if isinstance(value, NumberTracer) else None
        elif not rest and self._tape and is_used and is_certain:
            new = self._traced(value, read, access, label)
        change = None if new is None else substitution(trail, access.loads, new, take_value)
        if change is None:
            take_value()
        return MISSING if rest else value, change

    def _builtin(
        self, frame: FrameType, access: Access, callee: Any
    ) -> tuple[Any, Substitution | None]:
        place: Place = dict.get, frame.f_builtins, access.name
        value = MISSING if access.steps else frame.f_builtins.get(access.name, MISSING)
        is_called = callee is map or (access.loads[0].is_called and access.arguments != 3)
        if value is type and is_called:
            return value, substitution([place], access.loads, type_of, lambda: None)
        if value is len and is_called and open_tape():
            return value, substitution([place], access.loads, length_of, lambda: None)
        return value, None

    def _needs_values(self, frame: FrameType | None) -> bool:
        """Whether a tracer could end up in a cache of `functools`, or as an operand of `is`."""
        while frame and (self.reads.cached or self._comparing):
            if (
                frame.f_code in self.reads.cached
                or (frame.f_code, frame.f_lineno) in self._comparing
            ):
                return True
            frame = frame.f_back
        return False

    def _open(
        self, access: Access, x: Any, label: str, rest: list[PathStep], keys: list[Any], callee: Any
    ) -> None:
        """`x` is where the path stopped being plain, and `rest` are the steps after that."""
        reads = self.reads
        is_handed = not rest and (is_users(callee) or access.use is Use.ALIAS)
        if not is_handed or callable(x):
            reads.generators.use(x, keys[0] if rest and rest[0].is_attribute else None)
        if is_handed or (isinstance(x, np.ndarray) and rest and rest[0] in _OUTWARD):
            return
        is_used = not access.is_idle and (access.use is not Use.STORE or len(rest) > 1)
        if access.is_dropped and is_foreign(x.__self__ if type(x) is MethodType else x):
            is_used = False  # as in `queue.put(x)`
        if callee is len and not rest and type(x) in (*CONTAINERS, np.ndarray):
            if id(x) in reads.outside:
                reads.note((outline, x, LENGTH), label, is_used=is_used)
        elif isinstance(x, io.IOBase) and id(x) in reads.outside:
            if callee is next or access.use is Use.ITERATE or str(access.name).startswith("read"):
                reads.iterators.append(label)
        elif rest and not rest[0].is_attribute:
            reads.open_slice(x, keys[0], label, is_used=is_used, objects=access.is_reflected)
        else:
            reads.open(x, label, is_used=is_used, objects=access.is_reflected)

    def _traced(self, value: Any, read: PythonRead | None, access: Access, label: str) -> Any:
        """`value` with tracers for its floats, or None."""
        if _is_traceable_number(value) or (type(value) is np.ndarray and is_traceable(value)):
            if read is None or value is not read.value:
                return None
            if type(value) is np.ndarray:  # a tracer could not follow what NumPy does in place
                if access.use is not Use.OPERAND:
                    return None
                contents = self.reads.note((outline, value, None), label, is_concrete=False)
                if contents is None or contents.is_concrete or contents.is_changed():
                    return None
            return self._tracer(read)
        is_plain = type(value) in (list, tuple) or trees.is_named_tuple(value)
        if access.use is not Use.ITERATE or not is_plain or id(value) not in self.reads.outside:
            return None
        if not 0 < len(value) <= _MOST_TRACED or not all(map(_is_traceable_number, value)):
            return None
        self.reads.note((outline, value, None), label)
        places = ((item, value, i) for i in range(len(value)))
        parts = [self.reads.note(place, label, is_concrete=False) for place in places]
        pairs = zip(parts, value, strict=True)
        return [self._tracer(part) if part and part.value is x else x for part, x in pairs]

    def _tracer(self, read: PythonRead) -> FloatTracer:
        assert self._tape is not None
        if read not in self.floats:
            self.floats[read] = self._tape.given(read.value)
        return self._tape.tracer(self.floats[read])

    def _spread(self, name: str, is_used: bool) -> None:
        """An attribute of a computed object counts as read on each outside object that has it."""
        reads, done = self.reads, self._loose.get((name, is_used), 0)
        self._loose[name, is_used] = len(reads.outside)
        for x in [*islice(reads.outside.values(), done, None)]:
            if is_generator(x) and hasattr(x, name):
                reads.generators.use(x, name)
            elif place := place_of(x, PathStep(True, name)):
                get, owner, key = place
                is_theirs = get is not getattr and isinstance(owner, dict) and is_library(owner)
                if not is_theirs and (value := get(owner, key, MISSING)) is not MISSING:
                    reads.note(place, name, is_used=is_used)
                    reads.open(value, name, is_used=is_used)
                    reads.names.update(value if name == "__match_args__" else ())

    def finish(self) -> None:
        reads, count = self.reads, -1
        while count != (count := len(reads.outside) + len(reads.names)):
            names = [(part, True) for x in reads.names for part in x.split(".")]
            for name, is_used in [*self._loose, *names]:
                self._spread(name, is_used)
        for read in reads.overwritten():
            if read.is_used and isinstance(value := read.current(), NumberTracer):
                value.concrete()  # with other floats, it might be advanced

    def fix_hidden(self, results: Iterable[Any], trace: TapeTrace) -> None:
        """A result that is no tree is returned as it is, with any tracers that lie within it."""
        pending = [x for x in results if not isinstance(x, Array | NumberTracer)]
        seen = set(self.reads.outside)
        while pending:
            if id(x := pending.pop()) in seen or issubclass(type(x), type | ModuleType):
                continue
            seen.add(id(x))
            if issubclass(type(x), NumberTracer):
                self.needs_ints |= type(x) is SizeTracer
                x.concrete()
            elif type(x) is Array:
                self.needs_ints |= not trace.closes_over(x)
            elif type(x) is FunctionType:
                pending += x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__
            else:
                pending += gc.get_referents(x)

    def remove_tracers(self, tape: FloatTape) -> None:
        if tape.has_tracers():
            remove_tracers(tape, self._stores, self.reads.outside)


class _Hook:
    """The trace function. That of a debugger or of coverage, `previous`, still gets its events."""

    def __init__(self) -> None:
        self.previous: Any = sys.gettrace()
        self._is_paused = False
        self._libraries: dict[int, bool] = {}

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        theirs = None
        _turn.calls += 1
        if self.previous is not None:
            theirs = self.previous(frame, event, argument)
            if sys.gettrace() is self.previous:  # coverage installs itself again at each call
                sys.settrace(self)
        if self._is_paused:
            return theirs
        names = frame.f_globals
        if (module := str(names.get("__name__"))).startswith(_UNWATCHED):
            self._is_paused = True
            return partial(self._pause, [theirs])
        if (is_theirs := self._libraries.get(id(names))) is None:
            is_theirs = self._libraries[id(names)] = is_library(names)
        if is_theirs:
            if not module.startswith("pumice."):
                _enter_library(frame, module)
            return theirs
        for watcher in _watchers.get():
            watcher.enter(frame)
        frame.f_trace = _FrameHook(frame.f_code, theirs)
        frame.f_trace_opcodes = True
        return frame.f_trace

    def _pause(self, theirs: list[Any], frame: FrameType, event: str, argument: Any) -> None:
        self._is_paused = event != "return"
        if theirs[0] is not None:
            theirs[0] = theirs[0](frame, event, argument) or theirs[0]


def _enter_library(frame: FrameType, module: str) -> None:
    if module == "random":
        caller = entropy_caller(frame, local(frame, "a", None))
        for watcher in _watchers.get() if caller and not is_library(caller.f_globals) else ():
            watcher.reads.generators.take_entropy()
    elif "random" in frame.f_code.co_names:
        for watcher in _watchers.get():
            watcher.reads.generators.use(random)


class _FrameHook:
    """The trace function of one frame of a user's code."""

    def __init__(self, code: CodeType, theirs: Any) -> None:
        self._paths, self._theirs = accesses(code), theirs
        self._callees: dict[Access | None, Any] = {}
        self._pending: dict[int, list[Substitution]] = defaultdict(list)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event != "opcode":
            if event == "exception" and issubclass(argument[0], TypeError):  # it may catch that
                for watcher in _watchers.get():
                    watcher.needs_ints = True
            if event == "return" and _IS_3_12:  # a generator may go on after the trace
                frame.f_trace_opcodes = False
            if self._theirs is not None:
                self._theirs = self._theirs(frame, event, argument) or self._theirs
            return self
        _turn.calls += 1
        for access in self._paths.get(frame.f_lasti, ()):
            change = None
            for watcher in _watchers.get()[::-1]:
                value, change = watcher.see(frame, access, self._callees.get(access.callee))
                if access.arguments is not None:
                    self._callees[access] = value
            if change is not None:  # the outermost watcher's
                for offset in change.offsets:
                    self._pending[offset].append(change)
        changes = self._pending.pop(frame.f_lasti, None)
        return substituted(changes, self) if changes else self


def _ended_frame() -> FrameType:
    return sys._getframe()


@contextmanager
def watching(name: str, watcher: Watcher, given: Iterable[Any]) -> Iterator[None]:
    """`given` are the function and its arguments. Raises if it draws from a host's generator."""
    outer = _watchers.get()
    for x in given:
        watcher.reads.admit(x)
    hook: Any = sys.gettrace() if outer else _Hook()
    token = _watchers.set((*outer, watcher))
    try:
        if not outer:
            _turn.take()
            if _IS_3_12:  # `settrace` looks for such a frame, which must not be running
                _ended_frame().f_trace_opcodes = True
            sys.settrace(hook)
        yield
    finally:
        watcher.is_complete = sys.gettrace() is hook
        if not outer:
            if watcher.is_complete:
                sys.settrace(hook.previous)
            _turn.give_back()
        _watchers.reset(token)
    watcher.finish()
    if watcher.reads.generators.has_drawn():
        raise TracingError(
            f"{name}: the function draws from a random generator of NumPy, Python or PyTorch, and "
            "would repeat those numbers; make one with `pumice.array.random.default_rng` outside it"
        )
