"""One call's way through the segments of a trace."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from pumice.compiler.runners import Runner
from pumice.compiler.segments import Drive, Numbers, Pattern, Read, Shaped
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings
from pumice.runtime.arrays import Data

_LARGEST_SIZE = 2**31


class Exactly(NamedTuple):
    """Data that the next segment depends on, bit for bit."""

    shape: tuple[int, ...]
    contents: bytes


Seen: TypeAlias = Numbers | Exactly
"""What the host learns at the end of a segment."""


def name_seen(seen: Seen, known: Bindings) -> tuple[Pattern | Exactly, Bindings]:
    """Give each number a new symbol, for its magnitude. A negative one is marked by its name."""
    if isinstance(seen, Exactly):
        return seen, known
    bindings = dict(known)

    def name(number: int) -> int | str:
        if not LEAST_SYMBOLIC <= abs(number) < _LARGEST_SIZE:
            return number
        symbol = f"size{len(bindings)}"
        bindings[symbol] = abs(number)
        return symbol if number > 0 else f"-{symbol}"

    return tuple(tuple(map(name, numbers)) for numbers in seen), bindings


class Progress:
    def __init__(self, runner: Runner, arrays: Sequence[Data]) -> None:
        self.runner = runner
        self.data = list(arrays)
        """The inputs, then what each segment has left."""
        self.done: list[tuple[Shaped, Seen]] = []

    def advance(self, shaped: Shaped) -> Seen:
        """Run a segment that is not the last."""
        segment = shaped.segment
        assert segment.ending is not None
        match segment.ending:
            case Drive(function):
                operands = self._run(shaped, resident=len(segment.outputs))
                self.data += (results := function(operands))
                seen: Seen = tuple(result.shape for result in results)
            case Read(on_host=False) as read:
                seen = _seen(read, self._run(shaped, resident=segment.kept))
            case Read() as read:
                feeds = shaped.feeds(self.data)
                contents: Hashable = tuple(array.tobytes() for array in feeds.values())
                if (known := shaped.answers.get(contents)) is None:
                    known = _seen(read, shaped.on_host(segment.outputs, feeds))
                    shaped.answers.clear()
                    shaped.answers[contents] = known
                seen = known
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
