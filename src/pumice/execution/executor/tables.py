"""A schedule as the commands that a CPU's threads run. See `runtime/cpu/pool.ll` for their form.

A table holds for every call that fits its schedule. What differs between those lies in a frame:
first the addresses, then the flags of the checks, the sizes, and each kernel's count of chunks.
"""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from pumice.codegen.llvm import STOP
from pumice.compiler.plan.levels import Task, Transfer
from pumice.compiler.plan.schedule import Schedule
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.sizes import Bindings
from pumice.kernels.costs import FEMTOSECOND
from pumice.kernels.formula import ScalarArgument
from pumice.kernels.users import UserTemplate
from pumice.runtime.cpu import pool

ZERO, ARENA, FRAME, EXTERNAL = 0, STOP + 1, STOP + 2, STOP + 3
"""Places in a frame. The tensors that outlive the call begin at the last."""
_SHORTEST_CHUNK, _LONGEST_CHUNK = 1.5e-6, 5e-3  # seconds of one thread, at its peak rates
_CHUNKS = 8  # for each thread, so that a slow one holds up little
_USERS_SLOWDOWN = 64  # a user's kernel may do any amount of work in a thread


class Sized(NamedTuple):
    """For one shape."""

    frame: "array[int]"
    threads: int
    seconds: float
    """At the peak rates."""


class Table:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.commands = schedule, array("q")
        work = [x for level in schedule.levels for x in level]
        self.has_users = any(
            isinstance(x, Task) and isinstance(x.step.template, UserTemplate) for x in work
        )
        results = schedule.plan.results
        self.repeated = [i for i, n in enumerate(results) if n is not None and n in results[:i]]
        """The outputs that are the same tensor as an earlier one."""
        self._weights = dict(schedule.plan.buffers)  # its commands hold their addresses
        *starts, self.arena_bytes = accumulate(schedule.arena.blocks.values(), initial=0)
        self._blocks = dict(zip(schedule.arena.blocks, starts, strict=True))
        self._places = {n: i for i, n in enumerate([*schedule.external, *schedule.flags], EXTERNAL)}
        self._first_number = EXTERNAL + len(self._places)
        self.flags = slice(self._first_number - len(schedule.flags), self._first_number)
        self._numbers: dict[Term | tuple[Term, Term], int] = {}
        """A pair is a count of workgroups and their femtoseconds. It stands for their chunks."""
        self._costs: dict[int, int] = {}
        """How often the kernel of each such pair runs."""
        for item in work:
            if isinstance(item, Transfer):
                self._add_copy(item)
            else:
                self._add_task(item)
        self._evaluate = algebra.compiled(tuple(self._numbers))

    def _number(self, term: Term | tuple[Term, Term]) -> int:
        return self._first_number + self._numbers.setdefault(term, len(self._numbers))

    def _address(self, tensor: int, more: int = 0) -> tuple[int, int]:
        schedule, home = self.schedule, self.schedule.home(tensor)
        if home in schedule.flags:
            return FRAME, self._places[home] * self.commands.itemsize
        if home in self._places:
            return self._places[home], more
        if spot := schedule.arena.spots.get(home):
            return ARENA, self._blocks[spot[0]] + spot[1] + more
        return ZERO, self._weights[schedule.constants[home]].handle + more

    def _add(
        self, kernel: int, groups: Term, cost: Term, operands: Sequence[tuple[int, int]]
    ) -> None:
        chunks = self._number((groups, cost))
        self._costs[chunks] = self._costs.get(chunks, 0) + 1
        self.commands.extend((kernel, 4 + 2 * len(operands), self._number(groups), chunks))
        self.commands.extend([x for pair in operands for x in pair])

    def _add_copy(self, copy: Transfer) -> None:
        length, own = self.schedule.lengths[copy.source], self.schedule.plan.device.features
        operands = self._address(copy.source), self._address(copy.target, copy.offset)
        cost = length * round(1 / own.performance.bandwidth / FEMTOSECOND)
        self._add(pool.copying_kernel(), length, cost, operands)

    def _add_task(self, task: Task) -> None:
        call, operands = task.call, [*map(self._address, task.tensors)]
        for scalar in call.scalars:
            if isinstance(scalar, ScalarArgument):
                (bits,) = struct.unpack("I", struct.pack("f", task.step.scalars[scalar.position]))
                operands.append((ZERO, bits))
            else:
                operands.append((self._number(scalar), 0))
        cost = call.femtoseconds * (
            _USERS_SLOWDOWN if isinstance(task.step.template, UserTemplate) else 1
        )
        self._add(call.program.pipeline.result().addresses[0], call.groups, cost, operands)

    def sized(self, bindings: Bindings, threads: int) -> Sized:
        frame: list[Any]
        frame, total, most = [0] * self._first_number + [*self._evaluate(bindings)], 0.0, 1
        for place, times in self._costs.items():
            groups, cost = frame[place]
            seconds = cost * FEMTOSECOND * threads
            wanted = min(int(seconds / _SHORTEST_CHUNK), _CHUNKS * threads) if threads > 1 else 1
            frame[place] = chunks = min(max(wanted, int(seconds / _LONGEST_CHUNK)), groups)
            total, most = total + times * seconds, max(most, chunks)
        return Sized(array("q", frame), min(threads, most), total / min(threads, most))
