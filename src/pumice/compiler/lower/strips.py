"""Lays weights out for a CPU, in strips as wide as a vector. One load then serves all lanes."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pumice import ops
from pumice.core.blocks import ALL_FORMATS
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply


def in_strips(matrices: Value, lanes: int, depth: int) -> Value:
    """From [batch, K, columns] to [batch, strip, step, lane, depth], with zeros past the ends."""
    batch, k_size, columns = map(int, matrices.shape)
    padded = ops.pad(matrices, [(0, 0), (0, -k_size % depth), (0, -columns % lanes)])
    split = ops.reshape(padded, (batch, -(-k_size // depth), depth, -(-columns // lanes), lanes))
    return ops.permute(split, (0, 3, 1, 4, 2))


def interleave_blocks(outputs: Sequence[Value], lanes: int) -> list[Value]:
    """Quantised blocks keep their bytes, but the words of a strip's rows take turns."""

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if not (isinstance(unpack := value.primitive, p.Unpack) and inputs[0].folds):
            return None
        own, (*outer, width) = ALL_FORMATS[unpack.format], unpack.shape
        rows, length = math.prod(outer), width // own.elements * own.length
        if rows < lanes or width % own.elements:
            return None
        data = ops.reshape(ops.slice_axis(inputs[0], 0, 0, rows * length), (1, rows, length))
        strips = in_strips(ops.transpose(data), lanes, 4)
        flat = ops.reshape(strips, (math.prod(map(int, strips.shape)),))
        return apply(replace(unpack, lanes=lanes), ops.pad(flat, [(0, 4 * lanes)]))

    return rewrite(outputs, rule)
