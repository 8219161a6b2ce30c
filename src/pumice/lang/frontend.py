"""Runs a Python function from its syntax tree, so that `if` and `for` can emit IR.

Simple statements are executed by Python itself. An `if` on a Python value picks its branch now;
on a `Value` it branches in the kernel. `for ... in range(...)` and `unrolled(...)` loop in the
kernel, and any other iterable is spelled out now. A name that is assigned under a kernel branch
or loop keeps its value afterwards only if it was defined before.
"""

import ast
import functools
import inspect
import linecache
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any, ParamSpec, TypeVar

from pumice.core.dtypes import BOOL
from pumice.core.errors import CompileError, Error
from pumice.ir.kernel import Op
from pumice.lang.memory import Array, local
from pumice.lang.tracing import builder, features
from pumice.lang.value import Position, Value, common_dtype, constant, select

P = ParamSpec("P")
T = TypeVar("T")

_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Pass, ast.Raise)


class SourceError(CompileError):
    """An error that already shows the line it came from."""


@dataclass(frozen=True)
class _Loop:
    start: Position
    stop: Position
    step: Position = 1
    unroll: bool | None = None

    def __iter__(self) -> Iterator[Position]:
        raise CompileError("a kernel loop can only be the subject of a `for` statement")


def unrolled(count: int) -> Iterable[Position]:
    """A kernel loop that the driver unrolls: its body is traced once, not `count` times."""
    return _Loop(0, count, unroll=True)


def inner(count: int) -> Iterable[Position]:
    """A hot loop that need not be unrolled, since its counter picks no register. A GPU's is."""
    return _Loop(0, count, unroll=features().unrolls)


def rolled(start: Position, stop: Position, step: Position = 1) -> Iterable[Position]:
    """A kernel loop that the driver must not unroll."""
    return _Loop(start, stop, step, unroll=False)


def static(items: Iterable[T]) -> list[T]:
    """Spell a loop out while compiling, even one over a `range`."""
    return list(items)


def function(python: Callable[P, T]) -> Callable[P, T]:
    """Let `python` branch and loop on kernel values. Each call is inlined."""
    signature = inspect.signature(python)

    @functools.wraps(python)
    def inline(*args: P.args, **kwargs: P.kwargs) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        code = python.__code__
        cells = (cell.cell_contents for cell in python.__closure__ or ())
        names = {**python.__globals__, **dict(zip(code.co_freevars, cells, strict=True))}
        frame = _Frame(code.co_filename, {**names, **_HELPERS, **bound.arguments})
        frame.run(_parse(code))
        return frame.result

    return inline


# Python cannot overload `and`, `or`, `not` or `a if c else b`, so they become calls of these.


def _and(left: Any, right: Callable[[], Any]) -> Any:
    return left & right() if isinstance(left, Value) else left and right()


def _or(left: Any, right: Callable[[], Any]) -> Any:
    return left | right() if isinstance(left, Value) else left or right()


def _not(operand: Any) -> Any:
    return ~constant(operand, BOOL) if isinstance(operand, Value) else not operand


def _choose(test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    return select(test, yes(), no()) if isinstance(test, Value) else yes() if test else no()


def _range(first: Position, *rest: Position) -> _Loop:
    return _Loop(first, *rest) if rest else _Loop(0, first)  # type: ignore[arg-type]


_HELPERS = {f"_pumice{helper.__name__}": helper for helper in (_and, _or, _not, _choose, _range)}


class _Rewriter(ast.NodeTransformer):
    @staticmethod
    def _call(helper: str, first: ast.expr, *lazy: ast.expr) -> ast.expr:
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [first, *(ast.Lambda(nothing, operand) for operand in lazy)]
        return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), operands, []), first)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        helper = "_pumice_and" if isinstance(node.op, ast.And) else "_pumice_or"
        return functools.reduce(functools.partial(self._call, helper), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return self._call("_pumice_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return self._call("_pumice_choose", node.test, node.body, node.orelse)

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        match node.iter:
            case ast.Call(func=ast.Name(id="range") as name):
                name.id = "_pumice_range"
        return node


@functools.cache
def _parse(code: CodeType) -> list[ast.stmt]:
    lines, first = inspect.getsourcelines(code)
    # Under `if`, indented source parses with its columns intact, which the caret needs.
    nested = textwrap.dedent(lines[0]) != lines[0]
    tree = ast.parse("if 1:\n" * nested + "".join(lines))
    ast.increment_lineno(tree, first - 1 - nested)
    definition = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    ast.fix_missing_locations(_Rewriter().visit(definition))
    return definition.body


@functools.cache
def _compile(node: ast.stmt | ast.expr, file: str) -> CodeType:
    if isinstance(node, ast.stmt):
        return compile(ast.Module([node], []), file, "exec")
    if isinstance(getattr(node, "ctx", None), ast.Store):
        item = ast.copy_location(ast.Name("_pumice_item", ast.Load()), node)
        return _compile(ast.copy_location(ast.Assign([node], item), node), file)
    return compile(ast.Expression(node), file, "eval")


@functools.cache
def _assigned(statement: ast.stmt) -> tuple[tuple[str, bool], ...]:
    """The names that `statement` assigns, each with whether it only assigns an item of it."""
    found: dict[str, bool] = {}
    pending: list[ast.AST] = [statement]
    while pending:
        match node := pending.pop():
            case ast.Name(id=name, ctx=ast.Store()):
                found[name] = False
            case ast.Subscript(value=ast.Name(id=name), ctx=ast.Store()):
                found.setdefault(name, True)
            case ast.comprehension():
                continue
        pending += ast.iter_child_nodes(node)
    return tuple(found.items())


class _Frame:
    """One inlined call."""

    def __init__(self, file: str, names: dict[str, Any]) -> None:
        self.file, self.names = file, names
        self.result: Any = None
        self.returned = False
        self.depth = 0  # of kernel branches and loops

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if self.returned:
                return
            try:
                self._statement(statement)
            except Exception as error:
                if isinstance(error, SourceError) or (
                    isinstance(error, Error) and not isinstance(error, CompileError)
                ):
                    raise
                line = linecache.getline(self.file, statement.lineno).rstrip()
                place = f"{self.file}:{statement.lineno}"
                caret = " " * statement.col_offset + "^"
                raise SourceError(f"{place}: {error}\n{line}\n{caret}") from error

    def _evaluate(self, node: ast.stmt | ast.expr) -> Any:
        return eval(_compile(node, self.file), self.names)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.If():
                self._if(statement)
            case ast.For(orelse=[]):
                self._for(statement)
            case ast.Return(value=value) if not self.depth:
                self.result = None if value is None else self._evaluate(value)
                self.returned = True
            case _ if isinstance(statement, _SIMPLE):
                self._evaluate(statement)
            case _:
                raise CompileError("the kernel language has no such statement in this place")

    def _if(self, statement: ast.If) -> None:
        test = self._evaluate(statement.test)
        if isinstance(test, Value) and test.instruction.op is Op.CONSTANT:
            test = test.instruction.attribute
        if not isinstance(test, Value):
            self.run(statement.body if test else statement.orelse)
            return
        variables = self._spill(statement)
        branch = builder().emit(Op.IF, None, constant(test, BOOL).instruction)
        for arm in (statement.body, statement.orelse):
            with builder().inside(branch), self._carrying(variables):
                self.run(arm)
        self._restore(variables)

    def _for(self, statement: ast.For) -> None:
        items = self._evaluate(statement.iter)
        if isinstance(items, _Loop):
            bounds = [items.start, items.stop, items.step]
            fixed = [bound for bound in bounds if isinstance(bound, int)]
            if len(fixed) < 3 or len(range(*fixed)) > 1:
                self._kernel_loop(statement, items)
                return
            items = range(*fixed)
        for item in items:
            self._iteration(statement, item)

    def _kernel_loop(self, statement: ast.For, loop: _Loop) -> None:
        if isinstance(loop.step, int) and loop.step < 1:
            raise CompileError("a kernel loop needs a positive step")
        dtype = common_dtype(loop.start, loop.stop, loop.step)
        bounds = [constant(b, dtype).instruction for b in (loop.start, loop.stop, loop.step)]
        variables = self._spill(statement)
        counter = builder().emit(Op.FOR, dtype, *bounds, attribute=loop.unroll)
        with builder().inside(counter), self._carrying(variables):
            self._iteration(statement, Value(counter))
        self._restore(variables)

    def _iteration(self, statement: ast.For, item: Any) -> None:
        self.names["_pumice_item"] = item
        self._evaluate(statement.target)
        self.run(statement.body)

    # What a kernel branch or loop assigns crosses its boundary in variables.

    def _spill(self, statement: ast.stmt) -> dict[str, Any]:
        variables = {}
        for name, by_item in _assigned(statement):
            value = self.names.get(name)
            if not by_item or isinstance(value, list):
                variables[name] = _variables_like(value)
                _store(variables[name], value)
        return variables

    def _restore(self, variables: dict[str, Any]) -> None:
        for name, variable in variables.items():
            if variable is None:
                self.names.pop(name, None)
            else:
                self.names[name] = _load(variable)

    @contextmanager
    def _carrying(self, variables: dict[str, Any]) -> Iterator[None]:
        self._restore(variables)
        self.depth += 1
        yield
        self.depth -= 1
        for name, variable in variables.items():
            _store(variable, self.names.get(name))


def _variables_like(value: Any) -> Array | list[Any] | None:
    if isinstance(value, list):
        variables = [_variables_like(item) for item in value]
        return None if any(variable is None for variable in variables) else variables
    if isinstance(value, Value):
        return local(value.instruction.result)  # type: ignore[arg-type]
    return local(common_dtype(value)) if isinstance(value, int | float) else None


def _store(variable: Array | list[Any] | None, value: Any) -> None:
    if isinstance(variable, list):
        for inner, item in zip(variable, value, strict=True):
            _store(inner, item)
    elif variable is not None:
        variable[0] = value


def _load(variable: Array | list[Any]) -> Any:
    return [_load(inner) for inner in variable] if isinstance(variable, list) else variable[0]
