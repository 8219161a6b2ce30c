"""One call's way through the segments of a trace."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pumice.core import stopping
from pumice.core.errors import Error
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings
from pumice.execution.executor.runners import Runner
from pumice.execution.executor.segments import Drive, Named, Numbers, Pattern, Read, Shaped
from pumice.runtime.arrays import Data

_LARGEST_SIZE = 2**31


class Exactly(NamedTuple):
    """Data that the next segment depends on, bit for bit."""

    shape: tuple[int, ...]
    contents: bytes


Seen: TypeAlias = Numbers | Exactly
"""What the host learns at the end of a segment."""


def name_seen(shaped: Shaped, seen: Seen) -> tuple[Pattern | Exactly, Bindings]:
    """Give each number that the end of `shaped` has shown a new symbol, for its magnitude.

    Among several numbers, as in a shape, 0 and 1 stay what they are. A number that is read alone
    is a count, a width or a position, which forks the trace only where something asks about it.
    """
    if isinstance(seen, Exactly):
        return seen, shaped.bindings
    bindings, is_read = dict(shaped.bindings), isinstance(shaped.segment.ending, Read)

    def name(number: int, least: int) -> int | Named:
        if not least <= abs(number) < _LARGEST_SIZE:
            return number
        symbol = f"size{len(bindings)}"
        bindings[symbol] = abs(number)
        return Named(symbol, least, is_negative=number < 0)

    def names(numbers: Sequence[int]) -> tuple[int | Named, ...]:
        is_alone = is_read and len(numbers) == 1
        return tuple(name(x, 0 if is_alone and x >= 0 else LEAST_SYMBOLIC) for x in numbers)

    return tuple(map(names, seen)), bindings


class Progress:
    def __init__(self, runner: Runner, arrays: Sequence[Data]) -> None:
        stopping.poll()  # each turn of a loop that the host drives is a call
        self.runner = runner
        self.data = list(arrays)
        """The inputs, then what each segment has left."""
        self.done: list[tuple[Shaped, Seen]] = []

    def advance(self, shaped: Shaped, *, replayed: bool = False) -> Seen:
        """Run a segment that is not the last. While tracing, the front door labels errors."""
        segment = shaped.segment
        assert segment.ending is not None
        match segment.ending:
            case Drive(function, origin):
                operands = self._run(shaped, resident=len(segment.outputs))
                try:
                    self.data += (results := function(operands))
                except Error as error:
                    raise type(error)(f"{origin}: {error}" if replayed else str(error)) from None
                seen: Seen = tuple(result.shape for result in results)
            case Read(on_host=False) as read:
                seen = _seen(read, self._run(shaped, resident=segment.kept))
            case Read() as read:
                feeds = shaped.feeds(self.data)
                contents: Hashable = tuple(array.tobytes() for array in feeds.values())
                if (known := shaped.answers.get(contents)) is None:
                    arrays = shaped.on_host(segment.outputs, feeds)
                    known = arrays[: segment.kept], _seen(read, arrays[segment.kept :])
                    shaped.answers.clear()
                    shaped.answers[contents] = known
                kept, seen = known
                self.data += kept
        stopping.poll()
        self.done.append((shaped, seen))
        return seen

    def _run(self, shaped: Shaped, resident: int) -> list[Data]:
        results = self.runner.run(shaped, self.data, frozenset(range(resident)))
        self.data += results[: shaped.segment.kept]
        return results[shaped.segment.kept :]


def _seen(read: Read, results: Sequence[Data]) -> Seen:
    arrays = [np.asarray(result) for result in results]
    if read.as_sizes:
        return tuple(tuple(array.reshape(-1).tolist()) for array in arrays)
    return Exactly(arrays[0].shape, arrays[0].tobytes())
