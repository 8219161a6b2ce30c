"""Finds, for each query of an attention, the range of keys that its masks leave.

The range is computed from the masks alone, and so once for all heads and layers that share them.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from pumice import ops
from pumice.compiler.lower.nodes import base
from pumice.compiler.passes.attention.softmax import Match
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, INT32
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, broadcast_shapes, broadcast_to, elementwise

_GAP = 60_000
"""A key whose bias is so far below its row's greatest has no weight. Float16's lowest is."""
_DEEPEST = 16  # steps of a mask through which a broadcast is looked for
_LEAST_KEYS, _LEAST_PADDED = 256, 512  # with no more, skipping does not repay finding the range
_NEVER = 2**31 - 1


class Ranges(NamedTuple):
    """Columns, without the axes along which they would only repeat."""

    first: Value
    touched: Value
    """The next key, from the first on, whose score a mask changes."""
    stop: Value


class Masks(NamedTuple):
    steps: dict[Value, Value]
    """Those that apply them, each with its operand that holds the scores."""
    bias: Value | None = None
    """The scores for a product of 0."""
    touches: Value | None = None
    """Where they change a score."""

    def key_ranges(self) -> Ranges | None:
        bias, touches = self.bias, self.touches
        if bias is None or touches is None or sizes.term(count := bias.shape[-1]) == 1:
            return None
        if sizes.term(bias.shape[-2]) == 1:
            if count <= _LEAST_PADDED:
                return None
        elif isinstance(count, int) and count <= _LEAST_KEYS:
            return None
        is_masked = ops.reduce("maximum", bias, [-1]) - bias >= _GAP  # false for a NaN
        places = ops.positions(count, bias.ndim - 1, bias.ndim)
        first = ops.reduce("minimum", ops.where(is_masked, _NEVER, places), [-1])
        stop = ops.reduce("maximum", ops.where(is_masked, -1, places), [-1]) + 1
        touched = ops.reduce(
            "minimum", ops.where(touches & (places >= first), places, _NEVER), [-1]
        )
        return Ranges(first, touched, stop)


def query_ranges(ranges: Ranges, rows: Size, keys: Size) -> Ranges:
    """For each key, a range that holds all the queries which see it."""
    rank = ranges.first.ndim
    first, stop = (ops.transpose(x) for x in (ranges.first, ranges.stop))
    key, query = ops.positions(keys, rank - 2, rank), ops.positions(rows, rank - 1, rank)
    least = ops.reduce("minimum", ops.where(key < stop, query, ops.constant(_NEVER, INT32)), [-1])
    end = ops.reduce("maximum", ops.where(key >= first, query, -1), [-1]) + 1
    return Ranges(least, least, end)


def masks_of(match: Match, replaced: Mapping[Value, Value]) -> Masks | None:
    """None unless they only add to scores or replace them. `replaced` has them as they are now."""

    @cache
    def compact(x: Value, depth: int = 0) -> Value:
        """Without the axes along which it only repeats."""
        if isinstance(x.primitive, p.Broadcast):
            return compact(x.inputs[0], depth)
        if not isinstance(x.primitive, p.Elementwise | p.Cast) or x.folds or depth == _DEEPEST:
            return x
        operands = [compact(operand, depth + 1) for operand in x.inputs]
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return apply(x.primitive, *(broadcast_to(operand, shape) for operand in operands))

    steps, bias, touches = {}, None, None
    for step in match.steps:
        is_score = [base(x) in match.inner for x in step.inputs]
        others = [
            compact(replaced[x]) for x, own in zip(step.inputs, is_score, strict=True) if not own
        ]
        is_uniform = all(sizes.fixed_count(x.shape) == 1 for x in others)
        if bias is None and is_uniform:
            continue
        rows = (*match.steps[-1].shape[:-1], match.matmul.shape[-1])
        if sizes.terms(step.shape) != sizes.terms(rows) or sum(is_score) != 1:
            return None
        if isinstance(step.primitive, p.Cast):
            if not dtypes.is_float(step.dtype):
                return None
            continue
        name = step.primitive.name
        is_scaling = is_uniform and (name == "multiply" or (name == "divide" and is_score[0]))
        if name == "where" and not is_score[0]:
            changes = ~others[0] if is_score[1] else others[0]
        elif name == "add" or (name == "subtract" and is_score[0]):
            changes = ~elementwise("equal", others[0], 0)
        elif not is_scaling:
            return None
        if not is_scaling:
            steps[step] = step.inputs[is_score.index(True)]
            touches = changes if touches is None else touches | changes
        wide = (ops.convert(x, FLOAT32) if dtypes.is_float(x.dtype) else x for x in others)
        score = bias or ops.constant(0, FLOAT32)
        bias = elementwise(name, *[score if own else next(wide) for own in is_score])
    return Masks(steps, bias, touches)
