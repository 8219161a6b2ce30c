"""Tensors in the block formats of GGUF files."""

from collections.abc import Sequence

import numpy as np

from pumice.core import sizes
from pumice.core.blocks import ALL_FORMATS, WIDE_Q4_0
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT8, UINT16, UINT32
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant, reshape
from pumice.ops.arithmetic import bitcast, cast, convert
from pumice.ops.indexing import flatten, unstack
from pumice.ops.quant.packing import shift_left, shift_right
from pumice.ops.shaping import concat, stack


def decode(parts: Sequence[Value], name: str, shape: Shape, *, is_coarse: bool = False) -> Value:
    """The float32 that the bytes of `parts` stand for, one after another.

    With `is_coarse`, a matmul may round its other operand to int8, in groups of 16.
    """
    elements, length = ALL_FORMATS[name][:2]
    if not shape or any(size < 0 for size in shape) or shape[-1] % elements != 0:
        raise ShapeError(f"{describe(shape)} does not end in whole blocks of {elements}")
    count = int(sizes.product(shape)) // elements
    if count * max(elements, length) >= 2**32:
        raise UnsupportedError(f"{describe(shape)} is too large for a tensor in blocks")
    is_flat = all(part.dtype == UINT8 and part.ndim == 1 for part in parts)
    if not is_flat or sum(part.shape[0] for part in parts) != count * length:
        raise ShapeError(
            f"{describe(shape)} in {name} needs uint8 {describe([count * length])}, "
            f"got {parts[0].dtype} {describe(parts[0].shape)}"
        )
    spare = [constant(np.zeros(4 + -count * length % 4, UINT8))] * (length % 4 > 0)
    return apply(p.Unpack(name, tuple(map(int, shape)), is_coarse), concat([*parts, *spare], 0))


def from_nibbles(data: Value, scale: Value) -> Value | None:
    """The weights `(code - 8) * scale` as coarse q4_0, if they are constants in such blocks.

    `data` is [rows, blocks, bytes], and has its codes in order, the low nibble first.
    """
    rows, blocks, length = data.shape
    if length != 16 or not (data.folds and scale.folds) or scale.dtype not in (FLOAT16, FLOAT32):
        return None
    count, is_half = rows * blocks, scale.dtype == FLOAT16
    early, late = unstack(reshape(data, (count, 2, 8)), 1)
    evens, odds = early & 15 | shift_left(late, 4), shift_right(early, 4) | late & 240
    bits = bitcast(reshape(scale, (count,)), UINT16 if is_half else UINT32)
    head = stack([cast(shift_right(bits, 8 * i), UINT8) for i in range(scale.dtype.itemsize)], 1)
    whole = flatten(concat([head, reshape(stack([evens, odds], 2), (count, 16))], 1))
    name, shape = "q4_0" if is_half else WIDE_Q4_0, (rows, blocks * 32)
    return convert(decode([whole], name, shape, is_coarse=True), scale.dtype)
