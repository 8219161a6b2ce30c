"""A template's kernels, with their grids and their arguments as terms over the sizes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from typing import TypeVar

from pumice.compiler.lower.formulas import Flag, StoredTensor
from pumice.compiler.lower.lowering import Step
from pumice.compiler.plan.variants import Selection, Variant
from pumice.core import algebra, sizes
from pumice.core.algebra import Expr, Remainder, Term
from pumice.core.sizes import Bindings
from pumice.kernels.costs import FEMTOSECOND
from pumice.kernels.formula import ScalarArgument
from pumice.kernels.template import PARTS_NAME, PASS_NAME, Scratch
from pumice.runtime.device import Dispatch, Program, Region

T = TypeVar("T")

_WORD = 2**32


@dataclass(frozen=True, eq=False)
class Call:
    program: Program
    groups: Term
    buffers: tuple[int | Scratch, ...]
    scalars: tuple[Term | ScalarArgument, ...]
    scratch: dict[str, Term]
    """The bytes of each scratch buffer that it writes."""
    femtoseconds: Term

    def seconds(self, bindings: Bindings) -> float:
        """At the device's peak rates."""
        return algebra.evaluate(self.femtoseconds, bindings) * FEMTOSECOND

    def resolve(self, slots: Sequence[T], old: Mapping[str, T], new: Mapping[str, T]) -> list[T]:
        """Its buffers, from its template's `slots` and the scratch that it reads and writes."""
        return [
            slots[key] if isinstance(key, int) else (new if key.writes else old)[key.name]
            for key in self.buffers
        ]


@dataclass(frozen=True, eq=False)
class Chosen:
    """How a template runs for a bucket of sizes."""

    variant: Hashable
    calls: tuple[Call, ...]
    awaited: Variant | None = None
    """The variant that should take its place, once that is compiled."""


def bytes_of(key: StoredTensor | Flag) -> Term:
    if isinstance(key, Flag):
        return 4
    return algebra.product(sizes.terms(key.value.shape)) * key.dtype.itemsize


def calls_of(pick: Selection, counts: Mapping[str, Term]) -> Chosen:
    """`counts` has the sizes that `aligned` has introduced."""
    option, kernels, awaited = pick
    calls = []
    for times, run in groupby(kernels, lambda kernel: kernel[0].times):
        for number, (recipe, program) in product(range(times), run):
            values: dict[str | int, Term] = {PARTS_NAME: option.parts, PASS_NAME: number}
            values.update(counts.items())
            bind = partial(_bound, values)
            written = (key for key in recipe.buffers if isinstance(key, Scratch))
            scratch = {key.name: bind(key.bytes) for key in written if key.bytes is not None}
            scalars = tuple(_word(bind(x)) if isinstance(x, Expr) else x for x in recipe.scalars)
            groups, cost = bind(recipe.groups), bind(recipe.femtoseconds)
            calls.append(Call(program, groups, recipe.buffers, scalars, scratch, cost))
    return Chosen(option.variant, tuple(calls), awaited)


def _bound(values: Mapping[str | int, Term], term: Term) -> Term:
    return term if algebra.names(term).isdisjoint(values) else algebra.binder(values)(term)


def _word(term: Term) -> Term:
    return term % _WORD if isinstance(term, int) else algebra.of(Remainder(term, _WORD))


def dispatch(
    step: Step, call: Call, regions: Sequence[Region], value: Callable[[Term], int], seconds: float
) -> Dispatch:
    scalars = [
        step.scalars[x.position] if isinstance(x, ScalarArgument) else value(x)
        for x in call.scalars
    ]
    return Dispatch(call.program, regions, scalars, value(call.groups), seconds)
