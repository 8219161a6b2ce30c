"""A lowered graph on a device: its tensors by number, its weights and its kernels."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import cast

from pumice.compiler.lower.formulas import Flag, StoredTensor
from pumice.compiler.lower.lowering import Loop, Step
from pumice.compiler.lower.nodes import base
from pumice.compiler.options import Options
from pumice.compiler.pipeline import Lowered, stays_on_host
from pumice.compiler.plan.calls import bytes_of
from pumice.compiler.plan.choosing import Chooser
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.caching import cached_property
from pumice.core.errors import TooLargeError
from pumice.core.sizes import Bindings, terms
from pumice.core.text import format_bytes
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.kernels.cpu.choice import for_cpu
from pumice.runtime.device import Buffer, Device

_MOST_ELEMENTS = 2**32


def _is_like(output: Value, old: StoredTensor | Flag) -> bool:
    return isinstance(old, StoredTensor) and terms(output.shape) == terms(old.value.shape)


def _for_cpu(steps: Sequence[Step | Loop]) -> list[Step | Loop]:
    own = cache(for_cpu)  # equal templates stay one object
    return [replace(x, template=own(x.template)) if isinstance(x, Step) else x for x in steps]


class Plan:
    """Tensors are known by their numbers, which index `tensors` and `lengths`."""

    def __init__(
        self, lowered: Lowered, device: Device, options: Options, *, is_body: bool = False
    ) -> None:
        self.lowered, self.device = lowered, device
        self.outputs, self.steps, aliases, extensions, bodies = lowered
        outputs, is_cpu = self.outputs, device.features.lanes > 0
        self.steps = _for_cpu(self.steps) if is_cpu else self.steps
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
        grown = {i: n for i, n in lasts.items() if self.tensors[n] in extensions}
        self.appends = {i: self.results.index(n) for i, n in grown.items()}
        """For each input that an output only adds elements to, the position of that output."""
        self.appended = {n: i for i, n in grown.items()}
        """The same inputs, by the tensors of those outputs."""
        self.overwritten = frozenset(lasts.keys() - self.appends.keys())
        """The inputs that it writes over, or over a copy of."""
        olds = {lasts[i]: i for i in self.overwritten}
        alike = {
            olds[n]: i
            for i, n in enumerate(self.results)
            if n in olds and _is_like(outputs[i], self.tensors[self.inputs[olds[n]]])
        }
        self.replaced = {new: old for old, new in alike.items()}
        """For an output that lies where one of those did, and has its shape, its position."""
        self.flags = {n: key.indexing for key, n in numbers.items() if isinstance(key, Flag)}
        self.templates = {id(s.template): s for s in self.steps if isinstance(s, Step)}
        self.bodies: dict[Loop, Plan] = {
            loop: Plan(body, device, options, is_body=True) for loop, body in bodies.items()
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
            self.templates, device, options, is_open=not (self.bodies or is_body or is_cpu)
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
