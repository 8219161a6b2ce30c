"""Checks attributes: their kinds, and those that name one of a few options."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from onnx import AttributeProto

from pumice.core.errors import ModelError
from pumice.graph.value import Value
from pumice.onnx.containers import Subgraph

T = TypeVar("T")

_KINDS: dict[Any, tuple[str, ...]] = {
    int: ("INT",),
    float: ("FLOAT", "INT"),
    str: ("STRING",),
    Sequence[int]: ("INTS",),
    Sequence[float]: ("FLOATS", "INTS"),
    Sequence[str]: ("STRINGS",),
    Value: ("TENSOR", "SPARSE_TENSOR"),
    Subgraph: ("GRAPH",),
}
_FITTING = [(x, kinds) for plain, kinds in _KINDS.items() for x in (plain, plain | None)]


def misfit(attributes: Iterable[AttributeProto], handler: inspect.Signature) -> str | None:
    """What is wrong with the first that is not of the kind that `handler` annotates."""
    for attribute in attributes:
        if parameter := handler.parameters.get(attribute.name):
            found = AttributeProto.AttributeType.Name(attribute.type)
            wanted = next((kinds for x, kinds in _FITTING if x == parameter.annotation), (found,))
            if found not in wanted:
                return f"attribute {attribute.name!r} must be {wanted[0]}, not {found}"
    return None


def choice(attribute: str, name: str, options: Mapping[str, T]) -> T:
    if name not in options:
        raise ModelError(f"{attribute} must be one of {', '.join(options)}, not {name!r}")
    return options[name]
