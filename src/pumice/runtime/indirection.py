"""Compiles, in the background, the pipelines that read their arguments from a parameter block."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from pumice.core.errors import Error
from pumice.core.features import Features
from pumice.runtime import background
from pumice.runtime.device import Program

_usable = WeakKeyDictionary[Program, bool]()
"""It is false from when one is asked for."""


def are_ready(programs: Collection[Program], features: Features) -> bool:
    """Those that are not yet compiled go to the head of the background's queue."""
    if missing := [x for x in programs if x not in _usable]:
        _usable.update(dict.fromkeys(missing, False))
        background.add(partial(prepare, WeakSet(missing), features), urgent=True)
    return all(map(_usable.get, programs))


def prepare(programs: Iterable[Program], features: Features) -> None:
    """One that fails, or that spills too much only so, goes on with its arguments built in."""
    with suppress(Error):
        for program, compilation in [(x, x.indirect()) for x in programs]:
            own, usual = compilation.result().statistics, program.statistics()
            most = max(usual.spills if usual else 0, features.performance.spills)
            _usable[program] = not own or own.spills <= most
