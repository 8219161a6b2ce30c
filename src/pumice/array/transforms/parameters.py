"""Finds what lies within a model, by name."""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from pumice.array.core import views
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.transforms import trees
from pumice.core.errors import ArgumentError, InputError

_DEEPEST = 100


class Holder:
    """The base of modules and optimisers. Traces take one whole, and use its very arrays."""

    @property
    def frozen(self) -> Collection[str]:
        """The attributes whose arrays get no gradient."""
        return ()


class Member(NamedTuple):
    name: str
    """The keys that lead to it, with dots between them."""
    item: Any
    is_attribute: bool = False
    """Whether it lies within an object, where a number is a setting and not data."""
    is_frozen: bool = False
    depth: int = 0


def _parts(item: Any, opens: bool) -> Iterator[tuple[Any, Any]] | None:
    if opens and isinstance(item, Holder | SimpleNamespace):
        return iter(vars(item).items())
    keys, parts = trees.parts_of(item)
    if parts is None and opens and isinstance(item, list | tuple | deque):
        parts = item
    labels = keys or (item._fields if trees.is_named_tuple(item) else itertools.count())
    return None if parts is None else zip(labels, parts, strict=False)


def everything(item: Any, *, opens: bool = True) -> Iterator[Member]:
    """`item` and all within it, each before its parts. Unless it `opens`, a holder has none."""
    pending = [Member("", item)]
    while pending:
        yield (place := pending.pop())
        if (parts := _parts(place.item, opens)) is None:
            continue
        if place.depth == _DEEPEST:
            raise ArgumentError(f"a {type(item).__name__} contains itself: {place.name[:60]}...")
        is_holder = isinstance(place.item, Holder)
        is_object = not isinstance(place.item, dict | list | tuple | deque)
        frozen, prefix = place.item.frozen if is_holder else (), place.name and f"{place.name}."
        pending += [
            Member(
                f"{prefix}{key}",
                part,
                place.is_attribute or is_object,
                key in frozen if is_holder else place.is_frozen,
                place.depth + 1,
            )
            for key, part in parts
        ][::-1]


def leaves(item: Any, *, opens: bool = True) -> list[Member]:
    """Unless it `opens`, those of `trees.flatten`."""
    return [x for x in everything(item, opens=opens) if _parts(x.item, opens) is None]


def named(item: Any, wanted: Callable[[Member], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for place in filter(wanted, everything(item)):
        if place.name in found:
            raise InputError(f"two arrays are both called {place.name!r}")
        found[place.name] = place.item
    return found


def is_array(place: Member) -> bool:
    return isinstance(place.item, Array)


def is_parameter(place: Member) -> bool:
    return is_array(place) and kind(place.item.dtype) in "fc" and not place.is_frozen


def parameters(model: Any) -> dict[str, Array]:
    """The arrays that training changes, by name. One that is shared comes once.

    `model` is a module, or any nest of tuples, lists, dicts and data classes.
    """
    found: dict[str, Array] = {}
    by_base: dict[int, list[str]] = {}
    for name, x in named(model, is_parameter).items():
        kin = by_base.setdefault(id(views.base_of(x)), [])
        if any(found[other] is x for other in kin):
            continue
        for other in (other for other in kin if views.overlap(found[other], x)):
            raise InputError(
                f"the parameters {other!r} and {name!r} are views of the same elements: keep one, "
                "and take the view where it is used"
            )
        found[name] = x
        kin.append(name)
    return found
