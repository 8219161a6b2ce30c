"""A graph compiled for a GPU. It holds for every shape that passes the guards of its trace."""

import math
from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import cast

import numpy as np

from pumice.compiler.expansions import expand
from pumice.compiler.formulas import Flag, Tensor
from pumice.compiler.fusion import base, fuse, is_stored
from pumice.compiler.layout import sink_permutations
from pumice.compiler.lowering import Loop, Step, lower
from pumice.compiler.options import Options
from pumice.compiler.patterns import fold_channel_scales
from pumice.compiler.storage import Storage
from pumice.core import algebra, sizes
from pumice.core.algebra import Expr, Term
from pumice.core.errors import TooLargeError, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.core.text import format_bytes
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.value import Value, apply
from pumice.kernels.formula import Scalar
from pumice.kernels.template import PARTS_NAME, PASS_NAME, Launch, Scratch, Template
from pumice.runtime.device import Buffer, Device, Program

_MOST_ROWS = 65535  # of a grid that is folded into two axes
_FAR = 2**31
_COUNT_LIMIT = 2**32 - 2**20
"""Kernels count in 32 bits, and their last threads a little further.

NVIDIA's driver miscompiles positions of 64 bits.
"""


@dataclass(frozen=True)
class Call:
    """A kernel with its grid and its sizes, for one shape."""

    program: Program
    groups: int
    buffers: tuple[int | Scratch, ...]
    scalars: tuple[int | Scalar, ...]
    scratch: dict[str, int]
    """The bytes of each scratch buffer that it writes."""


@dataclass(frozen=True)
class Chosen:
    """How a template runs for one shape."""

    variant: Hashable
    calls: tuple[Call, ...]
    work: int
    """The points of its domain."""


@lru_cache(maxsize=1024)
def _build(template: Template, device: Features, variant: Hashable) -> Sequence[Launch]:
    return template.build(device, variant)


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
        weights: MutableMapping[Tensor, Buffer],
        *,
        all_on_device: bool = False,
    ) -> None:
        self.device = device
        if options.optimize:
            outputs = fold_channel_scales(sink_permutations(outputs))
        outputs = expand(outputs)
        if all_on_device:
            outputs = [apply(p.Keep(), x) if stays_on_host(x) else x for x in outputs]
        self.outputs = outputs
        computed = [output for output in outputs if not stays_on_host(output)]
        groups = fuse(computed, device.features, optimize=options.optimize)
        self.steps = lower(groups, computed, Storage(groups, computed, options, device.features))

        numbers: dict[Tensor | Flag, int] = {}
        self.slots = [[numbers.setdefault(k, len(numbers)) for k in s.buffers] for s in self.steps]
        self.tensors = list(numbers)
        self.lengths = [_length(key) for key in numbers]
        stored = {key.value: number for key, number in numbers.items() if isinstance(key, Tensor)}
        self.results = [None if stays_on_host(v) else stored[base(v)] for v in outputs]
        self.inputs = {
            value.primitive.position: number
            for value, number in stored.items()
            if isinstance(value.primitive, p.Input)
        }
        self.flags = {n: key.indexing for key, n in numbers.items() if isinstance(key, Flag)}
        self.templates = {id(s.template): s for s in self.steps if isinstance(s, Step)}
        self.bodies = {
            step: Plan(step.repeat.results, device, options, weights, all_on_device=True)
            for step in self.steps
            if isinstance(step, Loop)
        }
        self._weights = weights
        self._programs: dict[Hashable, list[tuple[Launch, Program]]] = {}
        self._first_sizes: Bindings | None = None
        self._is_general = False
        self.constants: dict[int, Buffer] = {}

    def choose(self, bindings: Bindings, largest: int) -> dict[int, Chosen]:
        """The kernels for these sizes, by the id of each template. They may still be compiling.

        `largest` is the size of the largest tensor, in bytes.
        """
        is_large = largest >= _FAR
        chosen = {
            key: self._choose(step, bindings, is_large) for key, step in self.templates.items()
        }
        if self._first_sizes is None:
            self._upload()
            self._first_sizes = bindings
        elif not self._is_general and bindings != self._first_sizes:
            self._generalise()
        return chosen

    def _generalise(self) -> None:
        """Sizes do vary, so compile now all that any of them can need."""
        for step in self.templates.values():
            if any(isinstance(extent, Expr) for extent in step.template.formula.extents):
                for variant in step.template.variants(self.device.features):
                    self._compile(step, variant, self.device.features)
        for launches in self._programs.values():
            for _, program in launches:
                program.pipeline.result()
        self._is_general = True

    def _compile(
        self, step: Step, variant: Hashable, features: Features
    ) -> list[tuple[Launch, Program]]:
        key = (id(step.template), variant, features.far)
        if key not in self._programs:
            try:
                launches = _build(step.template, features, variant)
            except UnsupportedError as error:
                origin = step.nodes[-1].origin
                raise UnsupportedError(f"{origin}: on {self.device.info.id}, {error}") from None
            compile_ = self.device.compile
            self._programs[key] = [(x, compile_(x.traced.kernel, features)) for x in launches]
        return self._programs[key]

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
        return self._calls(step, bindings, replace(features, far=True, workgroup_matrices=()))

    def _calls(self, step: Step, bindings: Bindings, features: Features) -> Chosen:
        variant, parts = step.template.choose(features, bindings)
        values, calls = {**bindings, PARTS_NAME: parts}, []
        size = partial(algebra.evaluate, values=values)
        for launch, program in self._compile(step, variant, features):
            buffers = cast(tuple[int | Scratch, ...], launch.traced.buffers)
            written = (key for key in buffers if isinstance(key, Scratch))
            scratch = {key.name: size(key.bytes) for key in written if key.bytes is not None}
            if (groups := size(launch.groups)) >= min(_FAR, features.max_groups * _MOST_ROWS):
                origin = step.nodes[-1].origin
                raise UnsupportedError(f"{origin}: a GPU cannot start {groups:,} workgroups")
            for number in range(size(launch.times)):
                values[PASS_NAME] = number
                scalars = tuple(
                    size(key) % 2**32 if isinstance(key, Expr) else cast(Scalar, key)
                    for key in launch.traced.scalars
                )
                calls.append(Call(program, groups, buffers, scalars, scratch))
        return Chosen(variant, tuple(calls), math.prod(map(size, step.template.formula.extents)))

    def _upload(self) -> None:
        for number, key in enumerate(self.tensors):
            if isinstance(key, Tensor) and key.value.folds:
                buffer = self._weights.get(key)
                if buffer is None:
                    with np.errstate(over="ignore"):
                        array = evaluate([key.value], {})[0].astype(key.dtype, "C", copy=False)
                    buffer = self._weights[key] = self.device.upload(array)
                self.constants[number] = buffer

    def measure(self, bindings: Bindings) -> list[int]:
        """The bytes of each tensor."""
        known = {length: algebra.evaluate(length, bindings) for length in set(self.lengths)}
        lengths = [known[length] for length in self.lengths]
        most = self.device.features.max_allocation
        for key, length in zip(self.tensors, lengths, strict=True):
            if length > most and isinstance(key, Tensor):
                raise TooLargeError(
                    f"{key.value.origin}: a tensor of {format_bytes(length)} is over "
                    f"{self.device.info.id}'s largest allocation, {format_bytes(most)}"
                )
        return lengths


def _length(key: Tensor | Flag) -> Term:
    if isinstance(key, Flag):
        return 4
    return algebra.product(sizes.terms(key.value.shape)) * key.dtype.itemsize
