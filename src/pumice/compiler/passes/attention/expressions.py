"""Writes the elementwise steps between an attention's matmuls as the steps of its primitive."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from pumice.compiler.lower.nodes import base, is_scalar
from pumice.compiler.passes.attention.softmax import unrepeated
from pumice.core import sizes
from pumice.core.dtypes import FLOAT32
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, broadcast_to, full, in_order

POINTWISE = p.Elementwise | p.Cast
_DEEPEST = 4  # steps from vectors to a mask

Step = tuple[p.Primitive, tuple[Value, ...]]


@dataclass(frozen=True)
class Expression:
    """Its nodes have as many elements as the scores, in one order."""

    products: list[Value] = field(default_factory=list)
    terms: dict[Value, Value] = field(default_factory=dict)
    """What it takes besides, such as scales and masks, each with the node that stands for it."""
    steps: dict[Value, Step] = field(default_factory=dict)
    """In order. The last is its result."""

    def numbered(self, skipped: Mapping[Value, Value]) -> p.Steps:
        """Each of `skipped` passes that operand on unchanged."""
        leaves = [*self.products, *self.terms]
        numbers, found = (
            {x: i for i, x in enumerate(leaves)},
            list[tuple[p.Primitive, tuple[int, ...]]](),
        )

        def number(x: Value) -> int:
            return numbers[x if x in numbers else base(x)]

        for node, (primitive, operands) in self.steps.items():
            if node in skipped:
                numbers[node] = number(skipped[node])
            else:
                numbers[node] = len(leaves) + len(found)
                found.append((primitive, tuple(map(number, operands))))
        return p.Steps(tuple(found), numbers[[leaves[0], *self.steps][-1]])

    def scaled(self, product: Value, scale: float) -> Expression:
        """For where the kernel's own product is `product / scale`."""
        own, factor = apply(p.OptimizationBarrier(), product), full(product.shape, scale, FLOAT32)
        products = [own if x is product else x for x in self.products]
        steps = {product: (p.Elementwise("multiply"), (own, factor)), **self.steps}
        return Expression(products, self.terms | {factor: factor}, steps)

    def with_masks_inside(self, room: int) -> Expression:
        """A mask that compares rows with columns is then computed for each score, and not stored.

        It may take `room` more buffers.
        """
        terms, steps = dict[Value, Value](), dict[Value, Step]()
        for term, now in self.terms.items():
            made = dict[Value, Step]()
            whole = None if _is_vector(now) else _from_vectors(now, now, made, 0)
            leaves = {x: x for _, operands in made.values() for x in operands if x not in made}
            if whole and (more := sum(not is_scalar(unrepeated(x)) for x in leaves) - 1) <= room:
                steps |= made | {term: made[whole]}
                terms, room = terms | leaves, room - more
            else:
                terms[term] = now
        return replace(self, terms=terms, steps=steps | self.steps)


def expression(root: Value, is_step: Callable[[Value], bool]) -> Expression:
    """It goes back through pointwise nodes, and ends at matmuls, for which `is_step` holds."""

    def is_leaf(x: Value) -> bool:
        own = base(x)
        return not is_step(own) or (x is own and not isinstance(x.primitive, POINTWISE))

    found = Expression()
    for x in in_order([root], is_leaf):
        if not is_leaf(x):
            found.steps.update({x: (x.primitive, x.inputs)} if x is base(x) else {})
        elif isinstance(x.primitive, p.Matmul) and is_step(x):
            found.products.append(x)
        else:
            found.terms[x] = x
    return found


def _is_vector(x: Value) -> bool:
    return x.ndim < 2 or 1 in sizes.terms(unrepeated(x).shape[-2:])


def _from_vectors(x: Value, like: Value, steps: dict[Value, Step], depth: int) -> Value | None:
    if _is_vector(x):
        return broadcast_to(x, like.shape)
    seen, x = unrepeated(x), base(unrepeated(x))
    is_aligned = sizes.terms(seen.shape) == (*[1] * (seen.ndim - x.ndim), *sizes.terms(x.shape))
    if not (is_aligned and isinstance(x.primitive, POINTWISE)) or x.folds or depth == _DEEPEST:
        return None
    operands = [y for operand in x.inputs if (y := _from_vectors(operand, like, steps, depth + 1))]
    if len(operands) < len(x.inputs):
        return None
    steps[result := apply(x.primitive, *operands)] = x.primitive, tuple(operands)
    return result
