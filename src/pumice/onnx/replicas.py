"""The devices of a session. A replica is one whole copy of its model, on one device or split."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pumice.runtime.arrays import DeviceArray

if TYPE_CHECKING:
    from pumice.execution import CompiledFunction
    from pumice.execution.executor.interface import Executor


@dataclass(eq=False)
class Replica:
    executor: Executor
    speed: float = 1
    functions: dict[Hashable, CompiledFunction] = field(default_factory=dict)
    calls: set[int] = field(default_factory=set)
    """The threads that are in it."""


_choosing = threading.Lock()


def enter(replicas: Sequence[Replica], inputs: Sequence[Any]) -> Replica:
    """The replica that has the inputs, or else the fastest that is idle, or the one done soonest.

    The caller takes its thread out of the replica's `calls` again.
    """
    homes = {x.device for x in inputs if isinstance(x, DeviceArray)} - {"cpu"}

    def rank(replica: Replica) -> tuple[bool, bool, float]:
        is_home = replica.executor.device is not None and replica.executor.device.info.id in homes
        return not is_home, bool(replica.calls), (1 + len(replica.calls)) / replica.speed

    with _choosing:
        (replica := min(replicas, key=rank)).calls.add(threading.get_ident())
    return replica
