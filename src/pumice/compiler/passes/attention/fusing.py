"""Makes one node of each attention, and one of each matmul that uses its weights again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import cast

import numpy as np

from pumice import ops
from pumice.compiler.lower.nodes import is_scalar, is_thin, source
from pumice.compiler.passes.attention.expressions import Expression, expression
from pumice.compiler.passes.attention.gradients import Reuse, Users, reuses
from pumice.compiler.passes.attention.masks import Ranges, masks_of, query_ranges
from pumice.compiler.passes.attention.softmax import Match, find, is_float_cast, unrepeated
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT16, FLOAT32, DType
from pumice.core.features import Features
from pumice.core.sizes import Shape
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import (
    Value,
    apply,
    at_hand,
    broadcast_to,
    is_plain_view,
    keeps_order,
    originating,
    permute,
    reshape,
)
from pumice.kernels.attention.block_shapes import can_fuse
from pumice.ops.arithmetic import equal

_MOST_TERMS = 3
_SPARE_BUFFERS = 3  # the result, the statistics and the scratch of a split
_FAST_HEADS, _FAST_HALF_HEADS, _LARGEST_HEADS = 128, 256, 512
"""Up to these sizes fusing saves time. Beyond them it only saves memory."""
_MOST_STORED_SCORES = 1 << 26
_MOST_STORED_KEYS = 512  # with no more, a gradient is faster from stored weights


def fuse_attention(outputs: Sequence[Value], device: Features) -> list[Value]:
    users: dict[Value, list[Value | None]] = defaultdict(list, {x: [None] for x in outputs})
    for value in (order := nodes(outputs)):
        for operand in value.inputs:
            users[operand].append(value)
    matches: dict[Value, Match] = {}
    again: dict[Value, tuple[Match, Reuse]] = {}
    for value in order:
        is_free = isinstance(value.primitive, p.Matmul) and value not in again
        if is_free and (match := find(value)) and _repays(match, device):
            found = reuses(match, users)
            if found is not None and all(_repays_again(match, x, device) for x in found):
                matches[value] = match
                again |= {reuse.matmul: (match, reuse) for reuse in found}
    replaced: dict[Value, Value] = {}
    fused: dict[Match, _Fused] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        replaced.update(zip(value.inputs, inputs, strict=True))
        if match := matches.get(value):
            fused[match] = _Fused(match, replaced, device, _is_permuted(value, users))
            return _as_matmul(fused[match].node, value.shape)
        if value in again and again[value][0] in fused:
            return fused[again[value][0]].again(again[value][1])
        return None

    # The attentions come first, since a gradient need not depend on its attention's result.
    return rewrite([*matches, *outputs], rule)[len(matches) :] if matches else list(outputs)


def _is_permuted(x: Value, users: Users) -> bool:
    """As a result is whose heads are joined."""
    for user in filter(None, users[x]):
        is_alike = keeps_order(user) or isinstance(user.primitive, p.Cast)
        if _is_permuted(user, users) if is_alike else isinstance(user.primitive, p.Permute):
            return True
    return False


def _buffers(operands: Iterable[Value]) -> int:
    return len({source(x) for x in operands if not is_scalar(unrepeated(x))})


def _repays(match: Match, device: Features) -> bool:
    queries, values = match.matmul.inputs[0], _narrowest(match.weighted.inputs[1])
    heads = sizes.fixed_count(queries.shape[-1:]), sizes.fixed_count(values.shape[-1:])
    if heads[0] is None or heads[1] is None:
        return False
    is_fast = device.subgroup_matrix is not None and queries.dtype == values.dtype == FLOAT16
    is_large = (sizes.fixed_count(match.scores.shape) or inf) > _MOST_STORED_SCORES
    terms = expression(match.scores, match.inner.__contains__).terms
    most = _LARGEST_HEADS if is_large else _FAST_HALF_HEADS if is_fast else _FAST_HEADS
    return (
        max(heads[0], heads[1]) <= most
        and (is_fast or device.lanes > 0 or not is_thin(sizes.term(queries.shape[-2])))
        and _buffers(terms) <= _MOST_TERMS
        and _buffers([*match.matmul.inputs, values, *terms]) + _SPARE_BUFFERS <= device.max_bindings
        and can_fuse(device, 1)
    )


def _repays_again(match: Match, reuse: Reuse, device: Features) -> bool:
    products, terms = reuse.expression.products, reuse.expression.terms
    operands = [
        *(x for product in products for x in product.inputs),
        reuse.matmul.inputs[1 - reuse.side],
    ]
    return (
        (sizes.fixed_count(match.scores.shape[-1:]) or inf) > _MOST_STORED_KEYS
        and _buffers([*operands, *terms]) + _SPARE_BUFFERS <= device.max_bindings
        and can_fuse(device, len(products))
    )


def _narrowest(x: Value) -> Value:
    """`x` before a cast that only widens it."""
    widens = is_float_cast(x) and x.dtype == FLOAT32 == dtypes.working(x.inputs[0].dtype)
    return x.inputs[0] if widens else x


def _unscaled(x: Value) -> tuple[Value, float]:
    """Exporters scale both queries and keys, which would take a kernel each.

    The scale can wait for float16, whose products cannot overflow.
    """
    views, scaled = [], x
    while is_plain_view(scaled) and not isinstance(scaled.primitive, p.Pad) and not scaled.folds:
        views.append(scaled.primitive)
        scaled = scaled.inputs[0]
    if x.dtype != FLOAT16 or scaled.primitive != p.Elementwise("multiply") or scaled.folds:
        return x, 1
    plain, scale = scaled.inputs[0], at_hand(unrepeated(scaled.inputs[1]))
    if scale is None or scale.size != 1 or not np.isfinite(scale).all():
        return x, 1
    for view in reversed(views):
        plain = permute(plain, view.axes) if isinstance(view, p.Permute) else apply(view, plain)
    return plain, scale.item()


def _as_matmul(attention: Value, shape: Shape) -> Value:
    if not cast(p.Attention, attention.primitive).joins_heads:
        return reshape(attention, shape)
    last = attention.ndim - 1
    return reshape(permute(attention, (*range(last - 2), last - 1, last - 2, last)), shape)


class _Fused:
    def __init__(
        self, match: Match, replaced: Mapping[Value, Value], device: Features, joins_heads: bool
    ) -> None:
        self._joins_heads = joins_heads
        self._match, self._replaced, self._device = match, replaced, device
        *batch, self._rows, self._keys = match.matmul.shape
        self._batch = tuple(batch or [1])
        with originating(match.matmul.origin):
            masks = masks_of(match, replaced)
            self._ranges = masks.key_ranges() if masks else None
            found = expression(match.scores, match.inner.__contains__)
            found = replace(found, terms={x: replaced[x] for x in found.terms})
            skipped = masks.steps if masks else None
            values, dtype = _narrowest(replaced[match.weighted.inputs[1]]), match.weighted.dtype
            self.node = self._apply(found, values, dtype, self._ranges, match.zeros, skipped)

    def again(self, reuse: Reuse) -> Value:
        match, shape = self._match, (*self._batch, self._rows, self._keys)
        own = cast(p.Attention, self.node.primitive)
        both = apply(p.RowStatistics(own), *self.node.inputs, self.node)
        top, factor = (ops.slice_axis(both, both.ndim - 1, i, i + 1) for i in (0, 1))
        known = {
            match.top: top,
            match.ratio.inputs[1]: factor,
            match.is_hidden: equal(top, -inf)
            & equal(factor, 0),  # a row with a NaN has that factor
        }
        terms = {
            x: broadcast_to(known[x], shape) if x in known else self._replaced[x]
            for x in reuse.expression.terms
        }
        ranges = self._ranges if reuse.vanishes else None
        if ranges and reuse.sums_queries:
            is_grouped = sizes.terms(match.steps[-1].shape[-2:-1]) != sizes.terms([self._rows])
            ranges = None if is_grouped else query_ranges(ranges, self._rows, self._keys)
        steps = dict(reuse.expression.steps)
        if match.ratio.inputs[1] in terms:  # which now stands for the total's reciprocal
            steps[match.ratio] = p.Elementwise("multiply"), match.ratio.inputs
        found = replace(reuse.expression, terms=terms, steps=steps)
        matmul, turn = reuse.matmul, ops.transpose if reuse.side else lambda x: x
        values = turn(_narrowest(self._replaced[matmul.inputs[1 - reuse.side]]))
        node = self._apply(found, values, matmul.dtype, ranges, is_transposed=reuse.sums_queries)
        return turn(_as_matmul(node, turn(matmul).shape))

    def _apply(
        self,
        found: Expression,
        values: Value,
        dtype: DType,
        ranges: Ranges | None,
        zeros: p.Zeros | None = None,
        masks: Mapping[Value, Value] | None = None,
        *,
        is_transposed: bool = False,
    ) -> Value:
        factors = []
        for product in found.products:
            pairs = [_unscaled(_narrowest(self._replaced[x])) for x in product.inputs]
            left, right = (self._matrices(x) for x, _ in pairs)
            if (scale := pairs[0][1] * pairs[1][1]) != 1:
                found = found.scaled(product, scale)
            factors += (
                [ops.transpose(right), ops.transpose(left)] if is_transposed else [left, right]
            )
        factors.append(self._matrices(values))
        room = self._device.max_bindings - _SPARE_BUFFERS
        room -= _buffers([*factors, *found.terms.values()])
        columns = [self._column(x, is_transposed) for x in ranges] if ranges and room >= 3 else []
        found = found.with_masks_inside(room - len(columns))
        terms = [reshape(x, (*self._batch, self._rows, self._keys)) for x in found.terms.values()]
        plain = found.numbered(masks) if masks is not None and (columns or not masks) else None
        primitive = p.Attention(
            found.numbered({}),
            plain,
            len(found.products),
            zeros,
            dtype,
            bool(columns),
            self._joins_heads,
        )
        terms = [*map(ops.transpose, terms)] if is_transposed else terms
        return apply(primitive, *factors, *terms, *columns)

    def _matrices(self, x: Value) -> Value:
        return reshape(x, (*self._batch, *x.shape[-2:]))

    def _column(self, x: Value, is_transposed: bool) -> Value:
        *leading, rows, _ = self._match.steps[-1].shape
        full = broadcast_to(x, (*leading, self._keys if is_transposed else rows, 1))
        return reshape(full, (*self._batch, self._keys if is_transposed else self._rows, 1))
