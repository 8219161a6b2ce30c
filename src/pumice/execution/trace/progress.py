"""One call's way through the segments of a trace."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pumice.core import stopping
from pumice.core.errors import Error
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings
from pumice.execution.executor.interface import Executor
from pumice.execution.executor.segments import (
    BoundSegment,
    HostCall,
    NamedSize,
    Numbers,
    Pattern,
    Readback,
)
from pumice.runtime.arrays import Data

_LARGEST_SIZE = 2**31


class Exactly(NamedTuple):
    """Data that the next segment depends on, bit for bit."""

    shape: tuple[int, ...]
    contents: bytes


Seen: TypeAlias = Numbers | Exactly
"""What the host learns at the end of a segment."""


def name_seen(bound: BoundSegment, seen: Seen) -> tuple[Pattern | Exactly, Bindings]:
    """Give each number that the end of `bound` has shown a new symbol, for its magnitude.

    Among several numbers, as in a shape, 0 and 1 stay what they are. A number that is read alone
    is a count, a width or a position, which forks the trace only where something asks about it.
    """
    if isinstance(seen, Exactly):
        return seen, bound.bindings
    bindings, is_read = dict(bound.bindings), isinstance(bound.segment.ending, Readback)

    def name(number: int, least: int) -> int | NamedSize:
        if not least <= abs(number) < _LARGEST_SIZE:
            return number
        symbol = f"size{len(bindings)}"
        bindings[symbol] = abs(number)
        return NamedSize(symbol, least, is_negative=number < 0)

    def names(numbers: Sequence[int]) -> tuple[int | NamedSize, ...]:
        is_alone = is_read and len(numbers) == 1
        return tuple(name(x, 0 if is_alone and x >= 0 else LEAST_SYMBOLIC) for x in numbers)

    return tuple(map(names, seen)), bindings


class Progress:
    def __init__(
        self,
        executor: Executor,
        arrays: Sequence[Data],
        device_outputs: frozenset[int] = frozenset(),
    ) -> None:
        stopping.poll()  # each turn of a loop that the host drives is a call
        self.executor = executor
        self.may_grow = device_outputs if executor.device else frozenset()
        """The outputs that may grow in place."""
        self.data = list(arrays)
        """The inputs, then what each segment has left."""
        self.done: list[tuple[BoundSegment, Seen]] = []

    def advance(self, bound: BoundSegment, *, replayed: bool = False) -> Seen:
        """Run a segment that is not the last. While tracing, the front door labels errors."""
        segment = bound.segment
        assert segment.ending is not None
        match segment.ending:
            case HostCall(function, origin):
                operands = self._run(bound, device_outputs=len(segment.outputs))
                try:
                    self.data += (results := function(operands))
                except Error as error:
                    raise type(error)(f"{origin}: {error}" if replayed else str(error)) from None
                seen: Seen = tuple(result.shape for result in results)
            case Readback(on_host=False) as read:
                seen = _seen(read, self._run(bound, device_outputs=segment.kept))
            case Readback() as read:
                feeds = bound.feeds(self.data)
                contents: Hashable = tuple(array.tobytes() for array in feeds.values())
                if (known := bound.answers.get(contents)) is None:
                    arrays = bound.on_host(segment.outputs, feeds)
                    known = arrays[: segment.kept], _seen(read, arrays[segment.kept :])
                    bound.answers.clear()
                    bound.answers[contents] = known
                kept, seen = known
                self.data += kept
        stopping.poll()
        self.done.append((bound, seen))
        return seen

    def _run(self, bound: BoundSegment, device_outputs: int) -> list[Data]:
        results = self.executor.run(bound, self.data, frozenset(range(device_outputs)))
        self.data += results[: bound.segment.kept]
        return results[bound.segment.kept :]


def _seen(read: Readback, results: Sequence[Data]) -> Seen:
    arrays = [np.asarray(result) for result in results]
    if read.as_sizes:
        return tuple(tuple(array.reshape(-1).tolist()) for array in arrays)
    return Exactly(arrays[0].shape, arrays[0].tobytes())
