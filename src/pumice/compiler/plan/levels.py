"""Sorts work into levels. The work in a level is independent, and barriers separate levels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pumice.compiler.lower.lowering import Step
from pumice.compiler.plan.calls import Call, Chosen
from pumice.core.algebra import Term


@dataclass(eq=False, slots=True)
class Task:
    step: Step
    chosen: Chosen
    call: Call
    tensors: list[int]

    @property
    def is_main(self) -> bool:
        """Whether this is the call that stands for its template's work, in reports."""
        calls, name = self.chosen.calls, self.step.template.name
        return self.call is next((x for x in calls if x.program.kernel.name == name), calls[0])


@dataclass(frozen=True)
class Transfer:
    source: int
    target: int
    offset: int = 0


class LevelBuilder:
    """Tensors are known by their numbers. The lifetimes are those of their `homes`."""

    def __init__(self) -> None:
        self.levels: list[list[Task | Transfer]] = []
        self.homes: dict[int, int] = {}
        """For a tensor that shares another's memory, that one."""
        self.first_written: dict[int, int] = {}
        self.last_used: dict[int, int] = {}
        self._last_written: dict[int, int] = {}

    def add(
        self, work: Task | Transfer, reads: list[int], writes: list[int], level: int = 0
    ) -> int:
        """Put `work` in the first level from `level` on that is safe.

        That follows all writes to its tensors, and all reads of those that it writes.
        """
        if homes := self.homes:
            reads, writes = ([homes.get(n, n) for n in own] for own in (reads, writes))
        touched = (*reads, *writes)
        level = max(
            level,
            0,
            *(self._last_written.get(tensor, -1) + 1 for tensor in reads),
            *(self.last_used.get(tensor, -1) + 1 for tensor in writes),
        )
        if level == len(self.levels):
            self.levels.append([])
        self.levels[level].append(work)
        for tensor in writes:
            self._last_written[tensor] = level
            self.first_written.setdefault(tensor, level)
        for tensor in touched:
            self.last_used[tensor] = max(level, self.last_used.get(tensor, 0))
        return level

    def add_calls(
        self,
        step: Step,
        chosen: Chosen,
        slots: Sequence[int],
        new_scratch: Callable[[Term], int],
        floor: int = 0,
    ) -> int:
        """`new_scratch` makes a tensor of so many bytes. Returns the level after the last call."""
        scratch: dict[str, int] = {}
        # Or the packed copies of all weights would be made at the start, and held together.
        floor = max(floor, *(self._last_written.get(self.homes.get(n, n), 0) for n in slots))
        for call in chosen.calls:
            fresh = {name: new_scratch(length) for name, length in call.scratch.items()}
            tensors = call.resolve(slots, scratch, fresh)
            kernel = call.program.kernel
            reads, writes = ([tensors[i] for i in part] for part in (kernel.reads, kernel.writes))
            level = self.add(Task(step, chosen, call, tensors), reads, writes, floor)
            scratch.update(fresh)
        return level + 1
