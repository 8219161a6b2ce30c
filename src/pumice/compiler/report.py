"""What a call does: its kernels, what was fused into each, its barriers and its memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pumice.compiler.formulas import Tensor
from pumice.compiler.rewrite import nodes
from pumice.compiler.schedule import Schedule, Task
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.runtime.device import Place

ShapeOf = Callable[[Value], tuple[int, ...]]


@dataclass(frozen=True)
class Operation:
    """A dispatch or, on `cpu`, a call of NumPy."""

    level: int
    kernel: str
    variant: str
    fused: tuple[str, ...]
    """The primitives that it computes, views apart."""
    origins: tuple[str, ...]
    """The model's nodes that those came from."""
    results: tuple[str, ...]


@dataclass(frozen=True)
class Report:
    operations: tuple[Operation, ...]
    weight_bytes: int
    barriers: int = 0
    arena_bytes: int = 0
    """Device memory for the tensors between kernels, reused by lifetime."""
    unplanned_bytes: int = 0
    """What those would take without reuse."""
    host_bytes: int = 0
    host_outputs: tuple[int, ...] = ()
    """The outputs that need no kernel: inputs, constants and sizes."""


def _computed(values: Sequence[Value]) -> list[Value]:
    shown = (p.Concat, p.Gather)
    work = [
        v for v in values if isinstance(v.primitive, shown) or not isinstance(v.primitive, p.View)
    ]
    return work or list(values[:1])


def _operation(level: int, task: Task, schedule: Schedule, shape_of: ShapeOf) -> Operation:
    kernel, tensors = task.call.program.kernel, schedule.plan.tensors
    written = (task.tensors[slot] for slot in sorted(kernel.writes))
    keys = [tensors[number] for number in written if number < len(tensors)]
    work = _computed(task.step.nodes) if task.call is task.chosen.calls[0] else []
    return Operation(
        level,
        kernel.name,
        str(task.chosen.variant) if work else "",
        tuple(value.primitive.name for value in work),
        tuple(dict.fromkeys(value.origin for value in work)),
        tuple(f"{k.dtype}{list(shape_of(k.value))}" for k in keys if isinstance(k, Tensor)),
    )


def report_gpu(schedule: Schedule, shape_of: ShapeOf) -> Report:
    plan, arena = schedule.plan, schedule.arena
    on_device = (n for n, ((place, _), _) in arena.spots.items() if place is Place.DEVICE)
    totals = {
        place: sum(n for (at, _), n in arena.blocks.items() if at is place) for place in Place
    }
    return Report(
        operations=tuple(
            _operation(number, work, schedule, shape_of)
            for number, level in enumerate(schedule.levels)
            for work in level
            if isinstance(work, Task)
        ),
        weight_bytes=sum(buffer.size for buffer in plan.constants.values()),
        barriers=max(0, len(schedule.levels) - 1),
        arena_bytes=totals[Place.DEVICE],
        unplanned_bytes=sum(schedule.lengths[tensor] for tensor in on_device),
        host_bytes=totals[Place.HOST],
        host_outputs=tuple(i for i, tensor in enumerate(plan.results) if tensor is None),
    )


def report_cpu(outputs: Sequence[Value], shape_of: ShapeOf, weight_bytes: int) -> Report:
    work = _computed([value for value in nodes(outputs) if value.inputs and not value.folds])
    operations = (
        Operation(
            i, "numpy", "", (v.primitive.name,), (v.origin,), (f"{v.dtype}{list(shape_of(v))}",)
        )
        for i, v in enumerate(work)
    )
    return Report(tuple(operations), weight_bytes)
