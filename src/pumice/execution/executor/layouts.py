"""The shapes and sizes of one shape's inputs and outputs, and where they lie in host memory."""

from typing import Any, NamedTuple, cast

from pumice.compiler.plan.arena import RESULTS, Block
from pumice.compiler.plan.schedule import Schedule
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.sizes import Bindings
from pumice.execution.executor.workspaces import Staging, Workspace
from pumice.graph.value import Value
from pumice.runtime.device import Buffer, Place

_MOST_VIEWS = 8


class Views(NamedTuple):
    """A workspace's blocks, and the host memory in those that a call reads and writes.

    Inputs and outputs are flat, and have room for the schedule's largest sizes.
    """

    blocks: dict[Block | int, Buffer]
    inputs: dict[int, NDArray]
    outputs: dict[int, NDArray]
    """By their tensors."""
    flags: list[tuple[Value, NDArray]]


class Placement:
    """Where a schedule's tensors lie in the workspaces that have run it, whatever their sizes."""

    def __init__(self, schedule: Schedule, releases: bool) -> None:
        self._schedule = schedule
        self.released = schedule.blocks[Place.DEVICE] if releases else {}
        """The blocks that each call allocates for itself."""
        self._views: dict[Any, Views] = {}

    def views(self, workspace: Workspace, staging: Staging) -> Views:
        """It makes room in both."""
        if known := self._views.get((workspace.blocks.serial, staging.blocks.serial)):
            return known
        schedule, tensors = self._schedule, self._schedule.plan.tensors
        needs = {} if self.released else schedule.blocks[Place.DEVICE]
        blocks = workspace.blocks.reserve(schedule.plan.device, needs)
        blocks |= staging.blocks.reserve(schedule.plan.device, schedule.blocks[Place.HOST])

        def view(tensor: int, dtype: DType) -> NDArray:
            block, offset = schedule.arena.spots[tensor]
            size = schedule.room[tensor] // dtype.itemsize * dtype.itemsize
            return cast(NDArray, blocks[block].host)[offset : offset + size].view(dtype)

        views = Views(
            {block: buffer.borrowed() for block, buffer in blocks.items()},
            {
                i: view(n, tensors[schedule.plan.inputs[i]].dtype)
                for i, n in schedule.inputs.items()
            },
            {n: view(copy, tensors[n].dtype) for n, copy in schedule.results.items()},
            [(check, view(n, UINT32)) for n, check in schedule.flags.items()],
        )
        if len(self._views) == _MOST_VIEWS:
            self._views.clear()
        self._views[workspace.blocks.serial, staging.blocks.serial] = views
        return views


class Layout:
    def __init__(self, schedule: Schedule, bindings: Bindings) -> None:
        self._schedule = schedule
        self.shapes, self.allocated, inputs, self._results = schedule.measure(bindings)
        self.uploaded, self.downloaded = sum(inputs), sum(self._results)

    def results_in(self, memory: NDArray) -> dict[int, NDArray]:
        """The bytes of each tensor that lies in the block of results, if that is `memory`."""
        wanted = zip(self._schedule.results.items(), self._results, strict=True)
        spots = ((n, size, *self._schedule.arena.spots[staging]) for (n, staging), size in wanted)
        return {n: memory[at : at + size] for n, size, block, at in spots if block == RESULTS}
