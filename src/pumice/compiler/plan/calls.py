"""A template's kernels with their grids and their arguments, for one shape."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import Any, TypeVar

from pumice.compiler.lower.formulas import Flag, StoredTensor
from pumice.compiler.lower.lowering import Step
from pumice.compiler.plan.variants import Selection, Variant
from pumice.core import algebra, sizes
from pumice.core.algebra import Expr, Term
from pumice.core.errors import UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.costs import FEMTOSECOND
from pumice.kernels.formula import ScalarArgument
from pumice.kernels.template import PARTS_NAME, PASS_NAME, Scratch
from pumice.runtime.device import Dispatch, Program, Region

T = TypeVar("T")

_MOST_ROWS = 65535  # of a grid that is folded into two axes


@dataclass(frozen=True)
class Call:
    program: Program
    groups: int
    buffers: tuple[int | Scratch, ...]
    scalars: tuple[int | ScalarArgument, ...]
    scratch: dict[str, int]
    """The bytes of each scratch buffer that it writes."""
    seconds: float

    def resolve(self, slots: Sequence[T], old: Mapping[str, T], new: Mapping[str, T]) -> list[T]:
        """Its buffers, from its template's `slots` and the scratch that it reads and writes."""
        return [
            slots[key] if isinstance(key, int) else (new if key.writes else old)[key.name]
            for key in self.buffers
        ]


@dataclass(frozen=True)
class Chosen:
    """How a template runs for one shape."""

    variant: Hashable
    calls: tuple[Call, ...]
    work: int
    """The points of its domain."""
    awaited: Variant | None = None
    """The variant that should take its place, once that is compiled."""


def bytes_of(key: StoredTensor | Flag) -> Term:
    if isinstance(key, Flag):
        return 4
    return algebra.product(sizes.terms(key.value.shape)) * key.dtype.itemsize


def sized(step: Step, pick: Selection, bindings: Bindings, device: Features) -> Chosen:
    option, kernels, awaited = pick
    values, calls = {**bindings, PARTS_NAME: option.parts}, []
    size = partial(algebra.evaluate, values=values)
    extents = [size(extent) for extent in step.template.formula.extents]
    for times, run in groupby(kernels, lambda kernel: kernel[0].times):
        for number, (recipe, program) in product(range(times), run):
            values[PASS_NAME] = number
            written = (key for key in recipe.buffers if isinstance(key, Scratch))
            scratch = {key.name: size(key.bytes) for key in written if key.bytes is not None}
            if (groups := size(recipe.groups)) >= min(2**31, device.max_groups * _MOST_ROWS):
                origin = step.nodes[-1].origin
                raise UnsupportedError(f"{origin}: a GPU cannot start {groups:,} workgroups")
            scalars = tuple(
                size(key) % 2**32 if isinstance(key, Expr) else key for key in recipe.scalars
            )
            seconds = size(recipe.femtoseconds) * FEMTOSECOND
            calls.append(Call(program, groups, recipe.buffers, scalars, scratch, seconds))
    return Chosen(option.variant, tuple(calls), math.prod(extents), awaited)


def dispatch(step: Step, call: Call, regions: Sequence[Region]) -> Dispatch:
    scalars: Sequence[Any] = call.scalars
    if step.scalars:
        scalars = [
            step.scalars[x.position] if isinstance(x, ScalarArgument) else x for x in scalars
        ]
    return Dispatch(call.program, regions, scalars, call.groups, call.seconds)
