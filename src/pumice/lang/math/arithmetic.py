"""Arithmetic that drivers do loosely, wrongly at the edges, or not at all.

This and the functions built on it assume no more of a driver than Vulkan promises: a quotient
may be off by 2.5 ulp, `fma` may round twice, and subnormal numbers may be flushed to zero.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from pumice.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64
from pumice.ir.kernel import Op
from pumice.lang.frontend.decorators import function, rolled
from pumice.lang.tracing import features
from pumice.lang.value import IrValue, apply, constant, fma, select


@function
def _in_a_loop(x: IrValue, coefficients: Sequence[float]) -> IrValue:
    """Emulated, each step is hundreds of instructions."""
    total = constant(coefficients[-1], x.dtype)
    for step in rolled(1, len(coefficients)):
        coefficient = constant(coefficients[0], x.dtype)
        for back, other in enumerate(coefficients[-2:0:-1], 1):
            coefficient = select(step == back, other, coefficient)
        total = fma(total, x, coefficient)
    return total


def polynomial(x: IrValue, table: Mapping[int, Sequence[float]]) -> IrValue:
    """One of `core.polynomials`."""
    if _is_emulated(x):
        return _in_a_loop(x, table[x.dtype.itemsize])
    *coefficients, last = table[x.dtype.itemsize]
    total = constant(last, x.dtype)
    for coefficient in reversed(coefficients):
        total = fma(total, x, coefficient)
    return total


def odd_polynomial(x: IrValue, table: Mapping[int, Sequence[float]]) -> IrValue:
    """x + x³ P(x²). It turns -0 into 0."""
    square = x * x
    return fma(x * square, polynomial(square, table), x)


def fraction_bits(x: IrValue) -> int:
    return 23 if x.dtype == FLOAT32 else 52


def exponent_bias(x: IrValue) -> int:
    return 127 if x.dtype == FLOAT32 else 1023


def least_normal(x: IrValue) -> float:
    return float(np.finfo(x.dtype).smallest_normal)


def signed_bits(x: IrValue) -> IrValue:
    return x.bitcast(INT32 if x.dtype == FLOAT32 else INT64)


def power_of_two(exponent: IrValue, like: IrValue) -> IrValue:
    """For an int32 that is the exponent of a normal number."""
    biased = (exponent + exponent_bias(like)).cast(signed_bits(like).dtype)
    return (biased << fraction_bits(like)).bitcast(like.dtype)


def bits_of(x: IrValue) -> tuple[IrValue, int]:
    """A float as an unsigned integer, and the mask of its sign."""
    return x.bitcast(UINT32 if x.dtype == FLOAT32 else UINT64), 1 << 8 * x.dtype.itemsize - 1


def isnan(x: IrValue) -> IrValue:
    """By its bits: a GPU's driver may assume that `x != x` is false."""
    if features().lanes:
        return x != x
    bits, sign = bits_of(x)
    return (bits & sign - 1) > (0x7F800000 if x.dtype == FLOAT32 else 0x7FF << 52)


def absolute(x: IrValue) -> IrValue:
    if x.dtype.kind != "f":
        return select(x < 0, -x, x)
    bits, sign = bits_of(x)
    return (bits & sign - 1).bitcast(x.dtype)


def copysign(magnitude: IrValue, x: IrValue) -> IrValue:
    bits, sign = bits_of(x)
    return (bits_of(absolute(magnitude))[0] | bits & sign).bitcast(x.dtype)


def _second_if(test: IrValue, a: IrValue, b: IrValue) -> IrValue:
    """NaN wins. `b` is mostly a constant, and on a strict driver a NaN in `a` fails `test`."""
    if a.dtype.kind != "f":
        return select(test, b, a)
    return select(
        (test if a.dtype in features().strict_floats else test & ~isnan(a)) | isnan(b), b, a
    )


def maximum(a: IrValue, b: IrValue) -> IrValue:
    if a.dtype == BOOL:
        return a | b
    return _second_if(a <= b, a, b)


def minimum(a: IrValue, b: IrValue) -> IrValue:
    if a.dtype == BOOL:
        return a & b
    return _second_if(a >= b, a, b)


def saturate(x: IrValue, least: IrValue, greatest: IrValue) -> IrValue:
    """The bounds are numbers, in order. NaN gives the least."""
    if x.dtype == FLOAT32 and FLOAT32 in features().strict_floats:
        return apply(Op.CLAMP, x, least, greatest)
    raised = select(isnan(x) | (x < least), least, x)
    return select(raised > greatest, greatest, raised)


def _refined(estimate: IrValue, other: IrValue, product: IrValue, slope: IrValue) -> IrValue:
    """One Newton step towards `estimate * other == product`.

    A GPU's 21 / 7 may be just under 3, which `floor` then turns into 2. The step is left out
    where the left side might be flushed to zero, or is not finite.
    """
    better = fma(fma(-estimate, other, product), slope, estimate)
    usable = (absolute(product) > 2 * least_normal(product)) & (absolute(better) < math.inf)
    return select(usable, better, estimate)


def _is_emulated(x: IrValue) -> bool:
    """Its arithmetic is then our own, and rounds correctly."""
    return x.dtype.kind == "f" and x.dtype in features().emulated


def _rounds_well(x: IrValue) -> bool:
    return _is_emulated(x) or (x.dtype.kind == "f" and features().lanes > 0)


def moderate_divide(a: IrValue, b: IrValue) -> IrValue:
    """Of floats, where 1 / b is not subnormal. A GPU multiplies by that."""
    return a / b if _rounds_well(b) else _refined(a / b, b, a, 1.0 / b)


def divide(a: IrValue, b: IrValue) -> IrValue:
    """Integers round towards zero, and a zero divisor gives 0."""
    if _rounds_well(b):
        return a / b
    if a.dtype.kind == "f" and b.instruction.op is Op.CONSTANT and b.instruction.attribute == 0:
        return a * math.copysign(math.inf, b.instruction.attribute)  # lavapipe folds it to 0
    if a.dtype.kind == "f":
        scale = select(absolute(b) > 1 / least_normal(b), 0.25, constant(1.0, b.dtype))
        return moderate_divide(a * scale, b * scale)
    minus_one = b == -1 if a.dtype.kind == "i" else False  # the least integer would overflow
    quotient = apply(Op.DIVIDE, a, select((b == 0) | minus_one, 1, b))
    return select(b == 0, 0, select(minus_one, -a, quotient))


def sqrt(x: IrValue) -> IrValue:
    root = apply(Op.SQRT, x)
    return root if _rounds_well(x) else _refined(root, root, x, 0.5 / root)


def floor(x: IrValue) -> IrValue:
    return apply(Op.FLOOR, x)


def ceil(x: IrValue) -> IrValue:
    return -floor(-x)


def trunc(x: IrValue) -> IrValue:
    return copysign(floor(absolute(x)), x)


def round_even(x: IrValue) -> IrValue:
    """By adding a number that has no fraction. Lavapipe's own is wrong for large float64."""
    magnitude, whole = absolute(x), 2.0 ** fraction_bits(x)
    return select(magnitude < whole, copysign((magnitude + whole) - whole, x), x)


def nextafter(x: IrValue, target: IrValue) -> IrValue:
    """On the bits, since a driver may compare subnormal numbers as zeros."""
    bits, (aim, sign) = bits_of(x)[0], bits_of(target)
    outwards = ((bits ^ aim) < sign) & (bits < aim)
    moved = select((bits & sign - 1) == 0, aim & sign | 1, select(outwards, bits + 1, bits - 1))
    arrived = (bits == aim) | (((bits | aim) & sign - 1) == 0)
    return select(isnan(x) | isnan(target), math.nan, select(arrived, aim, moved).bitcast(x.dtype))


@function
def fmod(a: IrValue, b: IrValue) -> IrValue:
    """Exact, by long division: `a - trunc(a / b) * b` is not."""
    rest, unit, fraction = absolute(a), absolute(b), fraction_bits(a)
    high, low = ((bits_of(x)[0] >> fraction).cast(UINT32) for x in (rest, unit))
    steps = select(rest >= unit, high - low + select(low == 0, fraction, 1), 0)
    multiple = unit
    for _ in range(steps):
        multiple = multiple * 2.0 if multiple * 2.0 <= rest else multiple
    for _ in range(steps):
        rest = rest - multiple if rest >= multiple else rest
        multiple = multiple * 0.5 if multiple > unit else unit
    return select(absolute(a) < math.inf and unit > 0.0, copysign(rest, a), math.nan)


def _shift_count(count: IrValue) -> tuple[IrValue, IrValue]:
    """Whether `count` is within the width, and a count that is. Others are undefined on a GPU."""
    most = 8 * count.dtype.itemsize - 1
    valid = (count >= 0) & (count <= most)
    return valid, select(valid, count, most)


def shift_left(x: IrValue, count: IrValue) -> IrValue:
    valid, count = _shift_count(count)
    return select(valid, x << count, 0)


def shift_right(x: IrValue, count: IrValue) -> IrValue:
    valid, count = _shift_count(count)
    return select(valid, x >> count, x >> count >> 1)
