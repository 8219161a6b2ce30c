"""The block formats of GGUF files, for NumPy's arrays and kernels' values.

A decoder gives a quad: four neighbouring elements, whose codes fill one word. It reads the file's
own bytes. Positions are terms, so that a kernel can tell which reads are aligned, and which equal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pumice.core import philox
from pumice.core.algebra import Term, divide
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, UINT16, UINT32, NDArray

GROUP = 16
"""In every format, so many neighbours have one scale and one offset."""
NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
ONES = 0x01010101
_AT_ONCE = 1 << 19  # elements, so that NumPy's temporaries stay in a cache


class Quad(NamedTuple):
    """`(code - zero) * scale + offset`, for each byte of `codes`, which is an int8."""

    codes: Any
    scale: Any
    zero: int = 0
    offset: Any = None
    is_signed: bool = False
    """Whether a code may be negative."""


class Block(ABC):
    """Its numbers are uint32, and its positions count bytes."""

    kit: philox.Kit

    @abstractmethod
    def word(self, at: Term) -> Any: ...

    @abstractmethod
    def rest(self, at: Term) -> Any:
        """A number whose lowest byte is that at `at`. If `at` is even, the next byte follows."""

    @abstractmethod
    def number(self, term: Term) -> Any: ...

    def byte(self, at: Term) -> Any:
        return self.rest(at) & 255

    def half(self, at: Term) -> Any:
        return self.kit.cast(
            self.kit.bitcast(self.kit.cast(self.rest(at), UINT16), FLOAT16), FLOAT32
        )

    def real(self, small: Any, less: int = 0) -> Any:
        """`small - less` as a float. Most chips convert more slowly than they subtract."""
        return self.kit.bitcast(small | 0x4B000000, FLOAT32) - float(2**23 + less)

    def field(self, start: int, bits: int, width: int, index: Term) -> Any:
        """Each `width` bytes give all their lowest fields, then all the next ones, and so on."""
        at, shift = _place(bits, width, index)
        return self.rest(start + at) >> self.number(shift) & (1 << bits) - 1

    def fields(self, start: int, bits: int, width: int, quad: Term) -> Any:
        """Four of those, each in a byte."""
        if width == 1:
            together, step = self.field(start, 4 * bits, 1, quad), 8 - bits
            found = together | together << step | together << 2 * step | together << 3 * step
        else:
            at, shift = _place(bits, width, 4 * quad)
            found = self.word(start + at) >> self.number(shift)
        return found & ((1 << bits) - 1) * ONES

    def looked_up(self, codes: Any, levels: Sequence[int]) -> Any:
        """Each byte's level, from 16."""
        words, result = [*map(self.number, np.array(levels, INT8).view(UINT32).tolist())], 0
        for shift in range(0, 32, 8):
            word = philox.picked(self.kit, words, codes >> shift + 2)
            result = (word >> (codes >> shift << 3 & 24) & 255) << shift | result
        return result

    def floats(self, quad: Quad) -> list[Any]:
        """Its codes less their zero."""
        codes, zero = (quad.codes ^ 128 * ONES, 128) if quad.is_signed else (quad.codes, quad.zero)
        return [self.real(codes >> shift & 255, zero) for shift in range(0, 32, 8)]


def _place(bits: int, width: int, index: Term) -> tuple[Term, Term]:
    group, rest = divide(index, width * 8 // bits)
    plane, at = divide(rest, width)
    return group * width + at, plane * bits


def _five_bits(b: Block, start: int, quad: Term) -> Any:
    return b.fields(start + 4, 4, 16, quad) | b.fields(start, 1, 1, quad) << 4


def _q8(b: Block, quad: Term, start: int) -> Quad:
    return Quad(b.word(start + 4 * quad), b.half(0), is_signed=True)


def _q2_k(b: Block, quad: Term) -> Quad:
    both = b.byte(divide(quad, 4)[0])
    scale, least = b.half(80) * b.real(both & 15), b.half(82) * b.real(both >> 4)
    return Quad(b.fields(16, 2, 32, quad), scale, 0, -least)


def _q3_k(b: Block, quad: Term) -> Quad:
    group = divide(quad, 4)[0]
    scale = b.real(b.field(96, 4, 8, group) | b.field(104, 2, 4, group) << 4, 32)
    return Quad(b.fields(32, 2, 32, quad) | b.fields(0, 1, 32, quad) << 2, b.half(108) * scale, 4)


def _with_six_bit_scales(b: Block, quad: Term, codes: Any) -> Quad:
    """The first four of each kind lie in one word, whose spare bits top up the other four."""
    is_late, place = map(b.number, divide(divide(quad, 8)[0], 4))

    def six_bits(start: int, shift: int) -> Any:
        early = b.word(start)
        late = b.word(12) >> shift & 15 * ONES | early >> 2 & 48 * ONES
        return b.real(b.kit.select(is_late > 0, late, early) >> 8 * place & 63)

    return Quad(codes, b.half(0) * six_bits(4, 0), 0, -(b.half(2) * six_bits(8, 4)))


def _q5_k(b: Block, quad: Term) -> Quad:
    return _with_six_bit_scales(b, quad, b.fields(48, 4, 32, quad) | b.fields(16, 1, 32, quad) << 4)


def _q6_k(b: Block, quad: Term) -> Quad:
    scale = b.half(208) * b.real(b.byte(192 + divide(quad, 4)[0]) ^ 128, 128)
    return Quad(b.fields(0, 4, 64, quad) | b.fields(128, 2, 32, quad) << 4, scale, 32)


def _q8_k(b: Block, quad: Term) -> Quad:
    return Quad(b.word(4 + 4 * quad), b.kit.bitcast(b.word(0), FLOAT32), is_signed=True)


def _nibbles(b: Block, quad: Term, scale_bytes: int, has_zero: bool) -> Quad:
    scale = b.half(0) if scale_bytes == 2 else b.kit.bitcast(b.word(0), FLOAT32)
    codes = b.fields(head_bytes(scale_bytes, has_zero), 4, 16, quad)
    if not has_zero:
        return Quad(codes, scale, 8)
    return Quad(
        codes + (b.number(128) - b.byte(scale_bytes)) * ONES ^ 128 * ONES, scale, is_signed=True
    )


def head_bytes(scale_bytes: int, has_zero: bool) -> int:
    """Of a block of nibbles. Its zero point takes two, so that all blocks start at even bytes."""
    return scale_bytes + 2 * has_zero


def nibbles(elements: int, scale_bytes: int, has_zero: bool) -> str:
    """The name of a format for ONNX's 4-bit weights, whose codes lie as in q4_0."""
    return f"{elements} nibbles with float{8 * scale_bytes}" + " and a zero point" * has_zero


def _iq4_nl(b: Block, quad: Term) -> Quad:
    return Quad(b.looked_up(b.fields(2, 4, 16, quad), NONLINEAR), b.half(0), is_signed=True)


def _iq4_xs(b: Block, quad: Term) -> Quad:
    run = divide(quad, 8)[0]
    scale = b.half(0) * b.real(b.field(4, 4, 1, run) | b.field(2, 2, 1, run) << 4, 32)
    return Quad(b.looked_up(b.fields(8, 4, 16, quad), NONLINEAR), scale, is_signed=True)


def _tq1_0(b: Block, quad: Term) -> Quad:
    """A byte is a fraction of 256, and its digits in base 3 are the codes."""
    select, own = b.kit.select, b.number(quad)
    first, second = (b.word(start + 4 * divide(quad, n)[1]) for start, n in ((0, 8), (32, 4)))
    word = select(own < 40, first, select(own < 60, second, b.word(48)))
    digit = select(own < 40, own >> 3, select(own < 60, (own >> 2) + 6 & 7, own & 3))
    power = select(digit < 4, b.number(0x1B090301) >> (digit << 3 & 24) & 255, 81)
    even, odd = (((x & 0xFF00FF) * power & 0xFF00FF) * 3 & 0x3000300 for x in (word, word >> 8))
    return Quad(even >> 8 | odd, b.half(52), 1)


def _mxfp4(b: Block, quad: Term) -> Quad:
    exponent = b.byte(0)
    bits = b.kit.select(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    codes = b.looked_up(b.fields(1, 4, 16, quad), DOUBLED_FLOAT4)
    return Quad(codes, b.kit.bitcast(bits, FLOAT32), is_signed=True)


def _nvfp4(b: Block, quad: Term) -> Quad:
    """The scales are float8_e4m3 with no sign and no NaN, in which 127 is 0."""
    byte, select = b.byte(divide(quad, 4)[0]), b.kit.select
    normal = b.kit.bitcast((byte & 127) + (119 << 3) << 20, FLOAT32)
    scale = select(byte & 127 < 8, b.real(byte & 7) * 2.0**-10, select(byte ^ 127 < 1, 0.0, normal))
    return Quad(b.looked_up(b.fields(4, 4, 8, quad), DOUBLED_FLOAT4), scale, is_signed=True)


class Format(NamedTuple):
    elements: int
    length: int
    """In bytes."""
    decode: Callable[[Block, Term], Quad]
    """It takes the number of a quad."""
    sharers: tuple[int, int] = (2, 1)
    """How many groups have their codes in the same bytes, and how many groups lie between."""
    span: int = 2 * GROUP
    """At least so many neighbours have one scale and one offset."""

    def words(self, elements: int) -> int:
        """Those that hold so many elements."""
        return -(-elements // self.elements * self.length // 4)


FORMATS = {
    "q1_0": Format(128, 18, lambda b, q: Quad(b.fields(2, 1, 1, q) << 1, b.half(0), 1)),
    "q2_0": Format(64, 18, lambda b, q: Quad(b.fields(2, 2, 1, q), b.half(0), 1)),
    "q4_0": Format(32, 18, lambda b, q: Quad(b.fields(2, 4, 16, q), b.half(0), 8)),
    "q4_1": Format(32, 20, lambda b, q: Quad(b.fields(4, 4, 16, q), b.half(0), 0, b.half(2))),
    "q5_0": Format(32, 22, lambda b, q: Quad(_five_bits(b, 2, q), b.half(0), 16)),
    "q5_1": Format(32, 24, lambda b, q: Quad(_five_bits(b, 4, q), b.half(0), 0, b.half(2))),
    "q8_0": Format(32, 34, partial(_q8, start=2)),
    "q8_1": Format(32, 36, partial(_q8, start=4)),
    "q2_k": Format(256, 84, _q2_k, (4, 2), GROUP),
    "q3_k": Format(256, 110, _q3_k, (4, 2), GROUP),
    "q4_k": Format(
        256, 144, lambda b, q: _with_six_bit_scales(b, q, b.fields(16, 4, 32, q)), (2, 2)
    ),
    "q5_k": Format(256, 176, _q5_k, (2, 2)),
    "q6_k": Format(256, 210, _q6_k, (4, 2), GROUP),
    "q8_k": Format(256, 292, _q8_k),
    "iq4_nl": Format(32, 18, _iq4_nl),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b, q: Quad(b.fields(0, 2, 32, q), b.half(64), 1), (4, 2)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4, span=GROUP),
}
"""By their names in GGUF."""
ALL_FORMATS = FORMATS | {
    nibbles(n, size, zero): Format(
        n, head_bytes(size, zero) + n // 2, partial(_nibbles, scale_bytes=size, has_zero=zero)
    )
    for n, size, zero in product((32, 64, 128, 256), (2, 4), (False, True))
}


class _Blocks(Block):
    """Many at once, in NumPy."""

    kit = philox.NUMPY

    def __init__(self, rows: NDArray) -> None:
        self._bytes = np.zeros((len(rows), rows.shape[1] + 3), np.uint8)
        self._bytes[:, :-3] = rows

    def word(self, at: Term) -> NDArray:
        assert isinstance(at, int)
        return self._bytes[:, at : at + 4].view(UINT32)[:, 0].copy()

    rest = word

    def number(self, term: Term) -> NDArray:
        return np.array(term, UINT32)


def decoded(data: NDArray, name: str, count: int) -> NDArray:
    """The first `count` blocks of `data`, as rows of float32."""
    elements, length, decode, *_ = ALL_FORMATS[name]
    rows, step = data[: count * length].reshape(count, length), _AT_ONCE // elements
    result = np.empty((count, elements // GROUP, GROUP), FLOAT32)
    for start in range(0, count, step):
        blocks, part = _Blocks(rows[start : start + step]), result[start : start + step]
        quads = [decode(blocks, quad) for quad in range(elements // 4)]
        codes, leaders = np.stack([x.codes for x in quads], 1).view(INT8), quads[:: GROUP // 4]
        np.subtract(codes.reshape(part.shape), quads[0].zero, part, dtype=FLOAT32)
        part *= np.stack([x.scale for x in leaders], 1)[..., None]
        if quads[0].offset is not None:
            part += np.stack([x.offset for x in leaders], 1)[..., None]
    return result.reshape(count, elements)
