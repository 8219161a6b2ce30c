"""Conversions to and from the types of 8 bits and fewer, which kernels hold as bytes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType
from pumice.graph.value import Value, constant, elementwise
from pumice.ops.arithmetic import absolute, bitcast, cast, clip, convert, minimum, where
from pumice.ops.indexing import gather
from pumice.ops.quant.packing import shift_left, shift_right

Rounding: TypeAlias = Literal["up", "down", "nearest"]


@dataclass(frozen=True)
class _Format:
    """A float with a sign. The last three are codes of positive numbers."""

    fraction_bits: int
    bias: int
    greatest: int
    overflow: int
    nan: int


_FORMATS = {
    "float8_e4m3fn": _Format(3, 7, greatest=0x7E, overflow=0x7F, nan=0x7F),
    "float8_e4m3fnuz": _Format(3, 8, greatest=0x7F, overflow=0x80, nan=0x80),
    "float8_e5m2": _Format(2, 15, greatest=0x7B, overflow=0x7C, nan=0x7E),
    "float8_e5m2fnuz": _Format(2, 16, greatest=0x7F, overflow=0x80, nan=0x80),
    "float4_e2m1fn": _Format(1, 1, greatest=0x7, overflow=0x7, nan=0x8),
}
_EXPONENT_BIAS, _EXPONENT_NAN = 127, 0xFF  # float8_e8m0fnu


def is_integer(dtype: DType) -> bool:
    """Of any width."""
    return "int" in dtype.name


def is_signed(dtype: DType) -> bool:
    return dtype.name.startswith("int")


def integer_limits(dtype: DType) -> tuple[int, int]:
    count = 1 << dtypes.bits(dtype)
    return (-count // 2, count // 2 - 1) if is_signed(dtype) else (0, count - 1)


def decode(x: Value) -> Value:
    """A narrow type as int32 or float32, exactly."""
    if not is_integer(x.dtype):
        return look_up(bitcast(x, UINT8), x.dtype)
    spare = 32 - dtypes.bits(x.dtype)
    byte = convert(bitcast(x, INT8), INT32)
    if is_signed(x.dtype):
        return shift_right(shift_left(byte, spare), spare)
    return byte & integer_limits(x.dtype)[1]


def look_up(codes: Value, dtype: DType) -> Value:
    """The float32 that each code of `dtype` stands for.

    Taking the bits apart needs more steps than fit in the load of a matmul.
    """
    with np.errstate(invalid="ignore"):
        table = np.arange(256, dtype=UINT8).view(dtype).astype(FLOAT32)
    return gather(constant(table), [convert(codes, UINT8)])


def encode(x: Value, dtype: DType, *, saturate: bool = True, rounding: Rounding = "up") -> Value:
    """`x` as a narrow type. Floats round to nearest even.

    Beyond the range of a narrow integer, integers wrap and floats give 0, as in ml_dtypes.
    `rounding` is for float8_e8m0fnu, which has only an exponent and drops the sign.
    """
    if is_integer(dtype):
        if dtypes.is_float(x.dtype):
            least, greatest = integer_limits(dtype)
            x = where((x > least - 1) & (x < greatest + 1), x, 0)
        codes = cast(x, INT32) & (2 ** dtypes.bits(dtype) - 1)
    else:
        x = x if x.dtype == FLOAT64 else convert(x, FLOAT32)
        if dtype.name in _FORMATS:
            codes = _float_codes(x, _FORMATS[dtype.name], 1 << dtypes.bits(dtype) - 1, saturate)
        else:
            codes = _exponent_codes(x, saturate, rounding)
    return bitcast(cast(codes, UINT8), dtype)


def _taken_apart(x: Value) -> tuple[Value, Value, int, int]:
    """Whether the sign is set, the other bits, how many are the fraction's, and the bias."""
    bits, info = bitcast(x, INT64 if x.dtype == FLOAT64 else INT32), np.finfo(x.dtype)
    return bits < 0, bits & dtypes.limits(bits.dtype)[1], info.nmant, info.maxexp - 1


def _float_codes(x: Value, form: _Format, sign: int, saturate: bool) -> Value:
    negative, bits, fraction_bits, bias = _taken_apart(x)
    dropped = fraction_bits - form.fraction_bits
    rebased = bits - ((bias - form.bias) << fraction_bits)
    nudged = rebased + (2 ** (dropped - 1) - 1) + (shift_right(rebased, dropped) & 1)
    least_normal = 2.0 ** (1 - form.bias)
    steps = elementwise("round", absolute(x) * (2**form.fraction_bits / least_normal))
    codes = where(absolute(x) < least_normal, cast(steps, bits.dtype), shift_right(nudged, dropped))
    codes = minimum(codes, form.greatest if saturate else form.overflow)
    codes = where(elementwise("isnan", x), form.nan, codes)
    if form.overflow == sign:  # NaN has taken the place of -0
        negative &= codes > 0
    return where(negative, codes | sign, codes)


def _exponent_codes(x: Value, saturate: bool, rounding: Rounding) -> Value:
    _, bits, fraction_bits, bias = _taken_apart(x)
    one = 1 << fraction_bits
    if x.dtype == FLOAT32:  # the least power is subnormal there, and a GPU may flush it
        rebased = where(bits < one, 2 * bits - one, minimum(bits, _EXPONENT_NAN * one))
    else:
        rebased = bits - (bias - _EXPONENT_BIAS) * one
    nudge = {"up": one - 1, "down": 0, "nearest": one // 2}[rounding]
    codes = shift_right(rebased + nudge, fraction_bits)
    if saturate:
        return where(elementwise("isnan", x), _EXPONENT_NAN, clip(codes, 0, _EXPONENT_NAN - 1))
    return where(rebased < 0, _EXPONENT_NAN, minimum(codes, _EXPONENT_NAN))
