"""Puts one shape's numbers in the place of a template's named sizes.

Its kernels then divide by constants, and know which of their accesses are aligned.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import Any, cast

from pumice.core import algebra
from pumice.core.algebra import Expr, Symbol
from pumice.core.sizes import Bindings
from pumice.kernels.template import Template


@lru_cache(maxsize=4096)
def symbols(template: Template) -> tuple[str, ...]:
    return tuple(sorted(set(_names(template, set()))))


def _names(item: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(item, Symbol):
        yield item.name
    elif id(item) not in seen and (isinstance(item, tuple) or is_dataclass(item)):
        seen.add(id(item))
        for part in (
            item if isinstance(item, tuple) else [getattr(item, f.name) for f in fields(item)]
        ):
            yield from _names(part, seen)


def baked(template: Template, sizes: Bindings) -> Template:
    bind = algebra.binder(sizes)

    def bake(item: Any) -> Any:
        if isinstance(item, Expr):
            return bind(item)
        if isinstance(item, tuple):
            return tuple(map(bake, item))
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: bake(getattr(item, f.name)) for f in fields(item)})
        return item

    return cast(Template, bake(template))
