"""Finds attention in the forms that exporters write, and makes one node of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from pumice.compiler.lower.fusion import base, is_scalar, is_thin
from pumice.compiler.passes.masks import key_ranges
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, DType
from pumice.core.features import Features
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, at_hand, keeps_order, originating, permute, reshape
from pumice.kernels.attention.block_shapes import can_fuse

_MOST_STEPS = 12
_MOST_TERMS = 3
_OTHER_BUFFERS = 5  # the three operands, the result and the scratch of a split


@dataclass
class _Match:
    """`softmax(scores) @ values`, where steps lead element by element from `matmul` to scores."""

    inner: set[Value] = field(default_factory=set)
    """The nodes that it replaces."""
    zeros: p.Zeros = ""
    matmul: Value | None = None
    steps: list[Value] = field(default_factory=list)

    def through(self, value: Value, *casts: DType) -> Value:
        """What `value` is a reshaping of, or a cast of to one of `casts`."""
        while keeps_order(value) or (_is_float_cast(value) and value.dtype in casts):
            self.inner.add(value)
            value = value.inputs[0]
        return value

    def operands(self, value: Value, function: str) -> Sequence[Value] | None:
        if value.primitive != p.Elementwise(function):
            return None
        self.inner.add(value)
        return value.inputs

    def folded(self, value: Value, function: str) -> Value | None:
        """That whose rows `value` repeats the total of."""
        if not isinstance(value.primitive, p.Broadcast):
            return None
        total = value.inputs[0]
        if total.primitive != p.Reduce(function, (total.ndim - 1,)):
            return None
        self.inner.update((value, total))
        return total.inputs[0]

    def softmax(self, weights: Value) -> Value | None:
        """The scores that `weights` are the softmax of."""
        if guarded := self.operands(weights, "where"):
            test, zero, weights = guarded
            scores = self.softmax(weights) if _is_number(zero, 0) else None
            if scores is None or self.zeros:
                return None
            if (tested := self.operands(test, "isnan")) and tested[0] is weights:
                self.zeros = "undefined"
            elif self._is_all_masked(test, scores):
                self.zeros = "masked"
            return scores if self.zeros else None
        if not (ratio := self.operands(weights, "divide")):
            return None
        power = self.operands(ratio[0], "exp")
        shifted = power and self.operands(power[0], "subtract")
        if not shifted or self.folded(ratio[1], "add") is not ratio[0]:
            return None
        return shifted[0] if self.folded(shifted[1], "maximum") is shifted[0] else None

    def _is_all_masked(self, test: Value, scores: Value) -> bool:
        if not isinstance(test.primitive, p.Broadcast):
            return False
        self.inner.add(test)
        pair = self.operands(test.inputs[0], "equal")
        top = p.Reduce("maximum", (scores.ndim - 1,))
        if not pair or not _is_number(pair[1], -inf):
            return False
        return pair[0].primitive == top and pair[0].inputs[0] is scores

    def trace(self, scores: Value) -> bool:
        """Follow `scores` back to a matmul."""
        while len(self.steps) <= _MOST_STEPS:
            scores = self.through(scores)
            self.inner.add(scores)
            if isinstance(scores.primitive, p.Matmul):
                self.matmul = scores
                return True
            leads = {base(x): x for x in scores.inputs if _leads_to_matmul(x)}
            if len(leads) != 1 or not isinstance(scores.primitive, p.Elementwise | p.Cast):
                return False
            self.steps.insert(0, scores)
            (scores,) = leads.values()
        return False


def _is_float_cast(value: Value) -> bool:
    return isinstance(value.primitive, p.Cast) and dtypes.is_float(value.inputs[0].dtype)


def _unrepeated(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.primitive, p.Broadcast) else value


def _is_number(value: Value, number: float) -> bool:
    array = at_hand(_unrepeated(value))
    return array is not None and array.size == 1 and bool(array.item() == number)


def _leads_to_matmul(value: Value) -> bool:
    found = {base(value)}
    for _ in range(_MOST_STEPS + 1):
        if any(isinstance(x.primitive, p.Matmul) and not x.folds for x in found):
            return True
        steps = (x for x in found if isinstance(x.primitive, p.Elementwise | p.Cast))
        found = {base(operand) for step in steps for operand in step.inputs}
    return False


def fuse_attention(outputs: Sequence[Value], device: Features) -> list[Value]:
    users: dict[Value, list[Value | None]] = defaultdict(list, {x: [None] for x in outputs})
    for value in (order := nodes(outputs)):
        for operand in value.inputs:
            users[operand].append(value)
    matches = {}
    for value in order:
        if isinstance(value.primitive, p.Matmul) and (match := _match(value, device)):
            within = {*match.inner, value}
            if all(within.issuperset(users[inner]) for inner in match.inner):
                matches[value] = match
    replaced: dict[Value, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        replaced.update(zip(value.inputs, inputs, strict=True))
        return _attention(matches[value], value, replaced, device) if value in matches else None

    return rewrite(outputs, rule) if matches else list(outputs)


def _match(weighted: Value, device: Features) -> _Match | None:
    match, (weights, values) = _Match(), weighted.inputs
    scores = match.softmax(match.through(weights, weights.dtype, FLOAT32))
    if scores is None or not match.trace(scores) or match.matmul is None:
        return None
    matmul, rows = match.matmul, sizes.term(weights.shape[-2])
    depth = sizes.term(values.shape[-1])
    floats = (matmul, scores, weighted)
    fits = (
        terms(matmul.shape[-2:]) == (rows, sizes.term(scores.shape[-1]))
        and scores.shape[-1] == weights.shape[-1]  # keys and values may name their length apart
        and sizes.term(matmul.inputs[0].shape[-1]) == depth
        and all(dtypes.working(value.dtype) == FLOAT32 for value in floats)
        and not is_thin(rows)
        and sum(not is_scalar(_unrepeated(x)) for x in _terms(match)) <= _MOST_TERMS
    )
    is_small = isinstance(depth, int) and can_fuse(device, depth)
    return match if fits and is_small else None


def _narrowest(x: Value) -> Value:
    """`x` before a cast that only widens it."""
    widens = _is_float_cast(x) and x.dtype == FLOAT32 == dtypes.working(x.inputs[0].dtype)
    return x.inputs[0] if widens else x


def _terms(match: _Match) -> list[Value]:
    """What its steps take besides the matmul: scales, masks and biases."""
    operands = (operand for step in match.steps for operand in step.inputs)
    return list(dict.fromkeys(x for x in operands if x not in match.inner))


def _attention(
    match: _Match, weighted: Value, replaced: dict[Value, Value], device: Features
) -> Value:
    assert match.matmul is not None
    queries, keys = (replaced[x] for x in match.matmul.inputs)
    values, extra = _narrowest(replaced[weighted.inputs[1]]), _terms(match)
    known = [match.matmul, *extra, *match.steps]
    steps = tuple(
        (step.primitive, tuple(known.index(x if x in extra else base(x)) for x in step.inputs))
        for step in match.steps
    )
    *batch, rows, count = match.matmul.shape
    batch = batch or [1]
    depth = values.shape[-1]
    buffers = _OTHER_BUFFERS + sum(not is_scalar(_unrepeated(x)) for x in extra)
    with originating(match.matmul.origin):
        has_room = buffers + 2 <= device.max_bindings
        ranges = (has_room and key_ranges(match.steps, match.inner, replaced)) or ()
        result = apply(
            p.Attention(steps, match.zeros, weighted.dtype, bool(ranges)),
            reshape(queries, (*batch, rows, depth)),
            reshape(keys, (*batch, depth, count)),
            reshape(values, (*batch, count, depth)),
            *(reshape(replaced[x], (*batch, rows, count)) for x in extra),
            *(reshape(x, (*batch, rows, 1)) for x in ranges),
        )
    last = result.ndim - 1
    return reshape(permute(result, (*range(last - 2), last - 1, last - 2, last)), weighted.shape)
