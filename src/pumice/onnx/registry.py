"""The table of operators. A handler's positional parameters are the node's inputs, and its
keyword-only ones the attributes."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeVar

from pumice.core.caching import cached_property

OLDEST_OPSET = 7
OUTPUT_COUNT = "outputs"
"""A handler with a keyword of this name is told how many outputs the node has."""
STREAM = "stream"
"""A handler with a keyword of this name gets a `Stream` of random numbers of its own."""
DEFAULT_DOMAINS = ("", "ai.onnx")

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Handler:
    function: Callable[..., Any]
    since: int
    until: float

    @property
    def is_built_in(self) -> bool:
        module: str = getattr(self.function, "func", self.function).__module__
        return module.startswith(("pumice.onnx.operators.", "pumice.ops."))

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


HANDLERS: dict[str, list[Handler]] = defaultdict(list)


def qualified(domain: str, name: str) -> str:
    return name if domain in DEFAULT_DOMAINS else f"{domain}.{name}"


def operator(name: str, *, since: int = 1, until: float = math.inf) -> Callable[[F], F]:
    """Register a handler for opsets `since` to `until`. A name is "Relu" or "com.example.Warp"."""

    def register(function: F) -> F:
        HANDLERS[name].insert(0, Handler(function, since, until))
        return function

    return register


def find(name: str, opset: int, *, built_in: bool = False) -> Handler | None:
    """With `built_in`, those that users have added are passed over."""
    fitting = (h for h in HANDLERS.get(name, ()) if h.since <= opset <= h.until)
    return next((h for h in fitting if not built_in or h.is_built_in), None)


def may_reach_users(names: Container[str]) -> bool:
    """Whether these operators may run a user's handler. Functions use any of ONNX's own."""
    reached = (xs for name, xs in HANDLERS.items() if "." not in name or name in names)
    return any(not handler.is_built_in for handlers in reached for handler in handlers)
