"""Puts one shape's numbers, or their alignment, in the place of a template's named sizes.

Its kernels then divide by constants, and know which of their accesses are aligned.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any, TypeVar, cast

from pumice.core import algebra
from pumice.core.algebra import Expr, Symbol, Term
from pumice.core.fields import field_names
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Load
from pumice.kernels.map import MapTemplate
from pumice.kernels.rows import RowsTemplate
from pumice.kernels.template import Template

T = TypeVar("T")

_WIDTH = 4
LEAST_ALIGNED = 1 << 24  # points of a domain that repay a second kernel


@lru_cache(maxsize=4096)
def symbols(template: Template) -> tuple[str, ...]:
    found, seen, pending = set[str](), set[int](), list[Any]([template])
    while pending:
        item = pending.pop()
        if isinstance(item, Symbol):
            found.add(item.name)
        elif isinstance(item, tuple):
            pending += item
        elif (names := field_names(type(item))) and id(item) not in seen:
            seen.add(id(item))
            pending += [getattr(item, name) for name in names]
    return tuple(sorted(found))


def rewritten(item: T, change: Callable[[Term], Term]) -> T:
    """Plain data, with each of its terms changed."""

    def rewrite(item: Any) -> Any:
        if isinstance(item, Expr):
            return change(item)
        if isinstance(item, tuple):
            return tuple(map(rewrite, item))
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: rewrite(getattr(item, f.name)) for f in fields(item)})
        return item

    return cast(T, rewrite(item))


def specialized(template: T, sizes: Mapping[str | int, Term]) -> T:
    return rewritten(template, algebra.binder(sizes))


def may_align(template: Template) -> bool:
    return isinstance(template, MapTemplate | RowsTemplate) and template.is_scalar


def aligned(template: Template, sizes: Bindings) -> tuple[Template, dict[str, Term]]:
    """Large work on single elements takes whole vectors, where these sizes allow it.

    Those that matter are then counted in vectors, under new names, which it returns too.
    """
    points = (algebra.evaluate(x, sizes) for x in template.formula.extents)
    if not may_align(template) or math.prod(points) < LEAST_ALIGNED:
        return template, {}
    names = tuple(name for name in symbols(template) if sizes[name] % _WIDTH == 0 < sizes[name])
    counts = {_count(x): algebra.divide(algebra.of(Symbol(x)), _WIDTH)[0] for x in names}
    return _in_vectors(template, names), counts


def _count(name: str) -> str:
    return f"{name} in vectors"


@lru_cache(maxsize=256)
def _in_vectors(template: Template, names: tuple[str, ...]) -> Template:
    for name in reversed(names):
        other = specialized(template, {name: _WIDTH * algebra.of(Symbol(_count(name), least=1))})
        template = max(template, other, key=_vectors)
    return template


def _vectors(template: Template) -> int:
    """How many of its reads take one access for a run along an axis."""
    formula, axes = template.formula, range(len(template.formula.domain))
    reads = [step for step in formula.steps if isinstance(step, Load)]
    return sum(
        formula.is_aligned(read.offset, axis, _WIDTH)
        or formula.is_shared(read.offset, axis, _WIDTH)
        for read in reads
        for axis in axes
    )
