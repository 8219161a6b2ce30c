"""Turns a graph into kernels' templates: the passes, fusion and lowering, in their order."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pumice.compiler.lower.aliasing import Aliases, alias
from pumice.compiler.lower.formulas import StoredTensor
from pumice.compiler.lower.fusion import fuse
from pumice.compiler.lower.lowering import Loop, Step, lower
from pumice.compiler.lower.nodes import base, is_stored
from pumice.compiler.lower.storage import Storage
from pumice.compiler.lower.strips import interleave_blocks
from pumice.compiler.options import Options
from pumice.compiler.passes.attention.fusing import fuse_attention
from pumice.compiler.passes.expansions import expand
from pumice.compiler.passes.integers import multiply_bytes
from pumice.compiler.passes.layout import sink_permutations
from pumice.compiler.passes.matvecs import find_matvecs
from pumice.compiler.passes.patterns import fold_channel_scales
from pumice.compiler.passes.reductions import fuse_variances, split_reductions
from pumice.compiler.passes.siblings import merge_siblings
from pumice.core.features import Features
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply


class Lowered(NamedTuple):
    """It is plain data, and holds for every shape that passes the guards of its trace."""

    outputs: list[Value]
    steps: list[Step | Loop]
    aliases: Aliases
    extensions: frozenset[StoredTensor]
    bodies: dict[Loop, "Lowered"]


def stays_on_host(output: Value) -> bool:
    """Whether an output needs no kernel: it is an input, a constant, a shape, or empty."""
    output = base(output)
    plain = is_stored(output) or output.folds or isinstance(output.primitive, p.Sizes)
    return plain or output.is_empty


def _replaced(
    steps: Sequence[Step | Loop], outputs: Sequence[Value], updates: Mapping[int, int]
) -> dict[Value, Value]:
    read = (key.value for step in steps for key in step.buffers if isinstance(key, StoredTensor))
    inputs = (
        {x.primitive.position: x for x in read if isinstance(x.primitive, p.Input)}
        if updates
        else {}
    )
    return {base(outputs[new]): inputs[old] for new, old in updates.items() if old in inputs}


def lowered(
    outputs: Sequence[Value],
    device: Features,
    options: Options,
    updates: Mapping[int, int],
    *,
    all_on_device: bool = False,
) -> Lowered:
    """`updates` has the position of the input that each of some outputs replaces."""
    if options.optimize:
        narrows = options.precision == "half"
        outputs = fuse_attention(outputs, device)
        outputs = sink_permutations(fuse_variances(outputs))
        outputs = multiply_bytes(outputs, device, is_exact=options.precision == "exact")
        outputs = find_matvecs(outputs, device, narrows=narrows)
        outputs = fold_channel_scales(split_reductions(outputs))
        outputs = merge_siblings(outputs, narrows=narrows)
        outputs = interleave_blocks(outputs, device.lanes) if device.lanes else outputs
    outputs = expand(outputs, device)
    if all_on_device:
        outputs = [apply(p.OptimizationBarrier(), x) if stays_on_host(x) else x for x in outputs]
    computed = [output for output in outputs if not stays_on_host(output)]
    groups = fuse(computed, device, options)
    steps = lower(groups, computed, Storage(groups, computed, options), device.lanes)
    steps, aliases, extensions = alias(
        steps, set(map(base, outputs)), _replaced(steps, outputs, updates)
    )
    loops = (step for step in steps if isinstance(step, Loop))
    bodies = {x: lowered(x.repeat.results, device, options, {}, all_on_device=True) for x in loops}
    return Lowered(list(outputs), steps, aliases, extensions, bodies)
