"""The loop template: each thread takes its elements through all steps, in registers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pumice.core.features import Features
from pumice.kernels.formula import Accumulator, needs
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.map import MapTemplate
from pumice.kernels.template import KernelPass
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue


@dataclass(frozen=True)
class State:
    """The steps that give its first value, and its next."""

    first: int
    following: int
    is_uniform: bool
    """Whether all elements have the same."""


class _Variable(NamedTuple):
    state: State
    memory: pl.ScratchArray

    def read(self, width: int) -> list[IrValue]:
        return self.memory.lanes(0, self.memory.length) * (width // self.memory.length)

    def write(self, values: Sequence[IrValue]) -> None:
        for lane in range(self.memory.length):
            self.memory[lane] = values[lane]


@dataclass(frozen=True)
class LoopTemplate(MapTemplate):
    """The domain is (element, step), and its results are its states."""

    name: str = "loop"
    states: tuple[State, ...] = ()

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        return [self._plain(device)]

    def invariants(self) -> list[int]:
        steps, varying = self.formula.steps, set[int]()
        needed = self.formula.behind(*(state.following for state in self.states))
        for position in needed:
            if isinstance(steps[position], Accumulator) or varying.intersection(
                needs(steps[position])
            ):
                varying.add(position)
        return [position for position in needed if position not in varying]

    def _compute(self, span: Span) -> None:
        span = Span((*span.position, 0), 0, span.width, (*span.ragged, False), span.is_whole)
        before, variables = Lanes(self.formula, span), []
        for state in self.states:
            first = before.values(state.first)
            memory = pl.local(first[0].dtype, 1 if state.is_uniform else span.width)
            variables.append(_Variable(state, memory))
            variables[-1].write(first)
        self._run(span, variables, {step: before.values(step) for step in self.invariants()})
        Lanes(self.formula, span, [x.read(span.width) for x in variables]).write(self.writes)

    @pl.function
    def _run(
        self, span: Span, variables: Sequence[_Variable], known: dict[int, list[IrValue]]
    ) -> None:
        for _ in rolled(0, pl.size(self.formula.extents[1])):
            lanes = Lanes(self.formula, span, [x.read(span.width) for x in variables], known)
            for variable in variables:
                variable.write(lanes.values(variable.state.following))
