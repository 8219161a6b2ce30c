"""Finds, for each query of an attention, the range of keys that its masks leave.

The range is computed from the masks alone, and so once for all heads and layers that share them.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache

from pumice import ops
from pumice.compiler.lower.fusion import base
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, INT32
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, broadcast_shapes, broadcast_to, elementwise

_GAP = 60_000
"""A key whose bias is so far below its row's greatest has no weight. Float16's lowest is."""
_DEEPEST = 16  # steps of a mask through which a broadcast is looked for
_LEAST_KEYS, _LEAST_PADDED = 256, 512  # with no more, skipping does not repay finding the range


def key_ranges(
    steps: Sequence[Value], inner: Collection[Value], replaced: Mapping[Value, Value]
) -> tuple[Value, Value] | None:
    """The first key and the end, as columns.

    `steps` lead from the product to the scores, through `inner`. `replaced` has their other
    operands as they are now.
    """
    if (bias := _bias(steps, inner, replaced)) is None or sizes.term(count := bias.shape[-1]) == 1:
        return None
    if sizes.term(bias.shape[-2]) == 1:
        if count <= _LEAST_PADDED:
            return None
    elif isinstance(count, int) and count <= _LEAST_KEYS:
        return None
    is_masked = ops.reduce("maximum", bias, [-1]) - bias >= _GAP  # false for a NaN
    places = ops.convert(ops.positions(count, bias.ndim - 1, bias.ndim), INT32)
    first = ops.reduce("minimum", ops.where(is_masked, 2**31 - 1, places), [-1])
    stop = ops.reduce("maximum", ops.where(is_masked, 0, places + 1), [-1])
    column = (*steps[-1].shape[:-1], 1)
    return broadcast_to(first, column), broadcast_to(stop, column)


def _bias(
    steps: Sequence[Value], inner: Collection[Value], replaced: Mapping[Value, Value]
) -> Value | None:
    """The scores for a product of 0, if masks only add to them or replace them."""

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

    bias = None
    for step in steps:
        is_score = [base(x) in inner for x in step.inputs]
        others = [
            compact(replaced[x]) for x, own in zip(step.inputs, is_score, strict=True) if not own
        ]
        is_uniform = all(sizes.fixed_count(x.shape) == 1 for x in others)
        if bias is None and is_uniform:
            continue
        if sizes.terms(step.shape) != sizes.terms(steps[-1].shape) or sum(is_score) != 1:
            return None
        if isinstance(step.primitive, p.Cast):
            if not dtypes.is_float(step.dtype):
                return None
            continue
        name = step.primitive.name
        is_scaling = is_uniform and (name == "multiply" or (name == "divide" and is_score[0]))
        if not (is_scaling or name in ("add", "subtract") or (name == "where" and not is_score[0])):
            return None
        wide = (ops.convert(x, FLOAT32) if dtypes.is_float(x.dtype) else x for x in others)
        score = bias or ops.constant(0, FLOAT32)
        bias = elementwise(name, *[score if own else next(wide) for own in is_score])
    return bias
