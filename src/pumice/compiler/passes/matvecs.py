"""Finds the matmuls of a few rows with weights in blocks, and moves a norm's factor behind them.

`(x * f(sum(x * x)) * w) @ weights` becomes `((x * w) @ weights) * f(sum(x * x))`: one kernel.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from pumice.compiler.lower.nodes import base, is_scalar, is_transpose, source
from pumice.core.dtypes import FLOAT16
from pumice.core.features import Features
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply, broadcast_to, reshape
from pumice.kernels.matmul.matvec import suits

_MULTIPLY = p.Elementwise("multiply")
_DEEPEST = 8


def find_matvecs(outputs: Sequence[Value], device: Features, *, narrows: bool) -> list[Value]:
    """`narrows` says that matmuls may round float32 to float16."""
    squared: dict[Value, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        right = _own_weights(inputs[1]) if isinstance(value.primitive, p.Matmul) else None
        is_half = narrows or value.dtype == FLOAT16
        if right is None or not suits(value.shape[-2], device, is_half=is_half):
            return None
        left = inputs[0]
        if norm := _norm(left):
            x, steps, rest = norm
            product = apply(value.primitive, rest, right)
            if squared.setdefault(product, x) is x:  # a kernel has one sum of squares
                return product * _again(steps, apply(p.RowSquares(), x, product))
        return apply(value.primitive, left, right)

    return rewrite(outputs, rule)


def _own_weights(right: Value) -> Value | None:
    """If their blocks run along K, the same weights in nodes that only matvecs use."""
    if not is_transpose(right):
        return None
    views = [right]
    while _keeps_rows(x := views[-1].inputs[0]):
        views.append(x)
    indices = sum(len(view.inputs) - 1 for view in views)
    if not isinstance(x.primitive, p.Unpack) or indices > 1:  # each takes two more buffers
        return None
    x = apply(replace(x.primitive, is_for_matvecs=True), *x.inputs)
    for view in reversed(views):
        x = apply(view.primitive, x, *view.inputs[1:])
    return x


def _keeps_rows(x: Value) -> bool:
    """Whether it only picks and regroups the runs along the last axis."""
    match x.primitive:
        case p.Gather(axis):
            return axis + len(x.inputs) <= x.inputs[0].ndim
        case p.Slice(axis):
            return axis < x.ndim - 1
        case p.Cast(dtype, rounds):
            return dtype == FLOAT16 and not rounds
        case p.Reshape():
            return terms(x.shape[-1:]) == terms(x.inputs[0].shape[-1:])
    return False


def _norm(left: Value) -> tuple[Value, list[Value], Value] | None:
    """What `left` is a norm of, the steps from its squares to the factor, and the other factors."""
    factors = _factors(base(left), 2)
    for i, factor in enumerate(factors):
        found = (
            _from_squares(factor.inputs[0]) if isinstance(factor.primitive, p.Broadcast) else None
        )
        if found and found[0] in factors and found[0].shape[-1] == left.shape[-1]:
            rest = functools.reduce(operator.mul, factors[:i] + factors[i + 1 :])
            return reshape(found[0], left.shape), found[1], reshape(rest, left.shape)
    return None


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
