"""Numbers with Python's operators. Unlike an `IrValue`, they promote and are never undefined."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from pumice.core.errors import CompileError
from pumice.ir.kernel import Op
from pumice.lang import memory
from pumice.lang.frontend.variables import NUMBERS
from pumice.lang.math import arithmetic, powers
from pumice.lang.tracing import builder
from pumice.lang.value import IrValue, apply, constant, select

Rule = Callable[[IrValue, IrValue], IrValue]

floats: ContextVar[DType] = ContextVar("floats", default=FLOAT32)
"""What a float is where nothing else says: float64 in a kernel that has an array of that."""


def dtype_named(spec: Any) -> DType:
    if spec is int or spec is float:
        return INT32 if spec is int else floats.get()
    dtype: DType = np.dtype(spec)
    if spec is None or dtype not in dtypes.ALL:
        raise CompileError(f"a kernel has no numbers of type {spec}")
    return dtype


def _promoted(a: DType, b: DType) -> DType:
    """A float before an integer, then the wider, then the unsigned one."""
    return max(a, b, key=lambda x: (x.kind == "f", x.kind != "b", x.itemsize, x.kind == "u"))


def _fits(number: float, dtype: DType) -> bool:
    least, greatest = dtypes.limits(dtype)
    return least <= number <= greatest


def common(*numbers: Any) -> DType:
    """Python's own numbers follow the others. Alone, they have 32 bits if they fit."""
    if strangers := [x for x in numbers if not isinstance(x, NUMBERS)]:
        raise CompileError(f"expected a number, got a {type(strangers[0]).__name__}")
    own = [dtypes.working(x.dtype) for x in numbers if not isinstance(x, int | float)]
    dtype = functools.reduce(_promoted, own, BOOL)
    if any(isinstance(x, float) for x in numbers):
        return dtype if dtype.kind == "f" else floats.get()
    whole = [x for x in numbers if isinstance(x, int) and not isinstance(x, bool)]
    if dtype != BOOL or not whole:
        return dtype
    return next((t for t in (INT32, UINT32, INT64) if all(_fits(x, t) for x in whole)), UINT64)


def widened(dtype: DType) -> DType:
    """As in C, arithmetic on bools and narrow integers is in int32."""
    return INT32 if dtype.itemsize < 4 else dtype


def ordered(*numbers: Any) -> DType:
    """As `common`, where a negative number must not become a large one."""
    dtype = common(*numbers)
    kinds = {x.dtype.kind for x in numbers if not isinstance(x, int | float)}
    if dtype.kind == "u" and "i" in kinds and dtype.itemsize >= 4:
        raise CompileError("a signed and an unsigned integer meet here: cast one of them")
    return INT32 if dtype.kind == "u" and "i" in kinds else dtype


def bare(number: Any, dtype: DType) -> IrValue:
    """As `dtype`, which is no 16-bit float."""
    if isinstance(number, IrValue):
        return IrValue(number.instruction).cast(dtype)
    if not isinstance(number, NUMBERS):
        raise CompileError(f"expected a number, got a {type(number).__name__}")
    plain = {"f": float, "b": bool}.get(dtype.kind, int)(number)
    if dtype.kind in "iu" and not _fits(plain, dtype):
        raise CompileError(f"{number} does not fit into {dtype}")
    return constant(plain, dtype)


def wrap(value: IrValue) -> Scalar:
    return Scalar(value.instruction)


def cast(x: Any, dtype: Any) -> Any:
    """A float becomes an integer towards zero. A 16-bit float is rounded, and held in float32."""
    if isinstance(x, Vector):
        return Vector(cast(lane, dtype) for lane in x)
    value = bare(x, dtypes.working(dtype := dtype_named(dtype)))
    return wrap(value if value.dtype == dtype else memory.rounded(value, dtype))


def bitcast(x: Any, dtype: Any, source: Any = None) -> Scalar:
    """The same bits as another type. `source` says that `x` stands for a 16-bit float."""
    dtype, source = dtype_named(dtype), common(x) if source is None else dtype_named(source)
    if source.itemsize != dtype.itemsize or BOOL in (source, dtype):
        raise CompileError(f"cannot read the bits of {source} as {dtype}")
    return wrap(memory.reinterpreted(bare(x, dtypes.working(source)), source, dtype))


def divide(a: IrValue, b: IrValue) -> IrValue:
    """Of floats. A driver may fold a quotient wrongly if it can see that the divisor is 0."""
    if not builder().is_strict:
        return a / b
    by_zero = a * arithmetic.copysign(constant(math.inf, b.dtype), b)
    return select(b == 0, by_zero, arithmetic.divide(a, b))


def _divmod(a: IrValue, b: IrValue) -> tuple[IrValue, IrValue]:
    """Python's. An integer divided by zero gives two zeros."""
    if a.dtype.kind == "f":
        rest = arithmetic.fmod(a, b)
        quotient = select(
            b == 0, divide(a, b), arithmetic.round_even(arithmetic.divide(a - rest, b))
        )
    elif b.instruction.op is Op.CONSTANT and b.instruction.attribute > 0:
        rest = a - (quotient := apply(Op.DIVIDE, a, b)) * b
    else:
        rest = select(b == 0, 0, a - (quotient := arithmetic.divide(a, b)) * b)
    if a.dtype.kind == "u":
        return quotient, rest
    borrows = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return select(borrows, quotient - 1, quotient), select(borrows, rest + b, rest)


def _as_wide(x: Any) -> Any:
    return x if isinstance(x, int | float) else bare(x, widened(common(x)))


def _comparison(compare: Rule) -> Callable[[Any, Any], Any]:
    def method(a: Any, b: Any) -> Any:
        if not isinstance(b, NUMBERS):
            return NotImplemented
        if type(b) is int and (own := common(a, 0)).kind != "f" and not _fits(b, own):
            return compare(0, b)  # type: ignore[arg-type]
        dtype = common(_as_wide(a), _as_wide(b))
        result = compare(bare(a, dtype), bare(b, dtype))
        for signed, order in ((a, (0, 1)), (b, (1, 0))) if dtype.kind == "u" else ():
            if isinstance(signed, IrValue) and signed.dtype.kind == "i":  # a negative one is less
                result = select(IrValue(signed.instruction) < 0, compare(*order), result)  # type: ignore[arg-type]
        return wrap(result)

    return method


def _both_ways(function: Callable[[Any, Any], IrValue]) -> tuple[Any, Any]:
    def method(a: Any, b: Any) -> Any:
        return wrap(function(a, b)) if isinstance(b, NUMBERS) else NotImplemented

    return method, lambda b, a: method(a, b) if isinstance(a, NUMBERS) else NotImplemented


def _arithmetic(sign: str, rule: Rule) -> tuple[Any, Any]:
    def function(a: Any, b: Any) -> IrValue:
        dtype = (ordered if sign in ("//", "%") else common)(_as_wide(a), _as_wide(b))
        dtype = floats.get() if sign == "/" and dtype.kind != "f" else dtype
        return rule(bare(a, dtype), bare(b, dtype))

    return _both_ways(function)


def _bitwise(sign: str, rule: Rule) -> tuple[Any, Any]:
    def function(a: Any, b: Any) -> IrValue:
        if (dtype := common(a, b)).kind == "f":
            raise CompileError(f"`{sign}` is not defined for {dtype}")
        return rule(*(bare(_as_mask(x, dtype), dtype) for x in (a, b)))

    return _both_ways(function)


def _as_mask(x: Any, dtype: DType) -> Any:
    """`~3` and `0x80000000` are bits, whatever the sign of `dtype`."""
    span = 1 << 8 * dtype.itemsize
    if type(x) is not int or not -span // 2 <= x < span:
        return x
    return x % span if dtype.kind == "u" else (x + span // 2) % span - span // 2


def _shift(plain: Rule, guarded: Rule) -> tuple[Any, Any]:
    def function(x: Any, count: Any) -> IrValue:
        x, count = _as_wide(x), _as_wide(count)
        dtype = common(x) if isinstance(x, IrValue) else _promoted(common(x), common(count))
        if "f" in (dtype.kind, common(count).kind):
            raise CompileError("only integers can be shifted")
        bits = 8 * dtype.itemsize
        if isinstance(count, int) and 0 <= count < bits:
            return plain(bare(x, dtype), bare(count, dtype))
        own = bare(count, common(count, 0))
        return guarded(bare(x, dtype), select((own >= 0) & (own < bits), own, bits).cast(dtype))

    return _both_ways(function)


def _power(x: Any, exponent: Any) -> IrValue:
    is_fraction = isinstance(exponent, int) and exponent < 0
    dtype = common(_as_wide(x), _as_wide(exponent), *[0.0] * is_fraction)
    base = bare(x, dtype)
    if type(exponent) is int and 1 <= exponent <= 4:
        return functools.reduce(operator.mul, [base] * exponent)
    return powers.power(base, bare(exponent, dtype))


class Scalar(IrValue):
    """A number that exists when the kernel runs."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `np.uint32(1) + x` comes here

    def astype(self, dtype: Any) -> Scalar:
        return cast(self, dtype)  # type: ignore[no-any-return]

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __truediv__, __rtruediv__ = _arithmetic("/", divide)
    __floordiv__, __rfloordiv__ = _arithmetic("//", lambda a, b: _divmod(a, b)[0])
    __mod__, __rmod__ = _arithmetic("%", lambda a, b: _divmod(a, b)[1])
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _bitwise("&", operator.and_)
    __or__, __ror__ = _bitwise("|", operator.or_)
    __xor__, __rxor__ = _bitwise("^", operator.xor)
    __lshift__, __rlshift__ = _shift(operator.lshift, arithmetic.shift_left)
    __rshift__, __rrshift__ = _shift(operator.rshift, arithmetic.shift_right)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __pos__(self) -> Scalar:
        return self

    def __neg__(self) -> Scalar:
        return wrap(-_as_wide(self))

    def __abs__(self) -> Scalar:
        return wrap(arithmetic.absolute(_as_wide(self)))

    def __invert__(self) -> Scalar:
        if self.dtype.kind == "f":
            raise CompileError(f"`~` is not defined for {self.dtype}")
        return wrap(~IrValue(self.instruction))

    def __bool__(self) -> bool:
        raise CompileError(
            "this value is known only when the kernel runs, so only `if`, `while`, `and`, `or`, "
            "`not` and `a if c else b` can test it; a helper that does so needs `@pl.function`"
        )

    def __index__(self) -> int:
        raise CompileError(
            "this value is known only when the kernel runs, but Python needs it now: use a "
            "`pl.Const`, a loop over `pl.unroll`, or an array from `pl.local`"
        )

    def __repr__(self) -> str:
        return f"<a {self.dtype} in a kernel>"


def by_lanes(function: Callable[..., Any], *operands: Any) -> Any:
    """Of numbers, or of each lane of vectors."""
    if not (widths := {len(x) for x in operands if isinstance(x, Vector)}):
        return function(*operands)
    if len(widths) > 1:
        raise CompileError(f"vectors of {' and '.join(map(str, widths))} lanes do not fit together")
    lanes = (x if isinstance(x, Vector) else [x] * min(widths) for x in operands)
    return Vector(map(function, *lanes))


def _lanewise(function: Callable[..., Any]) -> tuple[Any, Any]:
    return (lambda *xs: by_lanes(function, *xs)), lambda a, b: by_lanes(function, b, a)


class Vector(tuple[Any, ...]):
    """A tuple of numbers whose operators work lane by lane."""

    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _lanewise(operator.add)
    __sub__, __rsub__ = _lanewise(operator.sub)
    __mul__, __rmul__ = _lanewise(operator.mul)
    __truediv__, __rtruediv__ = _lanewise(operator.truediv)
    __floordiv__, __rfloordiv__ = _lanewise(operator.floordiv)
    __mod__, __rmod__ = _lanewise(operator.mod)
    __pow__, __rpow__ = _lanewise(operator.pow)
    __and__, __rand__ = _lanewise(operator.and_)
    __or__, __ror__ = _lanewise(operator.or_)
    __xor__, __rxor__ = _lanewise(operator.xor)
    __lshift__, __rlshift__ = _lanewise(operator.lshift)
    __rshift__, __rrshift__ = _lanewise(operator.rshift)
    __lt__, __gt__ = _lanewise(operator.lt)
    __le__, __ge__ = _lanewise(operator.le)
    __eq__, __ne__ = _lanewise(operator.eq)[0], _lanewise(operator.ne)[0]
    __neg__, __abs__ = _lanewise(operator.neg)[0], _lanewise(abs)[0]
    __invert__ = _lanewise(operator.invert)[0]

    def __bool__(self) -> bool:
        raise CompileError("a vector has no truth value: use `pl.select`, or test its lanes")
