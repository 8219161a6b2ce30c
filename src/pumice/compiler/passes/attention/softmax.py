"""Finds attention in the forms that exporters write."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf

from pumice.compiler.lower.nodes import base
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, DType
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.value import Value, at_hand, keeps_order

_MOST_STEPS = 12


@dataclass(eq=False)
class Match:
    """`softmax(scores) @ values`, where steps lead element by element from `matmul` to scores."""

    weighted: Value
    inner: set[Value] = field(default_factory=set)
    """The nodes that it replaces."""
    zeros: p.Zeros = ""
    steps: list[Value] = field(default_factory=list)
    matmul: Value = field(init=False)
    scores: Value = field(init=False)
    ratio: Value = field(init=False)
    """`exp(scores - top) / total`"""
    top: Value = field(init=False)
    """Like the total, it is repeated along each row."""
    is_hidden: Value | None = None
    """Whether a row's top is -inf, repeated likewise."""

    def through(self, value: Value, *casts: DType) -> Value:
        """What `value` is a reshaping of, or a cast of to one of `casts`."""
        while keeps_order(value) or (is_float_cast(value) and value.dtype in casts):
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
            scores = self.softmax(weights) if is_number(zero, 0) else None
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
        self.ratio, (self.scores, self.top) = weights, shifted
        return shifted[0] if self.folded(shifted[1], "maximum") is shifted[0] else None

    def _is_all_masked(self, test: Value, scores: Value) -> bool:
        if not isinstance(test.primitive, p.Broadcast):
            return False
        self.inner.add(test)
        self.is_hidden = test
        pair = self.operands(test.inputs[0], "equal")
        top = p.Reduce("maximum", (scores.ndim - 1,))
        if not pair or not is_number(pair[1], -inf):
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
            leads = {base(x): x for x in scores.inputs if leads_to_matmul(x)}
            if len(leads) != 1 or not isinstance(scores.primitive, p.Elementwise | p.Cast):
                return False
            self.steps.insert(0, scores)
            (scores,) = leads.values()
        return False


def is_float_cast(value: Value) -> bool:
    return isinstance(value.primitive, p.Cast) and dtypes.is_float(value.inputs[0].dtype)


def unrepeated(value: Value) -> Value:
    return value.inputs[0] if isinstance(value.primitive, p.Broadcast) else value


def is_number(value: Value, number: float) -> bool:
    array = at_hand(unrepeated(value))
    return array is not None and array.size == 1 and bool(array.item() == number)


def leads_to_matmul(value: Value) -> bool:
    found = {base(value)}
    for _ in range(_MOST_STEPS + 1):
        if any(isinstance(x.primitive, p.Matmul) and not x.folds for x in found):
            return True
        steps = (x for x in found if isinstance(x.primitive, p.Elementwise | p.Cast))
        found = {base(operand) for step in steps for operand in step.inputs}
    return False


def find(weighted: Value) -> Match | None:
    """If the matmul `weighted` ends an attention."""
    match, weights = Match(weighted), weighted.inputs[0]
    scores = match.softmax(match.through(weights, weights.dtype, FLOAT32))
    if scores is None or not match.trace(scores):
        return None
    fits = (
        terms(match.matmul.shape[-2:]) == terms((weights.shape[-2], scores.shape[-1]))
        and scores.shape[-1] == weights.shape[-1]  # keys and values may name their length apart
        and all(dtypes.working(x.dtype) == FLOAT32 for x in (match.matmul, scores, weighted))
    )
    return match if fits else None
