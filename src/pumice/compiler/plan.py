"""A graph compiled for a GPU. It holds for every shape that passes the guards of its trace."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import cast

from pumice.compiler.attention import fuse_attention
from pumice.compiler.calls import Chosen, sized
from pumice.compiler.expansions import expand
from pumice.compiler.formulas import Flag, Tensor
from pumice.compiler.fusion import base, fuse, is_stored
from pumice.compiler.layout import sink_permutations
from pumice.compiler.lowering import Loop, Step, lower
from pumice.compiler.options import Options
from pumice.compiler.patterns import fold_channel_scales
from pumice.compiler.programs import Kernels, compiled
from pumice.compiler.siblings import merge_siblings
from pumice.compiler.storage import Storage
from pumice.compiler.tuning import SHORT_LIST, Winners, fastest
from pumice.core import algebra, sizes
from pumice.core.algebra import Expr, Term
from pumice.core.errors import TooLargeError, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.core.text import format_bytes
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.kernels.baking import aligned, baked, symbols
from pumice.kernels.template import Option, Template
from pumice.kernels.users import UserTemplate
from pumice.runtime.device import Buffer, Device

_FAR, _MOST_ELEMENTS = 2**31, 2**32
_COUNT_LIMIT = 2**32 - 2**20
"""Kernels count in 32 bits, and their last threads a little further.

NVIDIA's driver miscompiles positions of 64 bits.
"""


def stays_on_host(output: Value) -> bool:
    """Whether an output needs no kernel: it is an input, a constant, a shape, or empty."""
    output = base(output)
    plain = is_stored(output) or output.folds or isinstance(output.primitive, p.Sizes)
    return plain or output.is_empty


class Plan:
    """Tensors are known by their numbers, which index `tensors` and `lengths`."""

    def __init__(
        self,
        outputs: Sequence[Value],
        device: Device,
        options: Options,
        *,
        all_on_device: bool = False,
    ) -> None:
        self.device = device
        if options.optimize:
            outputs = sink_permutations(fuse_attention(outputs, device.features))
            outputs = fold_channel_scales(outputs)
            outputs = merge_siblings(outputs, narrows=options.precision == "half")
        outputs = expand(outputs)
        if all_on_device:
            outputs = [apply(p.Keep(), x) if stays_on_host(x) else x for x in outputs]
        self.outputs = outputs
        computed = [output for output in outputs if not stays_on_host(output)]
        groups = fuse(computed, device.features, options)
        self.steps = lower(groups, computed, Storage(groups, computed, options, device.features))

        numbers: dict[Tensor | Flag, int] = {}
        self.slots = [[numbers.setdefault(k, len(numbers)) for k in s.buffers] for s in self.steps]
        self.tensors = list(numbers)
        self.lengths = [_length(key) for key in numbers]
        self._distinct: dict[Term, int] = {}
        self._length_numbers = [
            self._distinct.setdefault(n, len(self._distinct)) for n in self.lengths
        ]
        stored = {key.value: number for key, number in numbers.items() if isinstance(key, Tensor)}
        self.results = [None if stays_on_host(v) else stored[base(v)] for v in outputs]
        self.has_distinct_results = len(set(self.results) - {None}) == len(outputs)
        self.inputs = {
            value.primitive.position: number
            for value, number in stored.items()
            if isinstance(value.primitive, p.Input)
        }
        self.flags = {n: key.indexing for key, n in numbers.items() if isinstance(key, Flag)}
        self.templates = {id(s.template): s for s in self.steps if isinstance(s, Step)}
        self.bodies = {
            step: Plan(step.repeat.results, device, options, all_on_device=True)
            for step in self.steps
            if isinstance(step, Loop)
        }
        self.constants = {
            n: key for key, n in numbers.items() if isinstance(key, Tensor) and key.value.folds
        }
        self.weight_bytes = {key: cast(int, self.lengths[n]) for n, key in self.constants.items()}
        """Those of its loops' bodies too."""
        for body in self.bodies.values():
            self.weight_bytes |= body.weight_bytes
        self.buffers: dict[Tensor, Buffer] = {}
        self._is_tuning, self._winners = options.tune, Winners(device)
        self._is_eager = options.general
        self._programs: dict[Hashable, Kernels] = {}
        self._fixed: dict[int, Chosen] = {}
        """The choices of the templates that no size changes."""
        self._first_sizes: Bindings | None = None
        self.is_general = False

    @property
    def is_loaded(self) -> bool:
        return len(self.buffers) == len(self.weight_bytes)

    def choose(self, bindings: Bindings, largest: int) -> dict[int, Chosen]:
        """The kernels for these sizes, by the id of each template. They may still be compiling.

        `largest` is the size of the largest tensor, in bytes.
        """
        chosen = self._choose_all(bindings, largest >= _FAR)
        if self._first_sizes is None:
            self._first_sizes = bindings
        varies = self._is_eager or bindings != self._first_sizes
        if varies and not (self.is_general or self._is_tuning):
            self._generalise()
        return chosen

    def _choose_all(self, bindings: Bindings, is_large: bool) -> dict[int, Chosen]:
        chosen = {} if is_large else dict(self._fixed)
        for key, step in self.templates.items():
            if key not in chosen:
                chosen[key] = self._choose(step, bindings, is_large)
                if self._first_sizes is None and not is_large and not symbols(step.template):
                    self._fixed[key] = chosen[key]
        return chosen

    def _generalise(self) -> None:
        """Sizes do vary, so compile now all that any of them can need."""
        for step in self.templates.values():
            if any(isinstance(extent, Expr) for extent in step.template.formula.extents):
                for variant in step.template.variants(self.device.features):
                    self._compile(step, step.template, variant, self.device.features)
        for launches in self._programs.values():
            for _, program in launches:
                program.pipeline.result()
        self.is_general = True

    def _compile(
        self, step: Step, template: Template, variant: Hashable, features: Features
    ) -> Kernels:
        key = (template, variant, features.far)
        if (kernels := self._programs.get(key)) is None:
            try:
                kernels = self._programs[key] = compiled(self.device, features, template, variant)
            except UnsupportedError as error:
                origin = step.nodes[-1].origin
                raise UnsupportedError(f"{origin}: on {self.device.info.id}, {error}") from None
        return kernels

    def _choose(self, step: Step, bindings: Bindings, is_large: bool) -> Chosen:
        features = self.device.features
        reach = max(algebra.evaluate(term, bindings) for term in step.template.formula.reach)
        if reach > _COUNT_LIMIT:
            raise UnsupportedError(
                f"{step.nodes[-1].origin}: a GPU kernel cannot count to {reach:,}; "
                f"the limit is {_COUNT_LIMIT:,}"
            )
        lengths = (algebra.evaluate(_length(key), bindings) for key in step.buffers if is_large)
        if max(reach, 0, *lengths) < _FAR:
            chosen = self._calls(step, bindings, features)
            if all(n < _FAR for call in chosen.calls for n in call.scratch.values()):
                return chosen
        return self._calls(step, bindings, replace(features, far=True))

    def _calls(self, step: Step, bindings: Bindings, features: Features) -> Chosen:
        template, winners = step.template, self._winners

        def prepare(template: Template, option: Option, sizes: Bindings = bindings) -> Chosen:
            kernels = self._compile(step, template, option.variant, features)
            return sized(step, option, kernels, sizes, features)

        is_fixed = features.far or isinstance(template, UserTemplate)
        label = None if is_fixed else winners.find(template, bindings)
        if label is None and (is_fixed or not self._is_tuning):
            template, sizes = aligned(template, bindings)
            return prepare(template, template.options(features, sizes)[0], sizes)
        exact, usual = baked(template, bindings), template.options(features, bindings)[0]
        ways = {str(option): option for option in exact.options(features, {})}
        if self._is_tuning and label not in ways and (len(ways) > 1 or symbols(template)):
            lengths = [algebra.evaluate(_length(key), bindings) for key in step.buffers]
            short = {name: prepare(exact, ways[name]) for name in list(ways)[:SHORT_LIST]}
            if label := fastest(self.device, step, lengths, prepare(template, usual), short):
                winners.add(template, bindings, label)
        return prepare(exact, ways[label]) if label in ways else prepare(template, usual)

    def measure(self, bindings: Bindings) -> list[int]:
        """The bytes of each tensor."""
        known = [algebra.evaluate(length, bindings) for length in self._distinct]
        lengths = [known[n] for n in self._length_numbers]
        most, name = self.device.features.max_allocation, self.device.info.id
        if max(known, default=0) <= min(most, _MOST_ELEMENTS):
            return lengths
        for key, length in zip(self.tensors, lengths, strict=True):
            if isinstance(key, Tensor) and length > min(most, _MOST_ELEMENTS * key.dtype.itemsize):
                limit = f"{name}'s largest allocation, {format_bytes(most)}"
                raise TooLargeError(
                    f"{key.value.origin}: a tensor of {format_bytes(length)} is over "
                    + (limit if length > most else f"{_MOST_ELEMENTS:,} elements")
                )
        return lengths


def _length(key: Tensor | Flag) -> Term:
    if isinstance(key, Flag):
        return 4
    return algebra.product(sizes.terms(key.value.shape)) * key.dtype.itemsize
