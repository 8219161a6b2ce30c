"""Gradients for real or complex tensors, where that of the nodes that make them would be wrong.

A formula that picks a special value has the derivative of that value, mostly 0, even where the
function is smooth. Outside of `grad`, nothing here adds to a graph.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from pumice.core import sizes
from pumice.core.sizes import Shape
from pumice.graph.custom_vjp import Values, differentiating, stop_gradient, with_vjp
from pumice.graph.value import Value, broadcast_to, reshape
from pumice.ops.complex.tensor import AnyValue, T, by_parts, from_parts, to_parts
from pumice.ops.reduction import reduce

P = ParamSpec("P")
R = TypeVar("R")


def _is_constant(tensors: Sequence[AnyValue]) -> bool:
    return all(part.footprint is not None for part in to_parts(tensors))


def summed_to(gradient: T, shape: Shape) -> T:
    """The gradient of an operand of `shape` that was broadcast."""
    own = (1,) * (gradient.ndim - len(shape)) + sizes.terms(shape)
    axes = [axis for axis, size in enumerate(own) if size == 1]
    return by_parts(lambda part: reshape(reduce("add", part, axes), shape), gradient)


def with_gradient_of(result: T, formula: T) -> T:
    """`result`, differentiated as `formula`, which equals it but for rounding and special cases."""
    if not differentiating.get() or _is_constant([formula]):
        return result

    def tied(own: Value, other: Value) -> Value:
        return with_vjp([own], [broadcast_to(other, own.shape)], lambda g, *_: g)[0]

    return by_parts(tied, result, formula)


def closed_form(
    vjp: Callable[..., Sequence[AnyValue]],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """For a function whose first arguments are tensors, and that gives one or a tuple of them.

    `vjp(*gradients, *results, *arguments)` gives the gradients of those tensors. It is
    differentiated in its turn for higher derivatives, and may call the function for that.
    """

    def decorate(function: Callable[..., Any]) -> Callable[P, R]:
        @functools.wraps(function)
        def marked(*arguments: Any, **settings: Any) -> Any:
            operands = [x for x in arguments if isinstance(x, AnyValue)]
            if not differentiating.get() or _is_constant(operands):
                return function(*arguments, **settings)
            others = arguments[len(operands) :]
            # A loop that a gradient could reach would keep the states of all its steps.
            found = function(*(by_parts(stop_gradient, x) for x in operands), *others, **settings)
            results = found if isinstance(found, tuple) else (found,)

            def rule(g: Values, y: Values, x: Values) -> Values:
                tensors = from_parts([*g, *y, *x], [*results, *results, *operands])
                return to_parts(vjp(*tensors, *others, **settings))

            tied = from_parts(with_vjp(to_parts(results), to_parts(operands), rule), results)
            return getattr(found, "_make", tuple)(tied) if isinstance(found, tuple) else tied[0]

        return cast(Callable[P, R], marked)

    return decorate
