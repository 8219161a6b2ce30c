"""Rendering a chat template as transformers does, within a budget."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pumice.core.errors import Error, InputError, ModelError
from pumice.core.text import printable
from pumice.llm.text.budget import LARGEST, Budget, foresee, require

_LONGEST_SOURCE = 1 << 18
_budget: ContextVar[Budget] = ContextVar("budget")


def render(source: str, variables: Mapping[str, Any]) -> str:
    _budget.set(Budget())
    template = _compile(source)
    try:
        return template.render(variables)
    except Error:
        raise
    except SecurityError as error:
        raise ModelError(f"the chat template does what is not allowed: {error}") from None
    except Exception as error:  # a template can make Python raise anything
        reason = printable(f"{type(error).__name__}: {error}"[:500])
        raise InputError(f"the chat template fails on these messages with {reason}") from None


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    if len(source) > _LONGEST_SOURCE:
        raise ModelError(f"the chat template has more than {_LONGEST_SOURCE} characters")
    sandbox = _Sandbox()
    try:
        tree = _Metering().visit(sandbox.parse(source))
        return sandbox.from_string(tree.set_environment(sandbox))
    except (jinja2.TemplateError, SyntaxError, RecursionError, ValueError) as error:
        raise ModelError(f"the chat template is not valid Jinja: {error}") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_Generation, loopcontrols],
        )
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=raise_exception, strftime_now=strftime_now, namespace=_Namespace
        )
        self.filters["tojson"] = _tojson
        self.filters = {name: _metered(name, f) for name, f in self.filters.items()}
        self.tests = {name: _metered(name, f) for name, f in self.tests.items()}
        self.filters.update(_charge=_charge, _copy=_copy, _steps=_steps)

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        kept, size = [], 0
        for part in parts:
            size += len(part)
            require(size <= LARGEST)
            kept.append(part)
        _budget.get().step(size)
        return "".join(kept)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        foresee(operator, [left, right])
        return _budget.get().charge(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format
        name, owner = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        args = _listed(name, args)
        given = [value for key, value in keywords.items() if not key.endswith("_vars")]
        foresee(name, [*([] if owner is None else [owner]), *args, *given])
        return _budget.get().charge(super().call(context, function, *args, **keywords))


class _Metering(NodeTransformer):
    """Charges for what the sandbox has no hook for: loops, literals, slices, `~` and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node)
        match node:
            case nodes.For():
                node.iter = _through("_steps", node.iter)
                if node.recursive:  # `loop(items)` passes by `iter`
                    step = _through("_charge", nodes.Const(0, lineno=node.lineno))
                    node.body.insert(0, nodes.ExprStmt(step, lineno=node.lineno))
            case nodes.Concat() | nodes.Output():
                node.nodes = [
                    part if isinstance(part, nodes.TemplateData) else _through("_charge", part)
                    for part in node.nodes
                ]
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Compare():
                return _through("_charge", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("_copy", node)
        return node


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)


# Asking for the context keeps Jinja from evaluating these as it compiles.
@jinja2.pass_context
def _charge(_: Context, value: Any) -> Any:
    return _budget.get().charge(value)


@jinja2.pass_context
def _copy(_: Context, value: Any) -> Any:
    _budget.get().step(len(value))
    return value


@jinja2.pass_context
def _steps(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    budget = _budget.get()
    for item in items:
        budget.step()
        yield item


def _metered(name: str, function: Any) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **keywords: Any) -> Any:
        args = _listed(name, args)
        foresee(name, [*args[skipped:], *keywords.values()])
        return _budget.get().charge(function(*args, **keywords))

    return metered


def _listed(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The cost of these depends on a length, which an iterator does not tell."""
    if name not in ("join", "sum"):
        return args
    return tuple(list(x) if isinstance(x, Iterator | range) else x for x in args)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it changes after it was charged for, so its text has no bound


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def raise_exception(message: Any) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {printable(str(message)[:500])}")


def strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own sorts the keys and escapes for HTML, which is not what models were taught."""
    require(indent is None or (indent if isinstance(indent, int) else len(indent)) <= 64)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _Sandbox.concat(encoder.iterencode(value))
