"""Chooses the kernels of a plan's templates for each bucket of sizes.

A size is rounded up to three significant bits first. So the choice is seldom made again, a round
size loses nothing, and a shape gets the same kernels whatever came before it.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from typing import NamedTuple

from pumice.compiler.lower.lowering import Step
from pumice.compiler.options import Options
from pumice.compiler.plan.calls import Chosen, bytes_of, calls_of
from pumice.compiler.plan.tuning import SHORT_LIST, Winners, fastest
from pumice.compiler.plan.variants import Variants
from pumice.core import algebra, pacing
from pumice.core.algebra import Expr, Term
from pumice.core.errors import CompileError, EmulationWarning, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings
from pumice.kernels.costs import FEMTOSECOND
from pumice.kernels.specialization import LEAST_ALIGNED, aligned, may_align, specialized, symbols
from pumice.kernels.template import Option, Template
from pumice.kernels.users import UserTemplate
from pumice.runtime.device import Device

FAR = 2**31
"""The bytes, or the count, from which a kernel needs wide indices."""
_SIGNIFICANT_BITS = 3
_FURTHEST = 32  # how many times larger a size may be expected to get
_COUNT_LIMIT = 2**32 - 2**20
"""Kernels count in 32 bits, and their last threads a little further.

NVIDIA's driver miscompiles positions of 64 bits.
"""
_LONGEST_SUBSTITUTE = 0.02 / FEMTOSECOND  # longer work is done sooner by waiting for its kernel
_MUCH_EMULATED = 1 << 20  # points of one kernel's domain


class _Sizes(NamedTuple):
    exact: Bindings
    ceiling: Bindings


Choices = dict[int, Chosen]
"""By the id of each template."""


def _rounded_up(size: int) -> int:
    unit = 1 << max(size.bit_length() - _SIGNIFICANT_BITS, 0)
    return -(-size // unit) * unit


class Chooser:
    def __init__(
        self, steps: Mapping[int, Step], device: Device, options: Options, *, is_open: bool
    ) -> None:
        """`is_open` tells whether its plan can have an open recording."""
        self._is_open = is_open
        self._steps, self._device, self._tunes = steps, device, options.tune
        self._variants, self._winners = Variants(device), Winners(device)
        self._made: dict[Hashable, Chosen] = {}
        self._fixed: Choices = {}
        """Those of the templates that no size changes."""
        self._first_sizes: Bindings | None = None
        self._expects_more, self._has_speculated = options.general, False
        self.has_varied = False
        """Whether it has seen more than one shape."""

        templates = [step.template for step in steps.values()]
        extents = {extent for template in templates for extent in template.formula.extents}
        self._deciding = frozenset[str]().union(*map(algebra.names, extents))
        self._rounded = self._deciding.difference(*map(algebra.shrinking, extents))
        self._is_exact = options.tune or any(map(self._winners.knows, templates))
        self.limits: dict[Term, int] = {}
        """A bucket's choices hold for those of its sizes that keep each term below its limit."""
        for template in templates:
            self.limits |= {x: FAR for x in template.formula.reach if x not in self.limits}
            if may_align(template):
                self.limits[algebra.product(template.formula.extents)] = LEAST_ALIGNED
        self.limits = {term: n for term, n in self.limits.items() if isinstance(term, Expr)}

    def bucket(self, bindings: Bindings) -> Hashable:
        if self._is_exact:
            return tuple(bindings.values())
        rounded = self._rounded
        return tuple(
            [_rounded_up(bindings[x]) if x in rounded else bindings[x] for x in self._deciding]
        )

    def ceiling(self, bindings: Bindings) -> Bindings:
        """The largest sizes of their bucket."""
        return {**bindings, **{name: _rounded_up(bindings[name]) for name in self._rounded}}

    def ahead(self, bindings: Bindings) -> Iterator[Bindings]:
        """The largest sizes of each bucket that it meets if sizes go on changing as they have."""
        first = self._first_sizes or bindings
        changes = {name: size - first[name] for name, size in bindings.items()}
        lead = max(sorted(self._deciding), key=lambda name: abs(changes[name]), default=None)
        if self._is_exact or lead is None or not changes[lead]:
            return
        rates = {name: Fraction(change, changes[lead]) for name, change in changes.items()}
        growing = [name for name in self._deciding if changes[name]]
        if not all(name in self._rounded and rates[name] > 0 for name in growing):
            return

        def at(size: int) -> Bindings:
            return {
                x: n + math.floor(rates[x] * (size - bindings[lead])) for x, n in bindings.items()
            }

        size = max(LEAST_SYMBOLIC, min(first[lead], bindings[lead]) // 2)
        while size <= _FURTHEST * max(first[lead], bindings[lead]):
            ceiling = self.ceiling(sizes := at(size))
            size += min((ceiling[name] - sizes[name]) // rates[name] for name in growing)
            sizes = at(size)
            if any(algebra.evaluate(term, sizes) >= n for term, n in self.limits.items()):
                return
            if all(n >= LEAST_SYMBOLIC or n == bindings[name] for name, n in sizes.items()):
                yield sizes
            size += 1

    def choose(self, bindings: Bindings, largest: int, *, may_substitute: bool) -> Choices:
        """`largest` is the size of the largest tensor, in bytes.

        All kernels start to compile before any is waited for.
        """
        is_large = largest >= FAR
        fixed, sizes = {} if is_large else self._fixed, _Sizes(bindings, self.ceiling(bindings))
        while True:
            chosen = {
                key: fixed.get(key) or self._choose(step, sizes, is_large, may_substitute)
                for key, step in self._steps.items()
            }
            if self._variants.all_pass():
                break
        if self._first_sizes is None:
            self._first_sizes = bindings
            fixed.update((k, chosen[k]) for k, x in self._steps.items() if not symbols(x.template))
        varies = bindings != self._first_sizes and not self._tunes
        if (varies or self._expects_more) and not self._has_speculated:
            self._speculate()
        if varies and not self.has_varied and self._is_open:
            self._variants.prepare_indirect()
        self.has_varied |= varies
        return chosen

    def _speculate(self) -> None:
        """Sizes do vary, so compile in the background all that any of them can need."""
        self._has_speculated = True
        for step in self._steps.values():
            if any(isinstance(extent, Expr) for extent in step.template.formula.extents):
                labels = step.template.variants(self._device.features)
                self._variants.speculate(step.template, labels)

    def _choose(self, step: Step, sizes: _Sizes, is_large: bool, may_substitute: bool) -> Chosen:
        features, value = self._device.features, partial(algebra.evaluate, values=sizes.exact)
        if (reach := max(map(value, step.template.formula.reach))) > _COUNT_LIMIT:
            raise UnsupportedError(
                f"{step.nodes[-1].origin}: a GPU kernel cannot count to {reach:,}; "
                f"the limit is {_COUNT_LIMIT:,}"
            )
        lengths = (value(bytes_of(key)) for key in step.buffers if is_large)
        if max(reach, 0, *lengths) < FAR:
            chosen = self._calls(step, sizes, features, may_substitute)
            if chosen.awaited and value(chosen.calls[0].femtoseconds) > _LONGEST_SUBSTITUTE:
                chosen = self._calls(step, sizes, features, False)
            if all(value(n) < FAR for call in chosen.calls for n in call.scratch.values()):
                return chosen
        return self._calls(step, sizes, replace(features, far=True), False)

    def _calls(self, step: Step, sizes: _Sizes, features: Features, may_substitute: bool) -> Chosen:
        template, winners, (bindings, ceiling) = step.template, self._winners, sizes
        can_tune = self._is_exact and not (features.far or isinstance(template, UserTemplate))
        label = winners.find(template, bindings) if can_tune else None
        if label is not None or (can_tune and self._tunes):
            if tuned := self._tuned(step, bindings, label):
                return tuned
        elif can_tune:
            label = winners.nearest(template, bindings)
        template, counts = aligned(template, bindings)
        ceiling = {**ceiling, **{x: algebra.evaluate(n, ceiling) for x, n in counts.items()}}
        options = _headed_by(label, template.options(features, ceiling))
        return self._made_of(step, template, options, bindings, features, counts, may_substitute)

    def _tuned(self, step: Step, bindings: Bindings, label: str | None) -> Chosen | None:
        """The winner, compiled for these very sizes."""
        template, features = step.template, self._device.features
        exact = specialized(template, bindings)
        ways = {str(option): option for option in exact.options(features, {})}

        def prepare(template: Template, *options: Option) -> Chosen:
            return self._made_of(step, template, options, bindings, features, {}, False)

        if self._tunes and label not in ways and (len(ways) > 1 or symbols(template)):
            names = [x for x in ways if not self._variants.has_failed(exact, ways[x], features)]
            short = {name: prepare(exact, ways[name]) for name in names[:SHORT_LIST]}
            usual = prepare(template, *template.options(features, bindings))
            short = {name: chosen for name, chosen in short.items() if _compiles(chosen)}
            if short and _compiles(usual):
                label = fastest(self._device, step, bindings, usual, short)
            if label:
                self._winners.add(template, bindings, label)
        return prepare(exact, *_headed_by(label, list(ways.values()))) if label in ways else None

    def _made_of(
        self,
        step: Step,
        template: Template,
        options: Sequence[Option],
        bindings: Bindings,
        features: Features,
        counts: Mapping[str, Term],
        may_substitute: bool,
    ) -> Chosen:
        """An equal choice is the same object."""
        try:
            pick = self._variants.pick(
                template, options, bindings, features, may_substitute=may_substitute
            )
        except UnsupportedError as error:
            origin = step.nodes[-1].origin
            raise UnsupportedError(f"{origin}: on {self._device.info.id}, {error}") from None
        if any(x.emulates_float64 for x, _ in pick.kernels) and not pacing.in_background():
            extents = (algebra.evaluate(x, bindings) for x in step.template.formula.extents)
            if math.prod(extents) >= _MUCH_EMULATED:
                _warn_of_emulation(self._device.info.id)
        key = (id(pick.kernels), pick.option, pick.awaited)
        return self._made.get(key) or self._made.setdefault(key, calls_of(pick, counts))


def _headed_by(label: str | None, options: Sequence[Option]) -> Sequence[Option]:
    """A winner at nearby sizes goes first, in whatever parts suit these."""
    if label is None:
        return options
    return sorted(options, key=lambda x: (str(x) != label, not label.startswith(f"{x.variant} in")))


def _compiles(chosen: Chosen) -> bool:
    with suppress(CompileError):
        for call in chosen.calls:
            call.program.statistics()
        return True
    return False


@functools.cache
def _warn_of_emulation(device: str) -> None:
    """Once for each device, at the line of the program that led here."""
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    )
    warnings.warn(
        f"{device} has no float64, so Pumice emulates it, which is exact but slow. Where "
        "float32 will do, call `xp.set_default_float(xp.float32)`, or cast the data.",
        EmulationWarning,
        stacklevel=1 + len(list(takewhile(lambda name: name.startswith("pumice."), modules))),
    )
