"""The base of all layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from pumice import array as xp
from pumice.array.core.arguments import integer
from pumice.array.core.dtypes import checked, kind
from pumice.array.core.ndarray import Array
from pumice.array.lazy import execution, tracing
from pumice.array.transforms import trees
from pumice.array.transforms.parameters import Holder, everything, is_array, parameters
from pumice.core import dtypes
from pumice.core.errors import ArgumentError, InputError, OutOfRangeError, TracingError

observer: ContextVar[Callable[[Module, Any], None] | None] = ContextVar("observer", default=None)
"""Hears of each module's result, for `summary`."""


class Module(Holder):
    """A subclass sets its attributes in `__init__`, and defines `forward`.

    Its arrays of floats are its parameters. Those of other modules, and of lists and dicts, count.
    """

    _changes = 0
    _is_training = True
    _draws_apart = False
    _frozen: frozenset[str] = frozenset()
    _statistics: frozenset[str] = frozenset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_is_training", "_frozen") and vars(self).get(name, self) is not value:
            vars(self)["_changes"] = self._changes + 1
        super().__setattr__(name, value)

    def _watch(self) -> None:
        """A trace that has used it holds only in this mode, and until an attribute is set."""
        tracing.watch(self, lambda: (self._changes, self._is_training, self._frozen))

    def _draw_apart(self, seeds: dict[int, object]) -> None:
        """A layer that draws takes another seed if `seeds` has its own, and adds it to those."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} has no method `forward`")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._draws_apart:
            with suppress(ArgumentError):  # a module that contains itself can still be called
                draw_apart(self)
        self._watch()
        result = self.forward(*args, **kwargs)
        if hear := observer.get():
            hear(self, result)
        return result

    def __repr__(self) -> str:
        count = sum(x.size for x in self.parameters().values())
        return f"<{type(self).__name__} with {count:,} parameters>"

    def parameters(self) -> dict[str, Array]:
        return parameters(self)

    @property
    def training(self) -> bool:
        self._watch()
        return self._is_training

    @property
    def frozen(self) -> frozenset[str]:
        self._watch()
        return self._frozen | self._statistics

    def train(self, training: bool = True) -> Self:
        """For it and all modules in it. `Dropout` and `BatchNorm` depend on this."""
        _require_untraced("train")
        for _, module in modules(self):
            module._is_training = bool(training)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self, *names: str) -> Self:
        """These attributes, or else all parameters within it, get no gradient and no update."""
        return self._freeze(names, frozenset.union)

    def unfreeze(self, *names: str) -> Self:
        return self._freeze(names, frozenset.difference)

    def _freeze(self, names: tuple[str, ...], change: Callable[..., frozenset[str]]) -> Self:
        _require_untraced("freeze")
        if unknown := set(names) - set(vars(self)):
            raise InputError(f"{type(self).__name__} has no attribute {min(unknown)!r}")
        chosen = list(names or vars(self))
        for _, module in modules([getattr(self, name) for name in chosen]):
            module._frozen = change(module._frozen, vars(module))
        self._frozen = change(self._frozen, chosen)
        return self

    def set_statistics(self, **arrays: Any) -> None:
        """Set attributes that are saved and moved with it, but are never parameters."""
        for name, x in arrays.items():
            setattr(self, name, xp.array(x))
        self._statistics |= set(arrays)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move its arrays, and convert those of floats. Statistics stay float32 or wider."""
        _require_untraced("to")
        if dtype is not None and kind(dtype := checked(dtype)) != "f":
            raise ArgumentError(f"to: parameters are floats, not {dtype}")
        parameters(self)  # which refuses views of one another, since they would part
        within = [module for _, module in modules(self)]
        sums = {id(getattr(module, name)) for module in within for name in module._statistics}

        def converted(x: Array) -> Array:
            wanted = dtype if dtype is None or id(x) not in sums else dtypes.working(dtype)
            return xp.asarray(x, wanted if kind(x.dtype) == "f" else None, device=device)

        moved = {id(x.item): converted(x.item) for x in filter(is_array, everything(self))}
        execution.compute(x.node for x in moved.values())
        for module in within:
            for name, part in list(vars(module).items()):
                leaves, tree = trees.flatten(part)
                if not moved.keys().isdisjoint(map(id, leaves)):
                    setattr(
                        module, name, trees.unflatten(tree, (moved.get(id(x), x) for x in leaves))
                    )
        return self


def _require_untraced(name: str) -> None:
    if tracing.repeating():
        raise TracingError(f"`{name}` changes a model, and a replay would not: call it outside")


def modules(item: Any) -> list[tuple[str, Module]]:
    """All within `item`, by name, each before those within it."""
    return [(x.name, x.item) for x in everything(item) if isinstance(x.item, Module)]


def draw_apart(model: Any) -> None:
    """Blocks are often repeated by copying, and must not all drop the same elements."""
    seeds: dict[int, object] = {}
    for _, module in modules(model):
        module._draw_apart(seeds)
        vars(module)["_draws_apart"] = True


class Sequential(Module):
    """Calls modules, or plain functions, one on the result of the other."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for number, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(f"Sequential: item {number} is no layer and no function")
            setattr(self, str(number), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        if isinstance(index, slice):
            return Sequential(*layers[index])
        if not -len(layers) <= integer("Sequential", index) < len(layers):
            raise OutOfRangeError(f"Sequential: it has {len(layers)} layers, and no layer {index}")
        return layers[index]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
