"""Tensors in the block formats of GGUF files."""

from collections.abc import Sequence

import numpy as np

from pumice.core import sizes
from pumice.core.blocks import ALL_FORMATS, head_bytes, nibbles
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT8, UINT16, UINT32
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant, reshape
from pumice.ops.arithmetic import bitcast, cast, convert
from pumice.ops.indexing import flatten, unstack
from pumice.ops.quant.packing import shift_left, shift_right
from pumice.ops.shaping import concat, slice_axis, stack


def decode(parts: Sequence[Value], name: str, shape: Shape, *, is_coarse: bool = False) -> Value:
    """The float32 that the bytes of `parts` stand for, one after another.

    With `is_coarse`, a matmul may round its other operand to int8, in groups of 16 or 32.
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


def from_nibbles(data: Value, scale: Value, zero: Value | None, *, is_coarse: bool) -> Value | None:
    """The weights `(code - zero) * scale` in blocks, if they are constants that a format suits.

    `data` is [rows, blocks, bytes], and has its codes in order, the low nibble first. So has
    `zero`, for each row.
    """
    (rows, blocks, length), size = data.shape, scale.dtype.itemsize
    name = nibbles(2 * int(length), size, zero is not None)
    are_fixed = all(x.folds for x in (data, scale, zero) if x is not None)
    if name not in ALL_FORMATS or not are_fixed or scale.dtype not in (FLOAT16, FLOAT32):
        return None
    count = rows * blocks
    early, late = unstack(reshape(data, (count, length // 16, 2, 8)), 2)
    evens, odds = early & 15 | shift_left(late, 4), shift_right(early, 4) | late & 240
    bits = bitcast(reshape(scale, (count,)), UINT16 if size == 2 else UINT32)
    head = [cast(shift_right(bits, 8 * i), UINT8) for i in range(size)]
    if zero is not None:
        zeros = reshape(stack([zero & 15, shift_right(zero, 4)], 2), (rows, 2 * zero.shape[1]))
        head += [flatten(slice_axis(zeros, 1, 0, blocks))] * (head_bytes(size, True) - size)
    whole = flatten(concat([stack(head, 1), reshape(stack([evens, odds], 3), (count, length))], 1))
    shape = rows, blocks * 2 * length
    return convert(decode([whole], name, shape, is_coarse=is_coarse), scale.dtype)
