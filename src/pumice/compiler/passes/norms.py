"""Moves an RMS norm's factor behind the matvec that follows it, so that one kernel does both.

`(x * f(sum(x * x)) * w) @ weights` becomes `((x * w) @ weights) * f(sum(x * x))`.
"""

import functools
import operator
from collections.abc import Sequence

from pumice.compiler.lower.fusion import base, blocks_of, is_scalar, source
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply, broadcast_to, reshape

_MULTIPLY = p.Elementwise("multiply")
_DEEPEST = 8


def defer_norms(outputs: Sequence[Value]) -> list[Value]:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if not isinstance(value.primitive, p.Matmul) or not blocks_of(
            apply(value.primitive, *inputs)
        ):
            return None
        left, right = inputs
        factors = _factors(base(left), 2)
        for i, factor in enumerate(factors):
            if isinstance(factor.primitive, p.Broadcast) and (
                found := _from_squares(factor.inputs[0])
            ):
                x, steps = found
                if terms(x.shape) == terms(factor.shape) and x.shape[-1] == left.shape[-1]:
                    rest = functools.reduce(operator.mul, factors[:i] + factors[i + 1 :])
                    product = apply(value.primitive, reshape(rest, left.shape), right)
                    return product * _again(
                        steps, apply(p.RowSquares(), reshape(x, left.shape), product)
                    )
        return None

    return rewrite(outputs, rule)


def _factors(x: Value, depth: int) -> list[Value]:
    if x.primitive != _MULTIPLY or not depth:
        return [x]
    return [factor for operand in x.inputs for factor in _factors(operand, depth - 1)]


def _from_squares(factor: Value) -> tuple[Value, list[Value]] | None:
    """The tensor whose rows' sums of squares it is a function of, and that function's steps."""
    steps: list[Value] = []
    while isinstance(factor.primitive, p.Elementwise) and len(steps) < _DEEPEST:
        varying = {x for x in factor.inputs if not is_scalar(source(x))}
        if len(varying) != 1:
            return None
        steps.insert(0, factor)
        (factor,) = varying
    if factor.primitive != p.Reduce("add", (factor.ndim - 1,)):
        return None
    (square,) = factor.inputs
    is_square = square.primitive == _MULTIPLY and square.inputs[0] is square.inputs[1]
    return (square.inputs[0], steps) if is_square else None


def _again(steps: Sequence[Value], x: Value) -> Value:
    for step in steps:
        scalars = [
            broadcast_to(reshape(y, ()), x.shape) if is_scalar(y := source(z)) else x
            for z in step.inputs
        ]
        x = apply(step.primitive, *scalars)
    return x
