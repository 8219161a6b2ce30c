"""Notices draws from NumPy's, Python's and PyTorch's generators, which a replay would repeat."""

import inspect
import pickle
import random
import sys
import threading
from types import FrameType, ModuleType
from typing import Any

import numpy as np

_KINDS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    np.random.SeedSequence,
)
_SYSTEM = random.SystemRandom
_ENTROPY = (_SYSTEM.random.__code__, _SYSTEM.getrandbits.__code__, _SYSTEM.randbytes.__code__)
_SEEDS = ("seed", "manual_seed")


def is_generator(x: Any) -> bool:
    return isinstance(x, _KINDS) or type(x) is getattr(sys.modules.get("torch"), "Generator", None)


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return None if isinstance(generator, _SYSTEM) else generator.getstate()
    if isinstance(generator, np.random.RandomState):  # the global one, which is slow to pickle
        return pickle.dumps(generator.get_state(legacy=False))
    if isinstance(generator, _KINDS):
        return pickle.dumps(generator)
    return generator.get_state().numpy().tobytes()


def _defaults() -> dict[str, Any]:
    """By module, the generator that its functions draw from."""
    numpy = getattr(np.random.rand, "__self__", None)
    found = {
        "random": getattr(random.random, "__self__", None),
        "numpy.random": numpy,
        "numpy.random.mtrand": numpy,
        "torch": getattr(sys.modules.get("torch"), "default_generator", None),
    }
    return {name: x for name, x in found.items() if is_generator(x)}


def entropy_caller(frame: FrameType, seed: Any) -> FrameType | None:
    """If `frame`, of the module `random`, takes numbers from the system: the frame that asked."""
    is_unseeded = frame.f_code is random.Random.seed.__code__ and seed is None
    caller = frame if is_unseeded or frame.f_code in _ENTROPY else None
    while caller and caller.f_globals.get("__name__") in ("random", "secrets"):
        caller = caller.f_back
    return caller


class HostGenerators:
    """A generator has been drawn from if its state has changed.

    While other threads exist, that counts only if this one has used the generator.
    """

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}
        self._defaults: dict[str, Any] = {}
        self._used: set[int] = set()
        self._seeded: set[int] = set()
        self._has_drawn = False
        self._is_alone = threading.active_count() == 1
        self.discards_entropy = False
        """`RandomState(seed)` takes entropy first, and then overwrites it."""

    def admit(self, generator: Any) -> None:
        if id(generator) not in self._states:
            self._states[id(generator)] = generator, _state(generator)

    def admit_defaults(self) -> None:
        self._defaults = _defaults()
        for generator in self._defaults.values():
            self.admit(generator)

    def use(self, x: Any, attribute: Any = None) -> None:
        """`x` may be a generator, one of its methods, or a module or function that has one."""
        if isinstance(x, ModuleType):
            x = self._defaults.get(x.__name__)
        elif inspect.isroutine(x) and x is not np.random.default_rng:
            attribute, receiver = getattr(x, "__name__", None), getattr(x, "__self__", None)
            module = str(getattr(x, "__module__", None))
            x = receiver if is_generator(receiver) else self._defaults.get(module)
        if id(x) not in self._states:
            return
        if attribute in _SEEDS:  # what it then draws is the same in plain code too
            self._has_drawn |= self._is_drawn(x)
            self._seeded.add(id(x))
        self._used.add(id(x))

    def take_entropy(self) -> None:
        self._has_drawn |= not self.discards_entropy
        self.discards_entropy = False

    def _is_drawn(self, x: Any) -> bool:
        is_ours = (self._is_alone or id(x) in self._used) and id(x) not in self._seeded
        return is_ours and _state(x) != self._states[id(x)][1]

    def has_drawn(self) -> bool:
        return self._has_drawn or any(self._is_drawn(x) for x, _ in self._states.values())
