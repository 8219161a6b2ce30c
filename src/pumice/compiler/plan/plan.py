"""A graph compiled for a GPU. It holds for every shape that passes the guards of its trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import cast

from pumice.compiler.lower.aliasing import alias
from pumice.compiler.lower.formulas import Flag, StoredTensor
from pumice.compiler.lower.fusion import base, fuse, is_stored
from pumice.compiler.lower.lowering import Loop, Step, lower
from pumice.compiler.lower.storage import Storage
from pumice.compiler.options import Options
from pumice.compiler.passes.attention import fuse_attention
from pumice.compiler.passes.expansions import expand
from pumice.compiler.passes.layout import sink_permutations
from pumice.compiler.passes.patterns import fold_channel_scales
from pumice.compiler.passes.siblings import merge_siblings
from pumice.compiler.plan.calls import bytes_of
from pumice.compiler.plan.choosing import Chooser
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.errors import TooLargeError
from pumice.core.sizes import Bindings, terms
from pumice.core.text import format_bytes
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.runtime.device import Buffer, Device

_MOST_ELEMENTS = 2**32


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


def _is_like(output: Value, old: StoredTensor | Flag) -> bool:
    return isinstance(old, StoredTensor) and terms(output.shape) == terms(old.value.shape)


class Plan:
    """Tensors are known by their numbers, which index `tensors` and `lengths`.

    `updates` has the position of the input that each of some outputs replaces.
    """

    def __init__(
        self,
        outputs: Sequence[Value],
        device: Device,
        options: Options,
        *,
        updates: Mapping[int, int] | None = None,
        all_on_device: bool = False,
    ) -> None:
        self.device = device
        if options.optimize:
            outputs = sink_permutations(fuse_attention(outputs, device.features))
            outputs = fold_channel_scales(outputs)
            outputs = merge_siblings(outputs, narrows=options.precision == "half")
        outputs = expand(outputs)
        if all_on_device:
            outputs = [
                apply(p.OptimizationBarrier(), x) if stays_on_host(x) else x for x in outputs
            ]
        self.outputs = outputs
        computed = [output for output in outputs if not stays_on_host(output)]
        groups = fuse(computed, device.features, options)
        steps = lower(groups, computed, Storage(groups, computed, options))
        results = {base(output) for output in outputs}
        self.steps, aliases = alias(steps, results, _replaced(steps, outputs, updates or {}))

        numbers: dict[StoredTensor | Flag, int] = {}
        self.slots = [[numbers.setdefault(k, len(numbers)) for k in s.buffers] for s in self.steps]
        self.chains: dict[int, list[int]] = {}
        """For a tensor, those that are written over it in turn."""
        firsts: dict[int, int] = {}
        for pair in aliases.items():
            new, old = (numbers.setdefault(key, len(numbers)) for key in pair)
            self.chains.setdefault(firsts.setdefault(new, firsts.get(old, old)), []).append(new)
        self.tensors = list(numbers)
        self.lengths = [bytes_of(key) for key in numbers]
        self._distinct: dict[Term, int] = {}
        self._length_numbers = [
            self._distinct.setdefault(n, len(self._distinct)) for n in self.lengths
        ]
        stored = {
            key.value: number for key, number in numbers.items() if isinstance(key, StoredTensor)
        }
        self.results = [None if stays_on_host(v) else stored[base(v)] for v in outputs]
        self.inputs = {
            value.primitive.position: number
            for value, number in stored.items()
            if isinstance(value.primitive, p.Input)
        }
        lasts = {i: self.chains[n][-1] for i, n in self.inputs.items() if n in self.chains}
        grown = {i: n for i, n in lasts.items() if self.lengths[n] != self.lengths[self.inputs[i]]}
        self.appends = {i: self.results.index(n) for i, n in grown.items()}
        """For each input that an output only adds elements to, the position of that output."""
        self.appended = dict.fromkeys(grown.values())
        """The tensors of those outputs."""
        self.overwritten = frozenset(lasts.keys() - self.appends.keys())
        """The inputs that it writes over, or over a copy of."""
        olds = {lasts[i]: i for i in self.overwritten}
        self.replaced = {
            i: olds[n]
            for i, n in enumerate(self.results)
            if n in olds and _is_like(outputs[i], self.tensors[self.inputs[olds[n]]])
        }
        """For an output that lies where one of those did, and has its shape, its position."""
        self.flags = {n: key.indexing for key, n in numbers.items() if isinstance(key, Flag)}
        self.templates = {id(s.template): s for s in self.steps if isinstance(s, Step)}
        self.bodies = {
            step: Plan(step.repeat.results, device, options, all_on_device=True)
            for step in self.steps
            if isinstance(step, Loop)
        }
        self.constants = {
            n: key
            for key, n in numbers.items()
            if isinstance(key, StoredTensor) and key.value.folds
        }
        self.weight_bytes = {key: cast(int, self.lengths[n]) for n, key in self.constants.items()}
        """Those of its loops' bodies too."""
        for body in self.bodies.values():
            self.weight_bytes |= body.weight_bytes
        self.has_checks: bool = bool(self.flags) or any(x.has_checks for x in self.bodies.values())
        self.buffers: dict[StoredTensor, Buffer] = {}
        self.chooser = Chooser(
            self.templates, device, options, is_open=not (self.bodies or all_on_device)
        )

    @property
    def is_loaded(self) -> bool:
        return len(self.buffers) == len(self.weight_bytes)

    @cached_property
    def append_lengths(self) -> Callable[[Bindings], Sequence[int]]:
        return algebra.compiled(tuple(self.lengths[n] for n in self.appended))

    def measure(self, bindings: Bindings) -> list[int]:
        """The bytes of each tensor."""
        known = [algebra.evaluate(length, bindings) for length in self._distinct]
        lengths = [known[n] for n in self._length_numbers]
        most, name = self.device.features.max_allocation, self.device.info.id
        if max(known, default=0) <= min(most, _MOST_ELEMENTS):
            return lengths
        for key, length in zip(self.tensors, lengths, strict=True):
            if isinstance(key, StoredTensor) and length > min(
                most, _MOST_ELEMENTS * key.dtype.itemsize
            ):
                limit = f"{name}'s largest allocation, {format_bytes(most)}"
                raise TooLargeError(
                    f"{key.value.origin}: a tensor of {format_bytes(length)} is over "
                    + (limit if length > most else f"{_MOST_ELEMENTS:,} elements")
                )
        return lengths
