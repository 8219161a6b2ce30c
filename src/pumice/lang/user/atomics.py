"""Changes to one element that no other thread can come between. Each gives the old value."""

import operator
from collections.abc import Callable
from typing import Any

from pumice.core.dtypes import FLOAT32, UINT32, UINT64
from pumice.core.errors import CompileError, UnsupportedError
from pumice.ir.kernel import Op
from pumice.lang.frontend.decorators import function
from pumice.lang.math import arithmetic
from pumice.lang.tracing import builder, features
from pumice.lang.user.scalars import Scalar, bare, wrap
from pumice.lang.user.tensors import Output, Spot, Writable
from pumice.lang.value import IrValue

_OF_FLOATS = {"add": operator.add, "minimum": arithmetic.minimum, "maximum": arithmetic.maximum}


def _step(name: str, target: Writable, spot: Spot, *values: IrValue) -> IrValue:
    operands = (*target.for_atomics(spot), *(value.instruction for value in values))
    return IrValue(builder().emit(Op.ATOMIC, values[0].dtype, *operands, attribute=name))


@function
def _by_retrying(
    name: str, target: Writable, spot: Spot, value: IrValue, nothing: IrValue
) -> IrValue:
    old = _step("or", target, spot, nothing)
    while True:
        new = _OF_FLOATS[name](old.bitcast(value.dtype), value).bitcast(old.dtype)
        if new == old:
            break
        seen = _step("compare", target, spot, new, old)
        if seen == old:
            break
        old = seen
    return old.bitcast(value.dtype)


def _applied(name: str, target: Writable, spot: Spot, *values: IrValue) -> IrValue:
    dtype = values[0].dtype
    is_native = name == "add" and dtype == FLOAT32 and isinstance(target, Output)
    if dtype.kind != "f" or (is_native and features().float_atomics):
        return _step(name, target, spot, *values)
    words = UINT32 if dtype == FLOAT32 else UINT64
    if name in _OF_FLOATS:
        return _by_retrying(name, target, spot, values[0], bare(0, words))
    return _step(name, target, spot, *(value.bitcast(words) for value in values)).bitcast(dtype)


@function
def _if_inside(name: str, target: Writable, spot: Spot, values: list[IrValue]) -> IrValue:
    old = bare(0, values[0].dtype)
    if spot.inside:
        old = _applied(name, target, spot, *values)
    return old


def _atomic(name: str, target: Any, index: Any, *values: Any) -> Scalar:
    if not isinstance(target, Writable):
        raise CompileError("an atomic takes a `pl.Output` or a shared array, an index and a value")
    dtype = target.dtype
    if dtype.itemsize < 4 or (dtype.kind == "f" and name in ("and", "or", "xor")):
        raise CompileError(f"{dtype} has no atomic `{name}`")
    if dtype.itemsize == 8 and not features().wide_atomics:
        raise UnsupportedError("this device has no 64-bit atomics")
    numbers = [bare(value, dtype) for value in values]
    return wrap(_if_inside(name, target, target.locate(index), numbers))


def _operation(name: str) -> Callable[[Writable, Any, Any], Scalar]:
    return lambda target, index, value: _atomic(name, target, index, value)


atomic_add, atomic_min, atomic_max = map(_operation, ("add", "minimum", "maximum"))
atomic_and, atomic_or, atomic_xor = map(_operation, ("and", "or", "xor"))
atomic_exchange = _operation("exchange")


def atomic_compare_exchange(target: Writable, index: Any, expected: Any, value: Any) -> Scalar:
    """Stores `value` only if the element has the bits of `expected`."""
    return _atomic("compare", target, index, value, expected)
