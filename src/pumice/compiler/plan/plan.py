"""A graph compiled for a GPU. It holds for every shape that passes the guards of its trace."""

from collections.abc import Sequence
from typing import cast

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
from pumice.compiler.plan.calls import Chosen, bytes_of
from pumice.compiler.plan.choosing import Chooser
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.errors import TooLargeError
from pumice.core.sizes import Bindings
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
            outputs = [
                apply(p.OptimizationBarrier(), x) if stays_on_host(x) else x for x in outputs
            ]
        self.outputs = outputs
        computed = [output for output in outputs if not stays_on_host(output)]
        groups = fuse(computed, device.features, options)
        self.steps = lower(groups, computed, Storage(groups, computed, options))

        numbers: dict[StoredTensor | Flag, int] = {}
        self.slots = [[numbers.setdefault(k, len(numbers)) for k in s.buffers] for s in self.steps]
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
            n: key
            for key, n in numbers.items()
            if isinstance(key, StoredTensor) and key.value.folds
        }
        self.weight_bytes = {key: cast(int, self.lengths[n]) for n, key in self.constants.items()}
        """Those of its loops' bodies too."""
        for body in self.bodies.values():
            self.weight_bytes |= body.weight_bytes
        self.buffers: dict[StoredTensor, Buffer] = {}
        self._chooser = Chooser(self.templates, device, options)

    @property
    def sizes_vary(self) -> bool:
        return self._chooser.sizes_vary

    @property
    def is_loaded(self) -> bool:
        return len(self.buffers) == len(self.weight_bytes)

    def choose(
        self, bindings: Bindings, largest: int, *, may_substitute: bool
    ) -> dict[int, Chosen]:
        """The kernels for these sizes, by the id of each template.

        `largest` is the size of the largest tensor, in bytes.
        """
        return self._chooser.choose(bindings, largest, may_substitute=may_substitute)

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
