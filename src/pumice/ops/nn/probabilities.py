"""Results whose logarithm has a vjp of its own.

Through the chain rule, the second derivative of `log(sigmoid(x))` is the difference of two terms
near 1, which cancel in the left tail. So the gradient of such a logarithm skips the probability.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pumice.graph.custom_vjp import CustomVJP, Values, with_vjp
from pumice.graph.loops import Pick
from pumice.graph.value import Value


@dataclass(frozen=True)
class ProbabilityRule:
    vjp: Callable[[Value, Value, Value], Value]
    """From the result's gradient, the result and the logits."""
    log_vjp: Callable[[Value, Value], Value]
    """From the gradient of the result's logarithm, and the logits."""

    def __call__(self, gradients: Values, results: Values, operands: Values) -> Values:
        return [self.vjp(gradients[0], results[0], operands[0])]


def as_probability(result: Value, logits: Value, rule: ProbabilityRule) -> Value:
    return result if result.footprint is not None else with_vjp([result], [logits], rule)[0]


def logits_of(x: Value) -> tuple[Value, ProbabilityRule] | None:
    """What `as_probability` was given, if `x` is its result."""
    if isinstance(x.primitive, Pick):
        match x.inputs[0].primitive:
            case CustomVJP(rule=ProbabilityRule() as rule):
                return x.inputs[0].inputs[1], rule
    return None
