"""The base of all layers and models."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Self

from pumice import array as xp
from pumice.array.dtypes import checked, kind
from pumice.array.lazy import execution
from pumice.array.ndarray import Array
from pumice.array.traces import tracing, trees
from pumice.core.errors import ArgumentError, InputError, TracingError

observer: ContextVar[Callable[[Module, Any], None] | None] = ContextVar("observer", default=None)
"""Hears of each module's result, for `summary`."""


class _Mode:
    """Shared with the copies that `grad` and `jit` make, so that a trace can see it change."""

    is_training: bool = True
    frozen: frozenset[str] = frozenset()
    statistics: frozenset[str] = frozenset()


class Module(trees.Container):
    """A subclass sets its attributes in `__init__`, and defines `forward`.

    Its arrays of floats are its parameters. Those of other modules, and of lists and dicts, count.
    """

    _mode: _Mode

    def __new__(cls, *_: Any, **__: Any) -> Self:
        module = super().__new__(cls)
        module._mode = _Mode()
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} has no method `forward`")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.forward(*args, **kwargs)
        if hear := observer.get():
            hear(self, result)
        return result

    @property
    def training(self) -> bool:
        mode = self._mode
        return tracing.watched(lambda: mode.is_training)

    @property
    def frozen(self) -> frozenset[str]:
        mode = self._mode
        return tracing.watched(lambda: mode.frozen) | mode.statistics

    def train(self, training: bool = True) -> Self:
        """For it and all modules in it. `Dropout` and `BatchNorm` depend on this."""
        _require_untraced("train")
        for _, module in modules(self):
            module._mode.is_training = bool(training)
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
        chosen = set(names or vars(self))
        for _, module in modules([getattr(self, name) for name in chosen]):
            module._mode.frozen = change(module._mode.frozen, _own(module))
        self._mode.frozen = change(self._mode.frozen, _own(self) & chosen)
        return self

    def set_statistics(self, **arrays: Any) -> None:
        """Set attributes that are saved and moved with it, but are never parameters."""
        vars(self).update({name: xp.array(x) for name, x in arrays.items()})
        self._mode.statistics |= set(arrays)

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move its arrays, and convert those of floats. Do so before making an optimiser."""
        _require_untraced("to")
        if dtype is not None and kind(dtype := checked(dtype)) != "f":
            raise ArgumentError(f"to: parameters are floats, not {dtype}")
        leaves = trees.flatten(self)[0]
        moved = {
            id(x): xp.asarray(x, dtype if kind(x.dtype) == "f" else None, device=device)
            for x in leaves
            if isinstance(x, Array)
        }
        execution.compute(x.node for x in moved.values())
        trees.replace_leaves(self, lambda x: moved.get(id(x), x))
        return self


def _own(module: Module) -> set[str]:
    """Its attributes that hold no module."""
    return {name for name, part in vars(module).items() if next(modules(part), None) is None}


def _require_untraced(name: str) -> None:
    if tracing.repeating():
        raise TracingError(f"`{name}` changes a model, and a replay would not: call it outside")


def modules(item: Any) -> Iterator[tuple[str, Module]]:
    """All within `item`, by name, each before those within it."""
    return ((x.name, x.leaf) for x in trees.everything(item) if isinstance(x.leaf, Module))


def named(item: Any, wanted: Callable[[trees.Place], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for place in filter(wanted, trees.places(item)):
        if place.name in found:
            raise InputError(f"two arrays are both called {place.name!r}")
        found[place.name] = place.leaf
    return found


def is_parameter(place: trees.Place) -> bool:
    return isinstance(place.leaf, Array) and kind(place.leaf.dtype) in "fc" and not place.is_frozen


def parameters(model: Any) -> dict[str, Array]:
    """The arrays that training changes, by name. One that is shared comes once.

    `model` is a module, or any nest of tuples, lists, dicts and data classes.
    """
    firsts: dict[int, tuple[str, Array]] = {}
    for name, x in named(model, is_parameter).items():
        firsts.setdefault(id(x), (name, x))
    return dict(firsts.values())


class Sequential(Module):
    """Calls modules, or plain functions, one on the result of the other."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for number, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(f"Sequential: item {number} is no layer and no function")
            setattr(self, str(number), layer)

    def __iter__(self) -> Iterator[Any]:
        return (layer for name, layer in vars(self).items() if name.isdigit())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int | slice) -> Any:
        layers = list(self)
        return Sequential(*layers[index]) if isinstance(index, slice) else layers[index]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
