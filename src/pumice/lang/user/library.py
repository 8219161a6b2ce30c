"""Functions of numbers. Each also takes vectors, and Python's own numbers."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

from pumice.core.dtypes import BOOL, FLOAT32, INT32, UINT32, UINT64, DType
from pumice.core.errors import CompileError
from pumice.ir.kernel import Op
from pumice.lang import value
from pumice.lang.math import arithmetic, exponentials, logarithms, powers, special, trigonometry
from pumice.lang.tracing import builder
from pumice.lang.user.scalars import Scalar, bare, by_lanes, cast, common, ordered, wrap
from pumice.lang.value import IrValue, Position, apply

Function = Callable[..., Any]
_LN2 = math.log(2)


def _lifted(rule: Callable[..., IrValue], least: Any = False) -> Function:
    """The operands promote with one another, and with `least`."""

    def function(*operands: Any) -> Scalar:
        dtype = ordered(*operands, least)
        return wrap(rule(*(bare(x, dtype) for x in operands)))

    return functools.partial(by_lanes, function)


def _of_floats(
    rule: Callable[..., IrValue], hardware: Callable[..., IrValue] | None = None
) -> Function:
    """`hardware` serves float32 in a relaxed kernel."""

    def chosen(*operands: IrValue) -> IrValue:
        is_relaxed = operands[0].dtype == FLOAT32 and not builder().is_strict
        return (hardware if hardware and is_relaxed else rule)(*operands)

    return _lifted(chosen, 0.0)


def _rounding(rule: Callable[[IrValue], IrValue]) -> Function:
    return _lifted(lambda x: rule(x) if x.dtype.kind == "f" else x)


sqrt = _of_floats(arithmetic.sqrt, lambda x: apply(Op.SQRT, x))
rsqrt = _of_floats(
    lambda x: arithmetic.divide(value.constant(1.0, x.dtype), arithmetic.sqrt(x)),
    lambda x: 1.0 / apply(Op.SQRT, x),
)
exp = _of_floats(exponentials.exp, exponentials.fast_exp)
exp2 = _of_floats(exponentials.exp2, exponentials.fast_exp2)
log = _of_floats(logarithms.log, lambda x: logarithms.fast_log2(x) * _LN2)
log2 = _of_floats(logarithms.log2, logarithms.fast_log2)
expm1, log1p, log10 = map(_of_floats, (exponentials.expm1, logarithms.log1p, logarithms.log10))
sin, cos, tan = map(_of_floats, (trigonometry.sin, trigonometry.cos, trigonometry.tan))
asin, acos, atan = map(_of_floats, (trigonometry.asin, trigonometry.acos, trigonometry.atan))
sinh, cosh, tanh = map(_of_floats, (exponentials.sinh, exponentials.cosh, exponentials.tanh))
asinh, acosh, atanh = map(_of_floats, (logarithms.asinh, logarithms.acosh, logarithms.atanh))
erf, erfc = map(_of_floats, (special.erf, special.erfc))
gamma, lgamma = map(_of_floats, (special.gamma, special.lgamma))
atan2, hypot, cbrt = (
    _of_floats(trigonometry.atan2),
    _of_floats(powers.hypot),
    _of_floats(powers.cbrt),
)
copysign, fmod = _of_floats(arithmetic.copysign), _of_floats(arithmetic.fmod)
floor, ceil, trunc, rint = map(
    _rounding, (arithmetic.floor, arithmetic.ceil, arithmetic.trunc, arithmetic.round_even)
)
isnan = _of_floats(arithmetic.isnan)
isinf = _of_floats(lambda x: arithmetic.absolute(x) == math.inf)
isfinite = _of_floats(lambda x: ~arithmetic.isnan(x) & (arithmetic.absolute(x) != math.inf))
minimum, maximum, fma = (
    _lifted(arithmetic.minimum),
    _lifted(arithmetic.maximum),
    _lifted(value.fma, 0),
)


def clip(x: Any, least: Any, greatest: Any) -> Any:
    return minimum(maximum(x, least), greatest)


def select(condition: Any, yes: Any, no: Any) -> Any:
    """Unlike `yes if condition else no`, it computes both, and takes vectors."""

    def one(test: Any, a: Any, b: Any) -> Scalar:
        return wrap(value.select(bare(test, BOOL), bare(a, common(a, b)), bare(b, common(a, b))))

    return by_lanes(one, condition, yes, no)


# Bits


def _of_bits(rule: Callable[..., IrValue], *, counts: bool = False) -> Function:
    """`rule` takes an unsigned integer of 32 or 64 bits, how many of those are used, and more."""

    def function(x: Any, *more: Any) -> Scalar:
        if (dtype := common(x)).kind not in "iu":
            raise CompileError(f"the bits of {dtype} are reached with `pl.bitcast`")
        bits, wide = 8 * dtype.itemsize, UINT64 if dtype.itemsize == 8 else UINT32
        word = bare(x, dtype).cast(wide)
        result = rule(word & (1 << bits) - 1 if bits < 32 else word, bits, *more)
        return wrap(result.cast(INT32 if counts else dtype))

    return functools.partial(by_lanes, function)


def _every(run: int, dtype: DType) -> int:
    """Runs of so many ones and zeros in turn."""
    return ((1 << 8 * dtype.itemsize) - 1) // ((1 << run) + 1)


def _count(x: IrValue, _: int) -> IrValue:
    x -= x >> 1 & _every(1, x.dtype)
    x = (x & _every(2, x.dtype)) + (x >> 2 & _every(2, x.dtype))
    ones = ((1 << 8 * x.dtype.itemsize) - 1) // 255
    return (x + (x >> 4) & _every(4, x.dtype)) * ones >> 8 * x.dtype.itemsize - 8


def _leading(x: IrValue, bits: int) -> IrValue:
    for step in range(bits.bit_length() - 1):
        x |= x >> (1 << step)
    return bits - _count(x, bits)


def _reversed(x: IrValue, bits: int) -> IrValue:
    for run in (1 << step for step in range(bits.bit_length() - 1)):
        x = (x & _every(run, x.dtype)) << run | x >> run & _every(run, x.dtype)
    return x


def _rotated(x: IrValue, bits: int, count: Position) -> IrValue:
    if common(count).kind == "f":
        raise CompileError("bits are rotated by an integer")
    count = count % bits if isinstance(count, int) else bare(count, x.dtype) & bits - 1
    return x << count | x >> (bits - count & bits - 1)


count_ones, leading_zeros = _of_bits(_count, counts=True), _of_bits(_leading, counts=True)
trailing_zeros = _of_bits(lambda x, n: _count(~x & x - 1 & (1 << n) - 1, n), counts=True)
reverse_bits, rotate_left = _of_bits(_reversed), _of_bits(_rotated)


def _folding(pair: Function) -> Function:
    return lambda *items: functools.reduce(pair, items if len(items) > 1 else items[0])


_IN_MATH = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos"),
    *("cosh", "erf", "erfc", "exp", "exp2", "expm1", "fmod", "gamma", "hypot", "isfinite"),
    *("isinf", "isnan", "lgamma", "log10", "log1p", "log2", "sin", "sinh", "sqrt", "tan", "tanh"),
)
FOR_PYTHONS: dict[Function, Function] = {
    **{getattr(math, name): globals()[name] for name in _IN_MATH},
    math.log: lambda x, base=None: log(x) if base is None else log(x) / log(base),
    math.pow: lambda x, y: cast(x, common(x, y, 0.0)) ** y,
    math.fabs: lambda x: abs(cast(x, common(x, 0.0))),
    math.floor: lambda x: _whole(floor(x)),
    math.ceil: lambda x: _whole(ceil(x)),
    math.trunc: lambda x: _whole(x),
    round: lambda x: _whole(rint(x)),
    int: lambda x: _whole(x),
    float: lambda x: cast(x, common(x, 0.0)),
    bool: lambda x: cast(x, BOOL),
    builtins.min: _folding(minimum),
    builtins.max: _folding(maximum),
}
"""What stands in for Python's own functions when they meet a kernel's values."""


def _whole(x: Any) -> Any:
    return x if common(x).kind in "iu" else cast(x, INT32)
