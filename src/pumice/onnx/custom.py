"""Operators that users add, written in terms of ONNX's own."""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import helper

from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import InputError, UnsupportedError
from pumice.core.sizes import Sym
from pumice.graph.host import host_array
from pumice.graph.value import Value, constant, full
from pumice.onnx import registry, translate
from pumice.onnx.contents import WeightFiles
from pumice.onnx.loading.graphs import GraphReader
from pumice.onnx.tensors import dtype_of
from pumice.ops.launching import GraphTensor
from pumice.ops.random import Stream

F = TypeVar("F", bound=Callable[..., Any])

_OPSET = 23  # never raise it: programs that name no opset would change their meaning


@dataclass(frozen=True)
class _Expansion:
    name: str
    stream: Stream
    nodes: Iterator[int]


_call: ContextVar[_Expansion] = ContextVar("call")


def _binary(op_type: str, *, swap: bool = False) -> Callable[[Tensor, Any], Any]:
    return lambda a, b: node(op_type, b, a) if swap else node(op_type, a, b)


def _logical(op_type: str) -> Callable[..., Any]:
    return lambda x, *y: node(op_type if x.dtype == dtypes.BOOL else f"Bitwise{op_type}", x, *y)


def _divide(a: Any, b: Any) -> Any:
    quotient = node("Div", a, b)
    if not dtypes.is_float(quotient.dtype):
        raise InputError(f"`/` needs floats, got {quotient.dtype}: use `//`, or a Cast")
    return quotient


def _floor_divide(a: Any, b: Any) -> Any:
    rest = node("Mod", a, b, fmod=1)
    whole = node("Div", a - rest, b)
    if dtypes.is_float(whole.dtype):
        whole = node("Round", whole)
    return node("Where", rest == node("Mod", a, b), whole, whole - 1)


class Tensor(GraphTensor):
    """What an added operator computes with. It has no elements: it describes work to compile."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array * tensor` comes here

    @property
    def shape(self) -> tuple[Any, ...]:
        """A size that varies between calls is an object that acts as an int."""
        return self._value.shape

    @property
    def ndim(self) -> int:
        return self._value.ndim

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        raise InputError("a tensor has no truth value while it is compiled: use a Where node")

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __mod__, __rmod__ = _binary("Mod"), _binary("Mod", swap=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", swap=True)
    __matmul__, __rmatmul__ = _binary("MatMul"), _binary("MatMul", swap=True)
    __truediv__, __floordiv__ = _divide, _floor_divide
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__ = __rand__ = _logical("And")
    __or__ = __ror__ = _logical("Or")
    __xor__ = __rxor__ = _logical("Xor")
    __invert__ = _logical("Not")

    def __rtruediv__(self, other: Any) -> Any:
        return _divide(other, self)

    def __rfloordiv__(self, other: Any) -> Any:
        return _floor_divide(other, self)

    def __eq__(self, other: object) -> Any:
        return node("Equal", self, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Any:
        return node("Neg", self)

    def __abs__(self) -> Any:
        return node("Abs", self)


def operator(name: str, *, since: int = 1, until: int | None = None) -> Callable[[F], F]:
    """Define the operator `name`, such as "com.example.Warp", for models loaded from now on.

    The function takes the node's inputs by position, and its attributes as keyword-only
    parameters. It returns a tensor or several. `since` and `until` bound the domain's opset.
    """
    if not isinstance(name, str) or not name.rpartition(".")[2]:
        raise InputError(f"an operator needs a name such as 'com.example.Warp', got {name!r}")

    def register(function: F) -> F:
        signature = inspect.signature(function)
        if registry.STREAM in signature.parameters:
            raise InputError(f"a parameter of {name} cannot be called {registry.STREAM!r}")

        def handler(*inputs: Any, stream: Stream, **attributes: Any) -> list[Value | None]:
            token = _call.set(_Expansion(name, stream, itertools.count()))
            try:
                given = {key: _for_user(value) for key, value in attributes.items()}
                results = function(*map(_tensor, inputs), **given)
            finally:
                _call.reset(token)
            several = results if isinstance(results, list | tuple) else [results]
            return [None if x is None else _value(x, None) for x in several]

        stream = inspect.Parameter(registry.STREAM, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), stream], key=lambda p: p.kind)
        handler.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        domain, _, op_type = name.rpartition(".")
        last = math.inf if until is None else until
        registry.operator(registry.qualified(domain, op_type), since=since, until=last)(handler)
        return function

    return register


def node(
    op_type: str, /, *inputs: Any, outputs: int = 1, opset: int = _OPSET, **attributes: Any
) -> Any:
    """Apply an operator, inside a function that `operator` decorates.

    An input is a tensor, an array, numbers and sizes, or None for one that is left out. The result
    is a tensor, or a tuple of them if `outputs` is more than 1.
    """
    if (call := _call.get(None)) is None:
        raise InputError("`node` works only inside an operator's function, while a model runs")
    if outputs < 1:
        raise InputError(f"a node has at least one output, got {outputs}")
    domain, _, name = op_type.rpartition(".")
    schema = _schema(name, opset, domain)
    names = ["" if x is None else f"input{i}" for i, x in enumerate(inputs)]
    results = [f"output{i}" for i in range(outputs)]
    proto = helper.make_node(name, names, results, call.name, domain=domain)
    proto.attribute.extend(
        _attribute(key, value, schema) for key, value in attributes.items() if value is not None
    )
    given = {
        label: _value(x, dtype)
        for label, x, dtype in zip(names, inputs, _implied_dtypes(inputs, schema), strict=True)
        if label
    }
    declared = ([onnx.ValueInfoProto(name=n) for n in group] for group in (given, results))
    reader = GraphReader({"": _OPSET, domain: opset}, WeightFiles(None, memoryview(b"")))
    graph = reader.read(helper.make_graph([proto], name, next(declared), next(declared)))
    stream = call.stream.branch(next(call.nodes)) if graph.is_random else None
    tensors = tuple(map(_tensor, translate.run(graph, results, given, stream)))
    return tensors if outputs > 1 else tensors[0]


def empty(shape: Sequence[Any], dtype: Any) -> Tensor:
    """A tensor for a `pumice.kernel` to fill, inside a function that `operator` decorates."""
    if np.dtype(dtype) not in dtypes.ALL or any(size < 0 for size in shape):
        raise InputError(f"there is no tensor of {np.dtype(dtype)} with shape {tuple(shape)}")
    sizes = tuple(size if isinstance(size, Sym) else int(size) for size in shape)
    return Tensor(full(sizes, 0, np.dtype(dtype)), is_unset=True)


def _schema(name: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(name, opset, domain) if onnx.defs.has(name, opset, domain) else None


def _tensor(item: object) -> Tensor | None:
    if not isinstance(item, Value | None):
        raise UnsupportedError("added operators work on tensors, not on sequences or optionals")
    return None if item is None else Tensor(item)


def _for_user(attribute: Any) -> Any:
    if callable(attribute):
        raise UnsupportedError("an added operator cannot have a graph as an attribute")
    if isinstance(attribute, Value):
        return host_array(attribute).astype(attribute.dtype)
    return attribute


def _attribute(name: str, value: Any, schema: onnx.defs.OpSchema | None) -> onnx.AttributeProto:
    known: Any = schema.attributes.get(name) if schema else None
    kind = known.type.value if known else None
    if isinstance(value, np.dtype | type):
        value = helper.np_dtype_to_tensor_dtype(np.dtype(value))
    elif isinstance(value, np.ndarray) and kind in (None, onnx.AttributeProto.TENSOR):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, list | tuple | np.ndarray):
        value = [int(item) if isinstance(item, Sym) else item for item in value]
        kind = kind or (None if value else onnx.AttributeProto.INTS)
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif isinstance(value, Sym):
        value = int(value)
    return helper.make_attribute(name, value, attr_type=kind)


def _implied_dtypes(inputs: Sequence[Any], schema: onnx.defs.OpSchema | None) -> list[DType | None]:
    """For each input, the dtype that the operator's definition and its other inputs call for."""
    if schema is None or not schema.inputs:
        return [None] * len(inputs)
    formals = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(inputs))]
    # Pow lets its base have a type of its own, but `2 ** x` is meant in that of x.
    groups = ["T" if schema.name == "Pow" else formal.type_str for formal in formals]
    pairs = zip(groups, inputs, strict=True)
    known = {group: x.dtype for group, x in pairs if isinstance(x, Tensor | np.ndarray)}
    for group, formal in zip(groups, formals, strict=True):
        if len(formal.types) == 1:
            (only,) = formal.types
            element = only.removeprefix("tensor(").removesuffix(")").upper()
            if element in onnx.TensorProto.DataType.keys():  # noqa: SIM118 (it is no dict)
                known.setdefault(group, dtype_of(onnx.TensorProto.DataType.Value(element)))
    return [known.get(group) for group in groups]


def _value(item: Any, dtype: DType | None) -> Value:
    """Numbers take `dtype`. Without one, Python's own become bool, int64 or float32."""
    if isinstance(item, Tensor):
        return item._value
    if isinstance(item, np.ndarray) or (isinstance(item, np.generic) and dtype is None):
        if item.dtype not in (*dtypes.ALL, *dtypes.NARROW):
            raise UnsupportedError(f"tensors of {item.dtype} are not supported")
        return constant(np.array(item))
    numbers = list(np.array(item, object).flat)
    if not all(isinstance(x, int | float | Sym | np.number | np.bool_) for x in numbers):
        raise InputError(f"expected a tensor, an array or numbers, got {item!r}")
    has_floats = any(isinstance(x, float | np.floating) for x in numbers)
    if dtype is None:
        is_bool = numbers and all(isinstance(x, bool | np.bool_) for x in numbers)
        dtype = dtypes.FLOAT32 if has_floats else dtypes.BOOL if is_bool else dtypes.INT64
    if not dtypes.is_float(dtype):
        least, greatest = dtypes.limits(dtype)
        if not all(isinstance(x, Sym) or (least <= x <= greatest and x == int(x)) for x in numbers):
            raise InputError(f"{item!r} does not fit the {dtype} that it is used with")
    return constant(item, dtype)
