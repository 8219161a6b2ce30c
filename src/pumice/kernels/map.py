"""The map template: each thread computes one vector of elements."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pumice import lang as pl
from pumice.core.algebra import ceil_divide
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import Launch, is_ragged, launch
from pumice.lang.value import Value


@dataclass(frozen=True)
class Map:
    formula: Formula
    writes: tuple[Write, ...]
    name: str = "map"

    def variants(self, device: Features) -> Sequence[Hashable]:
        return [""]

    def choose(self, device: Features, sizes: Bindings) -> tuple[Hashable, int]:
        return "", 1

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        (count,), width = self.formula.extents, self.formula.widest(0)
        threads = min(256, device.max_threads)
        if isinstance(count, int):
            threads = min(threads, count // width)

        def body(group: Value) -> None:
            position = [group * threads + pl.thread_index()]
            span = Span(position, 0, width, [is_ragged(count, threads * width)])
            Lanes(self.formula, span).write(self.writes)

        return [launch(self.name, threads, ceil_divide(count, threads * width), device, body)]
