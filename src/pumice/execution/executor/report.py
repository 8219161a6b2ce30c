"""What a call does: its kernels, what was fused into each, its barriers and its memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pumice.compiler.lower.formulas import StoredTensor
from pumice.compiler.plan.levels import Task
from pumice.compiler.plan.schedule import Schedule
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime.device import Place, Statistics

ShapeOf = Callable[[Value], tuple[int, ...]]


@dataclass(frozen=True)
class Operation:
    """A dispatch or a call of NumPy."""

    level: int
    kernel: str
    variant: str
    fused: tuple[str, ...]
    """The primitives that it computes, views apart."""
    origins: tuple[str, ...]
    """The model's nodes that those came from."""
    results: tuple[str, ...]
    device: str = "cpu"
    statistics: Statistics | None = None


@dataclass(frozen=True)
class Stage:
    """The part of a call that one device runs without a pause."""

    device: str
    wave: int
    """Those of one wave run at once."""
    taken_bytes: int
    """From earlier stages."""
    report: "Report"


@dataclass(frozen=True)
class Report:
    operations: tuple[Operation, ...]
    weights: Mapping[int, int]
    """The bytes of each, by a number that tells it from the others."""
    barriers: int = 0
    arena_bytes: int = 0
    """Device memory for the tensors between kernels, reused by lifetime."""
    unplanned_bytes: int = 0
    """What those would take without reuse."""
    host_bytes: int = 0
    host_outputs: tuple[int, ...] = ()
    """The outputs that need no kernel: inputs, constants and sizes."""
    round_trips: int = 0
    """How often the host waits for data that decides what runs next."""
    stages: tuple[Stage, ...] = ()
    """Only where it has several devices."""

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())


def joined(segments: Sequence[Report]) -> Report:
    operations: list[Operation] = []
    for report in segments:
        start = operations[-1].level + 1 if operations else 0
        operations += (replace(x, level=start + x.level) for x in report.operations)
    return Report(
        tuple(operations),
        {key: size for report in segments for key, size in report.weights.items()},
        barriers=sum(report.barriers for report in segments),
        arena_bytes=max(report.arena_bytes for report in segments),
        unplanned_bytes=sum(report.unplanned_bytes for report in segments),
        host_bytes=max(report.host_bytes for report in segments),
        host_outputs=segments[-1].host_outputs,
        round_trips=len(segments) - 1,
        stages=tuple(_in_turn(segments)),
    )


def _in_turn(segments: Sequence[Report]) -> Iterator[Stage]:
    start = 0
    for report in segments:
        yield from (replace(stage, wave=start + stage.wave) for stage in report.stages)
        start += 1 + max((stage.wave for stage in report.stages), default=0)


def of_stages(stages: Sequence[Stage]) -> Report:
    reports = [stage.report for stage in stages]
    on_host = tuple(position for report in reports for position in report.host_outputs)
    return replace(joined(reports), host_outputs=on_host, round_trips=0, stages=tuple(stages))


def _computed(values: Sequence[Value]) -> list[Value]:
    shown = (p.Concat, p.Gather)
    work = [
        v for v in values if isinstance(v.primitive, shown) or not isinstance(v.primitive, p.View)
    ]
    return work or list(values[:1])


def operation_of(level: int, task: Task, shape_of: ShapeOf) -> Operation:
    kernel = task.call.program.kernel
    written = (task.call.buffers[slot] for slot in sorted(kernel.writes))
    keys = [task.step.buffers[slot] for slot in written if isinstance(slot, int)]
    work = _computed(task.step.nodes) if task.is_main else []
    return Operation(
        level,
        kernel.name,
        str(task.chosen.variant) if work else "",
        tuple(value.primitive.name for value in work),
        tuple(dict.fromkeys(value.origin for value in work)),
        tuple(f"{k.dtype}{list(shape_of(k.value))}" for k in keys if isinstance(k, StoredTensor)),
        statistics=task.call.program.statistics(),
    )


def report_plan(schedule: Schedule, shape_of: ShapeOf) -> Report:
    plan, arena, device = schedule.plan, schedule.arena, schedule.plan.device.info.id
    on_device = (n for n, ((place, _), _) in arena.spots.items() if place is Place.DEVICE)
    totals = {
        place: sum(n for (at, _), n in arena.blocks.items() if at is place) for place in Place
    }
    return Report(
        operations=tuple(
            replace(operation_of(number, work, shape_of), device=device)
            for number, level in enumerate(schedule.levels)
            for work in level
            if isinstance(work, Task)
        ),
        weights={hash((device, key)): size for key, size in plan.weight_bytes.items()},
        barriers=max(0, len(schedule.levels) - 1),
        arena_bytes=totals[Place.DEVICE],
        unplanned_bytes=sum(schedule.room[tensor] for tensor in on_device),
        host_bytes=totals[Place.HOST],
        host_outputs=tuple(i for i, tensor in enumerate(plan.results) if tensor is None),
    )


def report_numpy(outputs: Sequence[Value], shape_of: ShapeOf, weights: Mapping[int, int]) -> Report:
    work = _computed([value for value in nodes(outputs) if value.inputs and not value.folds])
    operations = (
        Operation(
            i, "numpy", "", (v.primitive.name,), (v.origin,), (f"{v.dtype}{list(shape_of(v))}",)
        )
        for i, v in enumerate(work)
    )
    return Report(tuple(operations), weights)
