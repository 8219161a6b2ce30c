"""Runs one call of a function from its syntax tree, so that its control flow can emit IR.

Simple statements are executed by Python itself. A test on a Python value is decided now, and one
on a `IrValue` branches in the kernel. The IR has no jumps: `return`, `break` and `continue` set a
variable, under whose test the statements after them run.
"""

from __future__ import annotations

import ast
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from pumice.core.dtypes import BOOL, UINT32
from pumice.core.errors import CompileError, Error, UnsupportedError
from pumice.ir.builder import Fragment
from pumice.ir.kernel import Op, SourceLine, walk
from pumice.lang.frontend import syntax
from pumice.lang.frontend.snapshots import Watch
from pumice.lang.frontend.variables import (
    Dialect,
    Variable,
    branch,
    holds_values,
    truth,
    variable_for,
)
from pumice.lang.memory import local
from pumice.lang.tracing import WiderError, builder
from pumice.lang.value import IrValue, Position, constant, select

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Pass, ast.Raise)
_TOGETHER = (Op.BARRIER, Op.SHUFFLE, Op.SHUFFLE_XOR)
_MOST_UNROLLED = 65536


class SourceError(CompileError):
    """An error that already shows the line it came from."""


class _LackingError(SourceError, UnsupportedError):
    """A line needs what the device lacks."""


@dataclass(frozen=True)
class Range:
    start: Position
    stop: Position
    step: Position = 1
    unroll: bool | None = None

    def __iter__(self) -> Iterator[Position]:
        raise CompileError("a kernel loop can only be the subject of a `for` statement")


@dataclass(frozen=True)
class Visits:
    """What a `for` can go over, though it makes the loop itself. It is given the body to call."""

    run: Callable[[Callable[[Any], None]], None]

    def __iter__(self) -> Iterator[Any]:
        raise CompileError("this can only be the subject of a `for` statement")


class _Jump(IntEnum):
    CONTINUE = 1
    BREAK = 2
    RETURN = 3


class _Carried(NamedTuple):
    variables: dict[str, Variable | None]
    """None for a name whose value cannot be carried."""
    lists: dict[str, list[Any]]
    """Those of them of which only items are assigned."""
    watch: Watch


class Frame:
    def __init__(self, file: str, names: dict[str, Any], dialect: Dialect, is_users: bool) -> None:
        self._file, self._names, self._dialect, self._is_users = file, names, dialect, is_users
        self._depth = 0  # of kernel branches and loops
        self._loops: list[int] = []
        """For each loop around, its depth if it is spelled out, or else -1."""
        self._taken: _Jump | None = None
        """A jump that was made while compiling."""
        self._pending: set[_Jump] = set()
        """The jumps that a thread may have made."""
        self._stopped = False
        """Whether every thread has made one of those."""
        self._dropped: set[str] = set()
        """The names that only some paths set."""
        self._result: Any = None
        self._results: Variable | None = None
        self._returns_nothing = False

    def call(self, definition: ast.FunctionDef) -> Any:
        if syntax.has_jumps(definition):
            self._jump = local(UINT32)
            self._jump[0] = 0
        place = builder().place
        self._run(definition.body, is_tail=True)
        builder().place = place
        if self._results is None:
            return self._result
        if self._returns_nothing or not self._stopped:
            raise self._error(definition, CompileError("it must return a value on every path"))
        return self._results.load()

    def _run(self, statements: Sequence[ast.stmt], *, is_tail: bool = False) -> None:
        for position, statement in enumerate(statements):
            if self._taken or self._stopped:
                return
            try:
                if self._pending:
                    rest = partial(self._run, statements[position:], is_tail=is_tail)
                    self._unless_jumped(() if is_tail else statements[position:], rest)
                    return
                if self._is_users:
                    builder().place = SourceLine(self._file, statement.lineno)
                self._statement(statement)
            except (SourceError, WiderError):
                raise
            except Exception as error:
                if not self._is_users and isinstance(error, Error):
                    raise
                raise self._error(statement, error) from error

    def _error(self, statement: ast.stmt, error: Exception) -> SourceError:
        line, start, width = statement.lineno, statement.col_offset, 1
        frames = traceback.walk_tb(error.__traceback__)
        summaries = traceback.extract_tb(error.__traceback__)
        for (frame, _), summary in zip(frames, summaries, strict=True):
            if frame.f_globals is self._names and summary.lineno and summary.colno is not None:
                line, start = summary.lineno, summary.colno
                width = (summary.end_colno or 0) - start if summary.end_lineno == line else 1
        text = linecache.getline(self._file, line).rstrip()
        before = text.encode()[:start].decode(errors="ignore")  # columns count bytes
        caret = "".join(c if c == "\t" else " " for c in before) + "^" * max(width, 1)
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        if isinstance(error, NameError) and error.name in self._dropped:
            cause = (
                f"`{error.name}` is not set on every path to here, or is no number: a kernel's "
                "branches and loops carry only numbers, and lists or tuples of them"
            )
        kind = _LackingError if isinstance(error, UnsupportedError) else SourceError
        return kind(f"{self._file}:{line}: {cause}\n{text}\n{caret}")

    def _evaluate(self, node: ast.stmt | ast.expr) -> Any:
        return eval(syntax.compiled(node, self._file), self._names)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If():
                self._if(statement)
            case ast.For(orelse=[]):
                self._for(statement)
            case ast.While(orelse=[]):
                self._while(statement)
            case ast.Return(value=value):
                self._return(None if value is None else self._evaluate(value))
            case ast.Break() | ast.Continue():
                jump = _Jump.BREAK if isinstance(statement, ast.Break) else _Jump.CONTINUE
                self._leave(jump, self._loops[-1])
            case ast.FunctionDef(decorator_list=[]):
                self._define(statement)
            case _ if isinstance(statement, _SIMPLE):
                self._evaluate(statement)
            case _:
                raise CompileError("the kernel language has no such statement")

    def _define(self, definition: ast.FunctionDef) -> None:
        self._evaluate(definition)
        signature = inspect.signature(self._names[definition.name])

        def inline(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            names = {**self._names, **bound.arguments}
            return Frame(self._file, names, self._dialect, self._is_users).call(definition)

        self._names[definition.name] = inline

    # Jumps

    def _leave(self, jump: _Jump, depth: int) -> None:
        if depth == self._depth:
            self._taken = jump
        else:
            self._jump[0] = int(jump)
            self._pending.add(jump)
            self._stopped = True

    def _return(self, value: Any) -> None:
        if not self._depth:
            self._result = value
        elif value is None:
            self._returns_nothing = True
        else:
            self._results = self._results or variable_for([value], self._dialect)
            if self._results is None:
                raise CompileError("only numbers, and tuples of them, can be returned from here")
            self._results.store(value, "the result")
        self._leave(_Jump.RETURN, 0)

    def _unless_jumped(self, statements: Sequence[ast.stmt], action: Callable[[], None]) -> None:
        def skip() -> None:
            self._stopped = True

        pending, self._pending = self._pending, set()
        self._branch(self._jump[0] == 0, statements, action, skip)
        self._pending |= pending

    def _land(self, jump: _Jump) -> None:
        """The threads that made `jump` go on from here."""
        if jump in self._pending:
            self._pending.remove(jump)
            self._stopped, made = False, self._jump[0]
            self._jump[0] = select(made == int(jump), 0, made) if self._pending else 0

    # Branches

    def _if(self, statement: ast.If) -> None:
        if isinstance(test := truth(self._evaluate(statement.test)), bool):
            self._run(statement.body if test else statement.orelse)
        else:
            arms = (partial(self._run, arm) for arm in (statement.body, statement.orelse))
            self._branch(test, [statement], *arms)

    def _branch(
        self, test: IrValue, statements: Sequence[ast.stmt], *arms: Callable[[], None]
    ) -> None:
        carried, pending = self._spill(statements), set[_Jump]()
        variables = carried.variables
        fragments, live = [], []
        for arm in arms:
            with builder().apart(Fragment()) as fragment, self._carrying(carried):
                arm()
            fragments.append(fragment)
            if not self._stopped:
                live.append((fragment, dict(self._names) if variables else {}))
            pending |= self._pending
            self._pending, self._stopped = set(), False
        self._pending, self._stopped, same = pending, not live, {}
        for name in [name for name, variable in variables.items() if variable is None]:
            if live and all(name in names for _, names in live):
                first, *others = values = [names[name] for _, names in live]
                if not holds_values(first) and all(x is first for x in others):
                    same[name] = first
                elif self._is_users and (new := variable_for(values, self._dialect)):
                    variables[name] = new
                    for (fragment, _), value in zip(live, values, strict=True):
                        with builder().apart(fragment):
                            new.store(value, name)
        branch(test, fragments)
        self._restore(carried)
        self._names.update(same)

    # Loops

    def _for(self, statement: ast.For) -> None:
        items = self._evaluate(statement.iter)
        if isinstance(items, Visits):
            self._visit(statement, items)
            return
        if isinstance(items, Range):
            bounds = [items.start, items.stop, items.step]
            fixed = [bound for bound in bounds if isinstance(bound, int)]
            if len(fixed) < 3 or len(range(*fixed)) > 1:
                self._count(statement, items)
                return
            items = range(*fixed)
        self._loops.append(self._depth)
        for number, item in enumerate(items):
            if number == _MOST_UNROLLED:
                raise CompileError(f"a loop is spelled out for over {_MOST_UNROLLED:,} items")
            if self._pending:
                self._unless_jumped(statement.body, partial(self._step, statement, item))
            else:
                self._step(statement, item)
            self._land(_Jump.CONTINUE)
            taken, self._taken = self._taken, None if self._taken != _Jump.RETURN else self._taken
            if self._stopped or taken in (_Jump.BREAK, _Jump.RETURN):
                break
        self._loops.pop()
        self._land(_Jump.BREAK)

    def _step(self, statement: ast.For, item: Any) -> None:
        self._names[syntax.ITEM] = item
        self._evaluate(statement.target)
        self._run(statement.body)

    def _count(self, statement: ast.For, loop: Range) -> None:
        dialect, given = self._dialect, (loop.start, loop.stop, loop.step)
        if (dtype := dialect.counter(*given)).kind not in "iu":
            raise CompileError(f"`range` takes integers, not {dtype}")
        start, stop, step = (IrValue(dialect.convert(x, dtype).instruction) for x in given)
        if isinstance(loop.step, int) and loop.step < 1:
            if not loop.step or dtype.kind == "u":
                raise CompileError(f"a loop over {dtype} cannot take steps of {loop.step}")
            start, stop, step = -start, -stop, constant(-loop.step, dtype)
        carried = self._spill([statement])
        bounds = (bound.instruction for bound in (start, stop, step))
        counter = builder().emit(Op.FOR, dtype, *bounds, attribute=loop.unroll)
        with builder().inside(counter), self._repeating(carried):
            is_backwards = isinstance(loop.step, int) and loop.step < 0
            item = (-IrValue(counter)).instruction if is_backwards else counter
            self._step(statement, dialect.wrap(item))
        self._end_loop(carried)

    def _while(self, statement: ast.While) -> None:
        carried = self._spill([statement])
        with builder().inside(loop := builder().emit(Op.LOOP, None)), self._repeating(carried):
            test = truth(self._evaluate(statement.test))
            if test is not True:
                builder().emit(Op.BREAK, None, (~constant(test, BOOL)).instruction)
            self._run(statement.body)
        if not any(x.op in _TOGETHER for x in walk(loop.blocks[0])):
            with builder().apart(Fragment(loop.blocks[0])):
                if (is_lost := self._dialect.is_lost()) is not None:
                    builder().emit(Op.BREAK, None, is_lost.instruction)
        if test is True and not self._pending:
            raise CompileError("this loop never ends")
        self._end_loop(carried, returns=test is True and _Jump.BREAK not in self._pending)

    def _visit(self, statement: ast.For, visits: Visits) -> None:
        carried = self._spill([statement])

        def body(item: Any) -> None:
            self._loops.append(-1)
            with self._carrying(carried):
                self._step(statement, item)
            self._loops.pop()
            self._land(_Jump.CONTINUE)
            if self._pending:
                raise CompileError("the threads run this loop together, and cannot leave it early")

        visits.run(body)
        self._restore(carried)

    @contextmanager
    def _repeating(self, carried: _Carried) -> Iterator[None]:
        self._loops.append(-1)
        with self._carrying(carried):
            yield
        self._loops.pop()
        self._land(_Jump.CONTINUE)
        if self._pending:
            builder().emit(Op.BREAK, None, (self._jump[0] != 0).instruction)

    def _end_loop(self, carried: _Carried, *, returns: bool = False) -> None:
        self._land(_Jump.BREAK)
        self._stopped = returns
        self._restore(carried)

    # What a kernel branch or loop assigns crosses its boundary in variables.

    def _spill(self, statements: Sequence[ast.stmt]) -> _Carried:
        variables, lists = {}, dict[str, Any]()
        for name, by_item in syntax.assigned(*statements).items():
            value = self._names.get(name)
            if by_item and not isinstance(value, list):
                continue
            variable = variable_for([value], self._dialect)
            if variable:
                variable.store(value, name)
            if variable or not by_item:
                variables[name] = variable
            if variable and by_item:
                lists[name] = value
        used = syntax.mentioned(*statements) if self._is_users else ()
        watched = {name: self._names[name] for name in used if name in self._names}
        return _Carried(variables, lists, Watch(watched, list(lists.values())))

    def _restore(self, carried: _Carried) -> None:
        if name := carried.watch.changed():
            raise CompileError(
                f"`{name}` is changed under a branch or a loop of the kernel, where only a list of "
                "numbers can be, by `name[i] = ...` in this function; `pl.local` gives an array"
            )
        for name, variable in carried.variables.items():
            if variable is None:
                self._names.pop(name, None)
                self._dropped.add(name)
            elif name in carried.lists:
                _refill(carried.lists[name], variable.load())
            else:
                self._names[name] = variable.load()

    @contextmanager
    def _carrying(self, carried: _Carried) -> Iterator[None]:
        self._restore(carried)
        self._depth += 1
        yield
        self._depth -= 1
        for name, variable in carried.variables.items():
            if variable:
                variable.store(self._names.get(name), name)


def _refill(old: list[Any], new: Any) -> None:
    """In place, since other names may have the same list."""
    for i, item in enumerate(new):
        if isinstance(old[i], list) and isinstance(item, list):
            _refill(old[i], item)
        else:
            old[i] = item
