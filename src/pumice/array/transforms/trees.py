"""Takes nested tuples, lists, dicts and data classes apart, and puts them together again."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from pumice.core.errors import ArgumentError


class Tree(NamedTuple):
    """In its place, None stands for a leaf."""

    kind: type
    keys: tuple[Hashable, ...] | None
    branches: tuple["Tree | None", ...]


def is_named_tuple(item: Any) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_make")


def parts_of(item: Any) -> tuple[tuple[Hashable, ...] | None, Iterable[Any] | None]:
    """Its keys, if it has any, and its parts, unless it is a leaf."""
    kind = type(item)
    if kind in (tuple, list) or is_named_tuple(item):
        return None, item
    if isinstance(item, dict):
        return tuple(item), item.values()
    if is_dataclass(kind):
        keys = tuple({**{x.name: None for x in fields(item)}, **getattr(item, "__dict__", {})})
        return keys, [getattr(item, name) for name in keys]
    return None, () if item is None else None


def flatten(item: Any) -> tuple[list[Any], Tree | None]:
    leaves: list[Any] = []
    try:
        return leaves, _flatten(item, leaves)
    except RecursionError:
        raise ArgumentError(f"a {type(item).__name__} contains itself") from None


def _flatten(item: Any, leaves: list[Any]) -> Tree | None:
    keys, parts = parts_of(item)
    if parts is None:
        leaves.append(item)
        return None
    return Tree(type(item), keys, tuple([_flatten(part, leaves) for part in parts]))


def unflatten(tree: Tree | None, leaves: Iterable[Any]) -> Any:
    return _unflatten(tree, iter(leaves))


def _unflatten(tree: Tree | None, leaves: Iterator[Any]) -> Any:
    if tree is None:
        return next(leaves)
    kind: Any = tree.kind
    parts = [_unflatten(branch, leaves) for branch in tree.branches]
    if tree.keys is None:
        return None if kind is type(None) else getattr(kind, "_make", kind)(parts)
    item = kind.__new__(kind)
    put: Any = kind.__setitem__ if isinstance(item, dict) else object.__setattr__
    for key, part in zip(tree.keys, parts, strict=True):
        put(item, key, part)
    return item


def aligned(tree: Tree | None, item: Any) -> list[Any] | None:
    """The leaves of `item` in the order of `tree`, or None if it is made otherwise."""
    if tree is None:
        return [item] if flatten(item)[1] is None else None
    if (own := _flatten(item, [])) is None or len(own.branches) != len(tree.branches):
        return None
    if set(own.keys or ()) != set(tree.keys or ()):
        return None
    get: Any = dict.__getitem__ if isinstance(item, dict) else getattr
    parts = (item or ()) if tree.keys is None else [get(item, key) for key in tree.keys]
    found = [aligned(*pair) for pair in zip(tree.branches, parts, strict=True)]
    return None if any(x is None for x in found) else [leaf for x in found for leaf in x or ()]
