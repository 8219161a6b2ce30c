"""Reads a function's syntax tree, and prepares its parts for Python to run."""

import ast
import functools
import inspect
import os
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType

from pumice.core.errors import CompileError

ITEM = "_pumice_item"


class _Rewriter(ast.NodeTransformer):
    """Python cannot overload `and`, `or`, `not` or `a if c else b`, so they become calls."""

    def __init__(self, is_users: bool) -> None:
        self._is_users = is_users

    def visit_Call(self, node: ast.Call) -> ast.expr:
        """In users' code, Python's own functions may have to give way to ours."""
        self.generic_visit(node)
        if self._is_users:
            node.func = self._call("_pumice_callee", node.func)
        return node

    @staticmethod
    def _call(helper: str, first: ast.expr, *lazy: ast.expr) -> ast.expr:
        if any(isinstance(x, ast.NamedExpr) for operand in lazy for x in ast.walk(operand)):
            helper = "_pumice_walrus"
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [first, *(ast.Lambda(nothing, operand) for operand in lazy)]
        return ast.copy_location(ast.Call(ast.Name(helper, ast.Load()), operands, []), first)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        helper = "_pumice_and" if isinstance(node.op, ast.And) else "_pumice_or"
        return functools.reduce(functools.partial(self._call, helper), node.values)

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        """In `a < b < c`, `b` becomes the argument of a lambda, so that it is computed once."""
        if len(node.ops) == 1:
            self.generic_visit(node)
            return node
        name = f"_pumice_middle{len(node.ops)}"
        middle = ast.Name(name, ast.Load())
        first = ast.Compare(node.left, node.ops[:1], [middle])
        rest = ast.Compare(middle, node.ops[1:], node.comparators[1:])
        both = ast.BoolOp(ast.And(), [ast.copy_location(part, node) for part in (first, rest)])
        parameter = ast.arguments([], [ast.arg(name)], None, [], [], None, [])
        call = ast.Call(ast.Lambda(parameter, both), node.comparators[:1], [])
        self.generic_visit(call)
        return ast.copy_location(call, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return self._call("_pumice_not", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return self._call("_pumice_choose", node.test, node.body, node.orelse)

    def visit_For(self, node: ast.For) -> ast.stmt:
        match node.iter:
            case ast.Call(func=ast.Name(id="range") as name):
                name.id = "_pumice_range"
        self.generic_visit(node)
        return node


@functools.lru_cache(maxsize=4096)
def parse(code: CodeType, file: str, is_users: bool) -> ast.FunctionDef:
    """`file` tells apart equal code from two files."""
    try:
        lines, first = inspect.getsourcelines(code)
    except OSError:
        advice = "define it in a file or a notebook"
        if getattr(sys, "frozen", False) and file.endswith(".py"):
            option = f"--add-data {file}:{os.path.dirname(file) or '.'}"
            advice = f"a frozen program must ship that file, with PyInstaller by `{option}`"
        raise CompileError(f"the source of {code.co_name} cannot be read: {advice}") from None
    # Under `if`, indented source parses with its columns intact, which the caret needs.
    nested = textwrap.dedent(lines[0]) != lines[0]
    tree = ast.parse("if 1:\n" * nested + "".join(lines))
    ast.increment_lineno(tree, first - 1 - nested)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            return ast.fix_missing_locations(_Rewriter(is_users).visit(node))  # type: ignore[no-any-return]
    raise CompileError(f"{code.co_name} is not defined by `def` where its file says")


@functools.cache
def compiled(node: ast.stmt | ast.expr, file: str) -> CodeType:
    """A target of an assignment gets the value of the name `ITEM`."""
    if isinstance(node, ast.stmt):
        return compile(ast.Module([node], []), file, "exec")
    if isinstance(getattr(node, "ctx", None), ast.Store):
        item = ast.copy_location(ast.Name(ITEM, ast.Load()), node)
        return compiled(ast.copy_location(ast.Assign([node], item), node), file)
    return compile(ast.Expression(node), file, "eval")


def _within(statement: ast.stmt) -> Iterator[ast.AST]:
    """Its nodes, apart from those with names of their own."""
    pending: list[ast.AST] = [statement]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.comprehension | ast.FunctionDef):
            pending += ast.iter_child_nodes(node)


@functools.cache
def assigned(*statements: ast.stmt) -> dict[str, bool]:
    """The names that they assign, each with whether they only assign items of it."""
    found: dict[str, bool] = {}
    for node in (node for statement in statements for node in _within(statement)):
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                found[name] = False
            case ast.Subscript(value=target, ctx=ast.Store()):
                while isinstance(target, ast.Subscript):
                    target = target.value
                if isinstance(target, ast.Name):
                    found.setdefault(target.id, True)
    return found


@functools.cache
def mentioned(*statements: ast.stmt) -> set[str]:
    return {
        x.id for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Name)
    }


@functools.cache
def has_jumps(definition: ast.FunctionDef) -> bool:
    """Apart from a `return` that stands directly in the function."""
    inner = (node for x in definition.body if not isinstance(x, ast.Return) for node in _within(x))
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in inner)
