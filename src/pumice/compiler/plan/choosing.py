"""Chooses the kernels of a plan's templates for each shape."""

import functools
import inspect
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from traceback import walk_stack

from pumice.compiler.lower.lowering import Step
from pumice.compiler.options import Options
from pumice.compiler.plan.calls import Chosen, bytes_of, sized
from pumice.compiler.plan.tuning import SHORT_LIST, Winners, fastest
from pumice.compiler.plan.variants import Variants
from pumice.core import algebra
from pumice.core.algebra import Expr
from pumice.core.errors import CompileError, EmulationWarning, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.specialization import aligned, specialized, symbols
from pumice.kernels.template import Option, Template
from pumice.kernels.users import UserTemplate
from pumice.runtime.device import Device

_FAR = 2**31
_COUNT_LIMIT = 2**32 - 2**20
"""Kernels count in 32 bits, and their last threads a little further.

NVIDIA's driver miscompiles positions of 64 bits.
"""
_LONGEST_SUBSTITUTE = 0.02  # seconds. Longer work is done sooner by waiting for the right kernel.
_MUCH_EMULATED = 1 << 20  # points of one kernel's domain


class Chooser:
    def __init__(self, steps: Mapping[int, Step], device: Device, options: Options) -> None:
        self._steps, self._device, self._tunes = steps, device, options.tune
        self._variants, self._winners = Variants(device), Winners(device)
        self._fixed: dict[int, Chosen] = {}
        """The choices of the templates that no size changes."""
        self._first_sizes: Bindings | None = None
        self._last: tuple[Bindings | None, dict[int, Chosen]] = None, {}
        self.sizes_vary, self._has_speculated = options.general, False

    def choose(
        self, bindings: Bindings, largest: int, *, may_substitute: bool
    ) -> dict[int, Chosen]:
        """All start to compile before any is waited for."""
        if self._last[0] == bindings:  # a schedule that could not be resized asks again
            return self._last[1]
        is_large = largest >= _FAR
        fixed = {} if is_large else self._fixed
        while True:
            chosen = {
                key: fixed.get(key) or self._choose(step, bindings, is_large, may_substitute)
                for key, step in self._steps.items()
            }
            if self._variants.all_pass():
                break
        if self._first_sizes is None:
            self._first_sizes = bindings
            fixed.update((k, chosen[k]) for k, x in self._steps.items() if not symbols(x.template))
        self.sizes_vary |= bindings != self._first_sizes and not self._tunes
        if self.sizes_vary and not self._has_speculated:
            self._speculate()
        is_final = not any(x.awaited for x in chosen.values())
        self._last = (bindings if is_final else None, chosen)
        return chosen

    def _speculate(self) -> None:
        """Sizes do vary, so compile in the background all that any of them can need."""
        self._has_speculated = True
        for step in self._steps.values():
            if any(isinstance(extent, Expr) for extent in step.template.formula.extents):
                labels = step.template.variants(self._device.features)
                self._variants.speculate(step.template, labels)

    def _choose(
        self, step: Step, bindings: Bindings, is_large: bool, may_substitute: bool
    ) -> Chosen:
        features = self._device.features
        reach = max(algebra.evaluate(term, bindings) for term in step.template.formula.reach)
        if reach > _COUNT_LIMIT:
            raise UnsupportedError(
                f"{step.nodes[-1].origin}: a GPU kernel cannot count to {reach:,}; "
                f"the limit is {_COUNT_LIMIT:,}"
            )
        lengths = (algebra.evaluate(bytes_of(key), bindings) for key in step.buffers if is_large)
        if max(reach, 0, *lengths) < _FAR:
            chosen = self._calls(step, bindings, features, may_substitute)
            if chosen.awaited and chosen.calls[0].seconds > _LONGEST_SUBSTITUTE:
                chosen = self._calls(step, bindings, features, False)
            if all(n < _FAR for call in chosen.calls for n in call.scratch.values()):
                return chosen
        return self._calls(step, bindings, replace(features, far=True), False)

    def _calls(
        self, step: Step, bindings: Bindings, features: Features, may_substitute: bool
    ) -> Chosen:
        template, winners = step.template, self._winners
        can_tune = not (features.far or isinstance(template, UserTemplate))
        label = winners.find(template, bindings) if can_tune else None
        if label is not None or (can_tune and self._tunes):
            if tuned := self._tuned(step, bindings, label):
                return tuned
        elif can_tune:
            label = winners.nearest(template, bindings)
        template, sizes = aligned(template, bindings)
        options = _headed_by(label, template.options(features, sizes))
        return self._sized(step, template, options, sizes, features, may_substitute=may_substitute)

    def _tuned(self, step: Step, bindings: Bindings, label: str | None) -> Chosen | None:
        """The winner, compiled for these very sizes."""
        template, features = step.template, self._device.features
        exact = specialized(template, bindings)
        ways = {str(option): option for option in exact.options(features, {})}

        def prepare(template: Template, *options: Option) -> Chosen:
            return self._sized(step, template, options, bindings, features)

        if self._tunes and label not in ways and (len(ways) > 1 or symbols(template)):
            lengths = [algebra.evaluate(bytes_of(key), bindings) for key in step.buffers]
            names = [x for x in ways if not self._variants.has_failed(exact, ways[x], features)]
            short = {name: prepare(exact, ways[name]) for name in names[:SHORT_LIST]}
            usual = prepare(template, *template.options(features, bindings))
            short = {name: chosen for name, chosen in short.items() if _compiles(chosen)}
            if short and _compiles(usual):
                label = fastest(self._device, step, lengths, usual, short)
            if label:
                self._winners.add(template, bindings, label)
        return prepare(exact, *_headed_by(label, list(ways.values()))) if label in ways else None

    def _sized(
        self,
        step: Step,
        template: Template,
        options: Sequence[Option],
        sizes: Bindings,
        features: Features,
        *,
        may_substitute: bool = False,
    ) -> Chosen:
        try:
            pick = self._variants.pick(
                template, options, sizes, features, may_substitute=may_substitute
            )
        except UnsupportedError as error:
            origin = step.nodes[-1].origin
            raise UnsupportedError(f"{origin}: on {self._device.info.id}, {error}") from None
        chosen = sized(step, pick, sizes, features)
        if chosen.work >= _MUCH_EMULATED and any(x.emulates_float64 for x, _ in pick.kernels):
            _warn_of_emulation(self._device.info.id)
        return chosen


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
