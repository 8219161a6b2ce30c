"""Times each kernel of a call on the device, and sets it against what the device can reach."""

import math
import time
from dataclasses import dataclass
from typing import cast

import numpy as np

from pumice.compiler.options import Options
from pumice.compiler.plan.levels import Task
from pumice.core import algebra
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.replays import Buffers, Replay
from pumice.execution.executor.report import Operation, operation_of
from pumice.execution.executor.segments import BoundSegment
from pumice.kernels import ceilings
from pumice.kernels import formula as f
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.depthwise import DepthwiseTemplate
from pumice.kernels.matmul.matvec import MatvecTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.rows import RowsTemplate
from pumice.kernels.template import Template
from pumice.runtime.device import Copy, Device, Dispatch, Place, Region

_REPEATS = 9
_WARMING_SECONDS = 0.15  # for each probe: an idle GPU takes a while to raise its clocks


@dataclass(frozen=True)
class Ceilings:
    """In bytes, or floating-point operations, a second."""

    bandwidth: float
    arithmetic: float
    matrices: float | None


@dataclass(frozen=True)
class Timing:
    operation: Operation
    seconds: float
    bytes: int
    """What it must read and write, counting each element once."""
    flops: int
    on_matrices: bool = False

    def bound(self, reach: Ceilings) -> tuple[float, str]:
        """Its share of the ceiling that limits it most, and which that is."""
        peak = reach.matrices if self.on_matrices and reach.matrices else reach.arithmetic
        least, kind = max(
            (self.bytes / reach.bandwidth, "memory"), (self.flops / peak, "arithmetic")
        )
        return least / self.seconds if self.seconds else 0.0, kind


def measure_ceilings(device: Device) -> Ceilings:
    def rate(probe: ceilings.Probe) -> float:
        traced, groups = probe.launch.traced, probe.launch.groups
        assert isinstance(groups, int)
        buffers = (device.allocate(probe.bytes, Place.DEVICE) for _ in traced.buffers)
        regions = [Region(buffer, 0, probe.bytes, n) for n, buffer in enumerate(buffers)]
        program = device.compile(traced.kernel, device.features)
        stopwatch = device.stopwatch([Dispatch(program, regions, (), groups)])
        times, end = stopwatch.times(), time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < end:
            times += stopwatch.times()
        return probe.amount / min(times)

    features = device.features
    bandwidth, arithmetic = rate(ceilings.copying(features)), rate(ceilings.multiplying(features))
    matrices = ceilings.multiplying_matrices(features)
    return Ceilings(bandwidth, arithmetic, rate(matrices) if matrices else None)


class TimingExecutor(GpuExecutor):
    """While `timings` is a list, all that runs is timed command by command, and added to it."""

    def __init__(self, device: Device, options: Options) -> None:
        super().__init__(device, options)
        self.timings: list[Timing] | None = None

    def ran(self, bound: BoundSegment, replay: Replay, buffers: Buffers) -> None:
        if self.timings is None:
            return
        schedule = replay.bucket.schedule
        levels = schedule.commands(buffers, replay.numbers, bound.bindings)
        commands = [command for level in levels for command in level]
        stopwatch = self.device.stopwatch(commands)
        medians = np.median([stopwatch.times() for _ in range(_REPEATS)], axis=0).tolist()
        works = ((n, work) for n, level in enumerate(schedule.levels) for work in level)
        for (level, work), command, seconds in zip(works, commands, medians, strict=True):
            if isinstance(command, Copy):
                self.timings.append(_copy(level, command, seconds))
            elif isinstance(work, Task):
                operation, extents = (
                    operation_of(level, work, bound.shape),
                    work.step.template.formula.extents,
                )
                points = math.prod(algebra.evaluate(extent, bound.bindings) for extent in extents)
                self.timings.append(_kernel(operation, work, command, seconds, points))


def _copy(level: int, copy: Copy, seconds: float) -> Timing:
    ends = (copy.source.buffer.place, copy.target.buffer.place)
    name = {(Place.HOST, Place.DEVICE): "upload", (Place.DEVICE, Place.HOST): "download"}
    return Timing(
        Operation(level, name.get(ends, "copy"), "", (), (), ()), seconds, copy.source.size, 0
    )


def _kernel(
    operation: Operation, task: Task, dispatch: Dispatch, seconds: float, points: int
) -> Timing:
    kernel = dispatch.program.kernel
    # A gather or a slice touches no more of a tensor than one element for each point.
    sizes = zip(dispatch.regions, kernel.buffers, strict=True)
    moved = sum(min(region.size, points * dtype.itemsize) for region, dtype in sizes)
    flops = _operations(task, points) if task.is_main else 0
    return Timing(operation, seconds, moved, flops, kernel.uses_matrices)


def _operations(task: Task, points: int) -> int:
    if not isinstance(template := task.step.template, FlashAttentionTemplate):
        return points * _per_point(template)
    depth, features = cast(tuple[int, int], template.formula.extents[-2:])
    return points // (depth * features) * (depth * len(template.factors) + 2 * features)


def _per_point(template: Template) -> int:
    """A function such as exp counts as one operation."""
    if isinstance(template, MatmulTemplate | MatvecTemplate | DepthwiseTemplate):
        return 2
    formula = template.formula
    if not isinstance(template, RowsTemplate):
        return sum(isinstance(step, f.Apply) for step in formula.steps)
    roots = [fold.value for fold in template.folds] + [x.value for x in template.element_writes]
    calls = (isinstance(formula.steps[position], f.Apply) for position in formula.behind(*roots))
    return sum(calls) + len(template.folds)
