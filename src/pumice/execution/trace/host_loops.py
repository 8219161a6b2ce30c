"""Drives a loop from the host, which reads back only whether to go on."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError
from pumice.graph.value import MOST_SIZES
from pumice.runtime.arrays import Data, DeviceArray, stack
from pumice.runtime.device import Device

_MOST_OUTPUTS = 4096
_ALL_BUT_FIRST = frozenset(range(1, _MOST_OUTPUTS))


@dataclass(frozen=True)
class DrivenLoop:
    body: Callable[[Sequence[Data], frozenset[int]], list[Data]]
    states: int
    device: Device | None

    def __call__(self, operands: list[Data]) -> list[Data]:
        states, context = operands[: self.states], [*map(self._upload, operands[self.states :])]
        turns: list[list[Data]] = []
        for turn in itertools.count():
            go_on, *results = self.body([np.array(turn, INT64), *states, *context], _ALL_BUT_FIRST)
            states, parts = results[: self.states], results[self.states :]
            for first, part in zip(turns[0] if turns else parts, parts, strict=True):
                if first.shape != part.shape:
                    shapes = f"{list(first.shape)} and {list(part.shape)}"
                    raise ShapeError(f"a loop cannot stack tensors of shapes {shapes}")
            turns += [parts] if parts else []
            if not np.asarray(go_on):
                break
        return [*states, *(stack(parts, self.device) for parts in zip(*turns, strict=True))]

    def _upload(self, data: Data) -> Data:
        """Once, where each turn would do it again. What may be a shape stays on the host."""
        if self.device is None or isinstance(data, DeviceArray) or data.size <= MOST_SIZES:
            return data
        return DeviceArray(self.device.upload(data), data.shape, data.dtype, self.device)
