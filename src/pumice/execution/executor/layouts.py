"""The shapes and sizes of one shape's inputs and outputs, and where they lie in host memory."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from pumice.compiler.plan.arena import RESULTS, Block
from pumice.compiler.plan.schedule import Schedule
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.sizes import Bindings
from pumice.execution.executor.workspaces import Staging, Workspace
from pumice.graph.value import Value
from pumice.runtime.device import Buffer, Place


class Views(NamedTuple):
    """A workspace's blocks, and the host memory in those that a call reads and writes."""

    blocks: dict[Block | int, Buffer]
    inputs: dict[int, NDArray]
    outputs: dict[int, NDArray]
    """By their tensors."""
    flags: list[tuple[Value, NDArray]]


class Layout:
    def __init__(self, schedule: Schedule, bindings: Bindings, releases: bool) -> None:
        self._schedule = schedule
        self.released = schedule.blocks[Place.DEVICE] if releases else {}
        """The blocks that each call allocates for itself."""
        self.shapes, self.allocated, self._inputs, self._results = schedule.measure(bindings)
        self.uploaded, self.downloaded = sum(self._inputs), sum(self._results)
        self._views: tuple[Any, Views] | None = None

    def views(self, workspace: Workspace, staging: Staging, inputs: Mapping[int, NDArray]) -> Views:
        """It makes room in both."""
        if (last := self._views) and last[0] == (workspace.blocks.serial, staging.blocks.serial):
            return last[1]
        schedule, tensors = self._schedule, self._schedule.plan.tensors
        needs = {} if self.released else schedule.blocks[Place.DEVICE]
        blocks = workspace.blocks.reserve(schedule.plan.device, needs)
        blocks |= staging.blocks.reserve(schedule.plan.device, schedule.blocks[Place.HOST])

        def view(tensor: int, size: int, dtype: DType) -> NDArray:
            block, offset = schedule.arena.spots[tensor]
            return cast(NDArray, blocks[block].host)[offset : offset + size].view(dtype)

        given = zip(schedule.inputs.items(), self._inputs, strict=True)
        wanted = zip(schedule.results.items(), self._results, strict=True)
        views = Views(
            {block: buffer.borrowed() for block, buffer in blocks.items()},
            {
                i: view(n, size, tensors[schedule.plan.inputs[i]].dtype).reshape(inputs[i].shape)
                for (i, n), size in given
            },
            {n: view(copy, size, tensors[n].dtype) for (n, copy), size in wanted},
            [(check, view(n, UINT32.itemsize, UINT32)) for n, check in schedule.flags.items()],
        )
        self._views = (workspace.blocks.serial, staging.blocks.serial), views
        return views

    def results_in(self, memory: NDArray) -> dict[int, NDArray]:
        """The bytes of each tensor that lies in the block of results, if that is `memory`."""
        wanted = zip(self._schedule.results.items(), self._results, strict=True)
        spots = ((n, size, *self._schedule.arena.spots[staging]) for (n, staging), size in wanted)
        return {n: memory[at : at + size] for n, size, block, at in spots if block == RESULTS}
