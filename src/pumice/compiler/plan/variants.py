"""The compiled variants of a plan's templates, and which of them serves a shape.

That is the first option that the driver compiles without spilling. While it is compiled in the
background, one that is at hand may substitute for it, but only one that gives the same bits.
"""

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pumice.compiler.plan.programs import Kernels, compiled
from pumice.core.errors import CompileError, Error
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.template import Option, Template
from pumice.runtime import background, indirection
from pumice.runtime.device import Device

_MOST_TRIED = 5  # where so many variants spill, the fault is in the work that they share


@dataclass(eq=False)
class Variant:
    template: Template
    label: Hashable
    features: Features
    kernels: Kernels | None = None
    spills: float | None = None
    """None until the driver is done. It is 0 if they are tolerable, and infinite if it failed."""
    is_urgent: bool = False
    """Whether it is at the head of the background's queue, while another runs in its place."""


class Selection(NamedTuple):
    option: Option
    kernels: Kernels
    awaited: Variant | None = None
    """The better one that it substitutes for."""


class Variants:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._known: dict[Hashable, Variant] = {}
        self._started: dict[Variant, bool] = {}
        """For each, whether it is being tried again since all have failed."""

    def _find(self, template: Template, label: Hashable, features: Features) -> Variant:
        key = (template, label, features.far)
        return self._known.get(key) or self._known.setdefault(
            key, Variant(template, label, features)
        )

    def pick(
        self,
        template: Template,
        options: Sequence[Option],
        sizes: Bindings,
        features: Features,
        *,
        may_substitute: bool = False,
    ) -> Selection:
        """It starts what needs compiling. The pick holds only if `all_pass` then says so."""
        option, best = options[0], self._find(template, options[0].variant, features)
        if best.spills == 0 and best.kernels is not None:
            return Selection(option, best.kernels)
        own = _rounding(template, option, sizes)
        alike = [x for x in options if _rounding(template, x, sizes) == own]
        ranked = dict[Variant, Option]()
        for other in (*alike, *options):
            ranked.setdefault(self._find(template, other.variant, features), other)
        verdicts = {variant: variant.spills for variant in ranked}
        tried = [variant for variant in ranked if verdicts[variant] != math.inf][:_MOST_TRIED]
        best = min(tried, key=lambda variant: verdicts[variant] or 0, default=best)
        for other in alike if may_substitute and verdicts[best] is None else ():
            ready = self._find(template, other.variant, features)
            if ready.spills == 0 and ready.kernels is not None:
                self._queue(best, urgent=True)
                return Selection(other, ready.kernels, best)
        if verdicts[best] in (None, math.inf):
            self._started[best] = verdicts[best] is not None
        return Selection(ranked[best], _kernels(self._device, best))

    def has_failed(self, template: Template, option: Option, features: Features) -> bool:
        return self._find(template, option.variant, features).spills == math.inf

    def all_pass(self) -> bool:
        """Wait for the kernels of the last picks. It raises if one fails with none to follow it."""
        started, self._started = self._started, {}
        for variant, is_last in started.items():
            with suppress(*() if is_last else (CompileError,)):
                _judge(self._device, variant)
        return not any(variant.spills for variant in started)

    def speculate(self, template: Template, labels: Iterable[Hashable]) -> None:
        for label in labels:
            self._queue(self._find(template, label, self._device.features))

    def prepare_indirect(self) -> None:
        """For all that have been picked or speculated on."""
        for variant in self._known.values():
            background.add(partial(_prepare_indirect, weakref.ref(variant)))

    def _queue(self, variant: Variant, *, urgent: bool = False) -> None:
        if variant.spills is None and not variant.is_urgent:
            variant.is_urgent = urgent
            background.add(partial(_prepare, self._device, weakref.ref(variant)), urgent=urgent)


def _rounding(template: Template, option: Option, sizes: Bindings) -> Hashable:
    """Equal for options that give the same bits."""
    return (
        template.rounding(option, sizes)
        if isinstance(template, MatmulTemplate | FlashAttentionTemplate)
        else option
    )


def _kernels(device: Device, variant: Variant) -> Kernels:
    if variant.kernels is None:
        variant.kernels = compiled(device, variant.features, variant.template, variant.label)
    return variant.kernels


def _judge(device: Device, variant: Variant) -> None:
    try:
        found = [program.statistics() for _, program in _kernels(device, variant)]
    except CompileError:
        variant.spills = math.inf
        raise
    most = max((statistics.spills for statistics in found if statistics), default=0)
    features, kernels = variant.features, _kernels(device, variant)
    # Beside the work of emulated float64, spills cost nothing.
    is_emulated = any(recipe.emulates_float64 for recipe, _ in kernels)
    variant.spills = most if most > features.performance.spills and not is_emulated else 0


def _prepare(device: Device, reference: weakref.ref[Variant]) -> None:
    """A job keeps no plan alive. An error shows when a call needs the variant."""
    if (variant := reference()) and variant.spills is None:
        try:
            with suppress(Error):
                _judge(device, variant)
        finally:
            variant.is_urgent = False


def _prepare_indirect(reference: weakref.ref[Variant]) -> None:
    if (variant := reference()) and variant.kernels and variant.spills == 0:
        indirection.prepare([program for _, program in variant.kernels], variant.features)
