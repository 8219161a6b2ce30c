"""Prints docs/walkthrough.md with fresh dumps in its `text` blocks. It needs no GPU."""

import os
import re
import tempfile
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

from pumice.codegen import spirv
from pumice.codegen.listing import listing
from pumice.compiler.lower.fusion import fuse
from pumice.compiler.options import Options
from pumice.compiler.pipeline import lowered
from pumice.compiler.plan.levels import Transfer
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule, choose
from pumice.core.dtypes import BFLOAT16
from pumice.core.features import Features, MatrixShape
from pumice.execution.trace.progress import Progress
from pumice.graph.rewrite import nodes
from pumice.runtime.architectures import FAMILIES
from pumice.runtime.device import Program
from pumice.runtime.discovery import CPU

PAGE = Path(__file__).parents[1] / "docs/walkthrough.md"
BATCHES, TAIL = (2, 256, 65536), 14


class PaperDevice:
    """Has an H100's features, and emits kernels for no driver."""

    info, target = CPU, "SPIR-V"
    features = Features(
        FAMILIES["Hopper"],
        max_threads=1024,
        max_groups=2**31 - 1,
        shared_bytes=48 << 10,
        argument_bytes=256,
        max_bindings=24,
        max_allocation=2**33,
        unified_memory=False,
        subgroup_size=32,
        subgroup_matrix=MatrixShape(16, 16, 16, 32),
        limb_dtype=BFLOAT16,
    )

    def __init__(self):
        self.kernels = []

    def compile(self, kernel, features):
        self.kernels.append(kernel)
        pipeline = SimpleNamespace(result=lambda: SimpleNamespace(statistics=None))
        return Program(kernel.signature, spirv.emit(kernel, features), pipeline, lambda: pipeline)


def traced(example):
    """The segment that the page's example runs."""
    exec(example, names := {})
    session, feed = names["session"], {"x": names["x"]}
    arrays, kind = session._take(feed, session._ports(feed))
    function = session._function(session._replicas[0], *kind)
    return function.last_segment(session._names, Progress(function.executor, arrays))


def record(item):
    values = ", ".join(f"{x.name}={getattr(item, x.name)}" for x in fields(item) if x.repr)
    return f"{type(item).__name__}({values})"


def graph(values, names):
    for value in values:
        operands = "".join(f" {names[x]}" for x in value.inputs)
        yield f"{names[value]}: {value.dtype}{list(value.shape)} = {value.primitive.name}{operands}"


def commands(schedule):
    value = schedule.capacities.add

    def where(tensor):
        spot = schedule.arena.spots.get(tensor)
        return f"t{tensor} ({spot[0][0].name.lower() if spot else 'weight'})"

    for number, level in enumerate(schedule.levels):
        for work in level:
            if isinstance(work, Transfer):
                yield f"level {number}: copy {where(work.source)} -> {where(work.target)}"
            else:
                call, tensors = work.call, ", ".join(map(where, work.tensors))
                name = call.program.kernel.name
                yield f"level {number}: dispatch {name}, {value(call.groups)} workgroups"
                yield f"         buffers: {tensors}"
                yield f"         arguments: {[*map(value, call.scalars)]}"


def dumps(bound):
    device, outputs = PaperDevice(), bound.segment.outputs
    names = {value: f"%{i}" for i, value in enumerate(nodes(outputs))}
    yield graph(names, names)

    for group in fuse(outputs, device.features, Options()):
        members = " ".join(names[x] for x in group.members)
        yield [f"anchor: {names[group.anchor]}", f"members: {members}"]

    plan = Plan(lowered(outputs, device.features, Options(), {}), device, Options())
    (template,) = (step.template for step in plan.steps)
    yield [
        f"{type(template).__name__} over [{', '.join(map(str, template.formula.extents))}]",
        *(f"{i}: {record(step)}" for i, step in enumerate(template.formula.steps)),
        f"left: {template.left}, right: {template.right}",
        *(f"epilogue: {record(write)}" for write in template.epilogue),
    ]

    options = (template.options(device.features, dict.fromkeys(bound.bindings, n)) for n in BATCHES)
    yield (f"batch {n:,}: {best}" for n, (best, *_) in zip(BATCHES, options, strict=True))

    schedule = Schedule(plan, bound.bindings, choose(plan, bound.bindings), Residence())
    title, *lines = listing(device.kernels[0], device.features, "ir").splitlines()
    yield [title, f"  ... {len(lines) - TAIL} more lines ...", *lines[-TAIL:]]
    yield commands(schedule)


def main():
    page = PAGE.read_text("utf-8")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PUMICE_CACHE_DIR=cache, PUMICE_DEVICE="cpu")
        blocks = dumps(traced(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]))

        def fresh(_):
            return "\n".join(["```text", *next(blocks), "```"])

        print(re.sub(r"```text\n.*?```", fresh, page, flags=re.DOTALL), end="")


if __name__ == "__main__":
    main()
