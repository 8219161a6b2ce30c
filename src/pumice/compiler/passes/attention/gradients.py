"""Finds the matmuls that use an attention's weights again, as its gradients do.

Each can compute the weights anew, from the queries, the keys and two numbers for each row. So a
training step stores no scores.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from pumice.compiler.lower.nodes import base, is_transpose
from pumice.compiler.passes.attention.expressions import POINTWISE, Expression, expression
from pumice.compiler.passes.attention.softmax import Match, is_number, leads_to_matmul
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32
from pumice.graph import primitives as p
from pumice.graph.value import Value, keeps_order

Users = Mapping[Value, Sequence[Value | None]]
"""None stands for an output."""

_MOST_NODES, _MOST_PRODUCTS = 64, 2


class Reuse(NamedTuple):
    matmul: Value
    side: int
    """Its operand that is made from the weights."""
    sums_queries: bool
    vanishes: bool
    """Whether that is 0 wherever the attention's own weight is."""
    expression: Expression


def reuses(match: Match, users: Users) -> list[Reuse] | None:
    """None if anything else needs the scores or the weights."""
    reached, pending, matmuls = set(match.inner), list(match.inner), dict[Value, None]()
    while pending:
        for user in users[pending.pop()]:
            if user in reached or user is match.weighted:
                continue
            if user is None or len(reached) > len(match.inner) + _MOST_NODES:
                return None
            if isinstance(user.primitive, p.Matmul):
                matmuls[user] = None
            elif _count(user) == _count(match.scores) and _keeps_places(user):
                reached.add(user)
                pending.append(user)
            else:
                return None
    found = [reuse for matmul in matmuls if (reuse := _reuse(matmul, match, reached))]
    return found if len(found) == len(matmuls) else None


def _count(x: Value) -> sizes.Size:
    return sizes.product(x.shape)


def _is_like(a: Value, b: Value) -> bool:
    """Whether they have as many matrices, of one shape."""
    return a.shape[-2:] == b.shape[-2:] and _count(a) == _count(b)


def _keeps_places(x: Value) -> bool:
    return isinstance(x.primitive, POINTWISE) or keeps_order(x) or is_transpose(x)


def _reuse(matmul: Value, match: Match, reached: set[Value]) -> Reuse | None:
    side, own = int(matmul.inputs[1] in reached), match.matmul
    operand, other = matmul.inputs[side], matmul.inputs[1 - side]
    is_transposed = is_transpose(base(operand))
    weights = base(operand).inputs[0] if is_transposed else operand

    def is_step(x: Value) -> bool:
        if isinstance(x.primitive, p.Matmul):
            return _is_like(x, own) and not x.folds
        return isinstance(x.primitive, POINTWISE) and (x in reached or leads_to_matmul(x))

    found = expression(weights, is_step)
    statistics = (match.top, match.ratio.inputs[1], match.is_hidden)
    fits = (
        other not in reached
        and _is_like(weights, own)
        and _is_like(operand, base(operand) if is_transposed else own)
        and 0 < len(found.products) <= _MOST_PRODUCTS
        and len(found.steps) <= _MOST_NODES
        and all(x not in reached or x in statistics for x in found.terms)
        and _takes_softmax_whole(weights, found, match)
        and len({sizes.term(x.inputs[0].shape[-1]) for x in (own, *found.products)}) == 1
        and sizes.term(matmul.shape[-1 - side])
        in (sizes.term(x.shape[-1]) for x in (own.inputs[0], match.weighted))
        and all(dtypes.working(x.dtype) == FLOAT32 for x in (matmul, *found.products))
    )
    vanishes = fits and _vanishes(weights, match.ratio, set(found.steps))
    return Reuse(matmul, side, is_transposed != side, vanishes, found) if fits else None


def _takes_softmax_whole(root: Value, found: Expression, match: Match) -> bool:
    """The saved top and total are any pair that gives the weights, and serve for nothing else."""
    power, total = match.ratio.inputs
    shifted = power.inputs[0]
    only_user = {match.top: shifted, shifted: power, power: match.ratio, total: match.ratio}
    uses = ((base(x), step) for step, (_, operands) in found.steps.items() for x in operands)
    return base(root) not in only_user and all(only_user.get(x, user) is user for x, user in uses)


def _vanishes(root: Value, weight: Value, steps: set[Value]) -> bool:
    @cache
    def vanishes(x: Value) -> bool:
        if (x := base(x)) is weight or x not in steps:
            return x is weight or is_number(x, 0)
        each = [*map(vanishes, x.inputs)]
        match x.primitive.name:
            case "multiply" | "chain":
                return any(each)
            case "cast" | "negative" | "add" | "subtract":
                return all(each)
            case "where":
                return all(each[1:])
        return False

    return vanishes(root)
