"""Tensors in the block formats of GGUF files."""

from collections.abc import Sequence

import numpy as np

from pumice.core import sizes
from pumice.core.blocks import FORMATS
from pumice.core.dtypes import UINT8
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant
from pumice.ops.shaping import concat


def decode(parts: Sequence[Value], name: str, shape: Shape, *, is_coarse: bool = False) -> Value:
    """The float32 that the bytes of `parts` stand for, one after another.

    With `is_coarse`, a matmul may round its other operand to int8, in groups of 16.
    """
    elements, length = FORMATS[name][:2]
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
