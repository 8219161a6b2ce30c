"""The block formats of GGUF files.

Each is rewritten as plain codes with a scale and an offset for each run of them. For weights that
happens once, on the host, and leaves a kernel the same few steps for every format.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from pumice.core import sizes
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, UINT16, NDArray
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, describe
from pumice.graph.value import Value, constant, reshape
from pumice.ops.arithmetic import bitcast, cast, convert
from pumice.ops.indexing import gather
from pumice.ops.quant.narrow import encode
from pumice.ops.quant.packing import pack, shift_left, shift_right
from pumice.ops.quant.quantization import over_blocks, widen
from pumice.ops.shaping import concat, expand_dims, slice_axis

_INT2, _INT4, _UINT2, _UINT4 = map(
    np.dtype, (ml_dtypes.int2, ml_dtypes.int4, ml_dtypes.uint2, ml_dtypes.uint4)
)
_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32
)
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], FLOAT32)


@dataclass(frozen=True)
class _Runs:
    """`levels[codes] * scale + offset`. The first axis of each tensor counts blocks."""

    codes: Value
    scale: Value
    offset: Value | None = None
    levels: NDArray | None = None


def _bytes(blocks: Value, start: int, count: int) -> Value:
    return slice_axis(blocks, 1, start, start + count)


def _half(blocks: Value, start: int) -> Value:
    bits = cast(pack(_bytes(blocks, start, 2), 8), UINT16)
    return convert(bitcast(bits, FLOAT16), FLOAT32)


def _planes(blocks: Value, start: int, count: int, bits: int, width: int) -> Value:
    """Each `width` bytes give all their lowest fields, then all the next ones, and so on."""
    groups = reshape(_bytes(blocks, start, count), (blocks.shape[0], count // width, 1, width))
    shifts = constant([[shift] for shift in range(0, 8, bits)], UINT8)
    fields = shift_right(groups, shifts) & (2**bits - 1)
    return bitcast(reshape(fields, (blocks.shape[0], count * 8 // bits)), INT8)


def _times(factor: Value, counts: Value) -> Value:
    return factor * convert(counts, FLOAT32)


def _five_bits(blocks: Value, start: int) -> Value:
    return _planes(blocks, start + 4, 16, 4, 16) | shift_left(_planes(blocks, start, 4, 1, 1), 4)


def _q8(blocks: Value, start: int) -> _Runs:
    return _Runs(bitcast(_bytes(blocks, start, 32), INT8), _half(blocks, 0))


def _q2_k(b: Value) -> _Runs:
    low, high = _bytes(b, 0, 16) & 15, shift_right(_bytes(b, 0, 16), 4)
    codes = encode(_planes(b, 16, 64, 2, 32), _UINT2)
    return _Runs(codes, _times(_half(b, 80), low), -_times(_half(b, 82), high))


def _q3_k(b: Value) -> _Runs:
    codes = _planes(b, 32, 64, 2, 32) | shift_left(_planes(b, 0, 32, 1, 32), 2)
    scales = _planes(b, 96, 8, 4, 8) | shift_left(_planes(b, 104, 4, 2, 4), 4)
    return _Runs(encode(codes - 4, _INT4), _times(_half(b, 108), scales - 32))


def _with_six_bit_scales(b: Value, codes: Value) -> _Runs:
    def six_bits(start: int, low: Value) -> Value:
        first = _bytes(b, start, 4)
        return concat([first & 63, low | shift_left(shift_right(first, 6), 4)], 1)

    scales, least = (
        six_bits(4, _bytes(b, 12, 4) & 15),
        six_bits(8, shift_right(_bytes(b, 12, 4), 4)),
    )
    return _Runs(codes, _times(_half(b, 0), scales), -_times(_half(b, 2), least))


def _q5_k(b: Value) -> _Runs:
    codes = _planes(b, 48, 128, 4, 32) | shift_left(_planes(b, 16, 32, 1, 32), 4)
    return _with_six_bit_scales(b, codes)


def _q6_k(b: Value) -> _Runs:
    codes = _planes(b, 0, 128, 4, 64) | shift_left(_planes(b, 128, 64, 2, 32), 4)
    return _Runs(codes - 32, _times(_half(b, 208), bitcast(_bytes(b, 192, 16), INT8)))


def _q8_k(b: Value) -> _Runs:
    return _Runs(bitcast(_bytes(b, 4, 256), INT8), bitcast(pack(_bytes(b, 0, 4), 8), FLOAT32))


def _nibbles(b: Value, start: int, count: int, width: int) -> Value:
    return encode(_planes(b, start, count, 4, width), _UINT4)


def _iq4_xs(b: Value) -> _Runs:
    scales = _planes(b, 4, 4, 4, 1) | shift_left(_planes(b, 2, 2, 2, 1), 4)
    return _Runs(_nibbles(b, 8, 128, 16), _times(_half(b, 0), scales - 32), levels=_NONLINEAR)


def _less_one(codes: Value, scale: Value) -> _Runs:
    """-1 to 2 fit in two bits only if they are negated."""
    return _Runs(encode(1 - codes, _INT2), -scale)


def _tq1_0(b: Value) -> _Runs:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    parts = []
    for start, width, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4)):
        powers = constant([[3**digit] for digit in range(digits)], UINT8)
        rest = convert(expand_dims(_bytes(b, start, width), [1]) * powers, INT32)
        parts.append(reshape(shift_right(rest * 3, 8), (b.shape[0], digits * width)))
    return _Runs(encode(concat(parts, 1) - 1, _INT2), _half(b, 52))


def _mxfp4(b: Value) -> _Runs:
    scale = gather(constant(2.0 ** np.arange(-128, 128), FLOAT32), [_bytes(b, 0, 1)])
    return _Runs(_nibbles(b, 1, 16, 16), scale, levels=_DOUBLED_FLOAT4)


def _nvfp4(b: Value) -> _Runs:
    """The scales are float8_e4m3 with no sign and no NaN, in which 127 is 0."""
    halved = np.arange(127, dtype=UINT8).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32) / 2
    scale = gather(constant([*halved, 0, *halved, 240], FLOAT32), [_bytes(b, 0, 4)])
    return _Runs(_nibbles(b, 4, 32, 8), scale, levels=_DOUBLED_FLOAT4)


FORMATS: dict[str, tuple[int, int, Callable[[Value], _Runs]]] = {
    "q1_0": (128, 18, lambda b: _Runs(encode(_planes(b, 2, 16, 1, 1) * 2 - 1, _INT2), _half(b, 0))),
    "q2_0": (64, 18, lambda b: _less_one(_planes(b, 2, 16, 2, 1), _half(b, 0))),
    "q4_0": (32, 18, lambda b: _Runs(encode(_planes(b, 2, 16, 4, 16) - 8, _INT4), _half(b, 0))),
    "q4_1": (32, 20, lambda b: _Runs(_nibbles(b, 4, 16, 16), _half(b, 0), _half(b, 2))),
    "q5_0": (32, 22, lambda b: _Runs(_five_bits(b, 2) - 16, _half(b, 0))),
    "q5_1": (32, 24, lambda b: _Runs(_five_bits(b, 4), _half(b, 0), _half(b, 2))),
    "q8_0": (32, 34, partial(_q8, start=2)),
    "q8_1": (32, 36, partial(_q8, start=4)),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _nibbles(b, 16, 128, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, _q8_k),
    "iq4_nl": (32, 18, lambda b: _Runs(_nibbles(b, 2, 16, 16), _half(b, 0), levels=_NONLINEAR)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _less_one(_planes(b, 0, 64, 2, 32), _half(b, 64))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}
"""The elements of a block, its bytes, and how to read it."""


def decode(data: Value, name: str, shape: Shape) -> Value:
    """The float32 that the bytes in `data` stand for."""
    elements, length, read = FORMATS[name]
    if not shape or any(size < 0 for size in shape) or shape[-1] % elements != 0:
        raise ShapeError(f"{describe(shape)} does not end in whole blocks of {elements}")
    count = sizes.product(shape) // elements
    if data.dtype != UINT8 or data.shape != (count * length,):
        raise ShapeError(
            f"{describe(shape)} in {name} needs uint8 {describe([count * length])}, "
            f"got {data.dtype} {describe(data.shape)}"
        )
    runs = read(reshape(data, (count, length)))
    codes, run = widen(runs.codes), elements // int(runs.scale.shape[1])
    numbers = codes if runs.levels is None else gather(constant(runs.levels), [codes])
    numbers = convert(numbers, FLOAT32) * over_blocks(runs.scale, 1, run, elements)
    if runs.offset is not None:
        numbers += over_blocks(runs.offset, 1, run, elements)
    return reshape(numbers, shape)
