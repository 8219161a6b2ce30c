"""Turns a structure into a compiled function that holds for all sizes and all Python numbers.

Numbers of one dtype travel together in one input. So do the sizes that are no array's own, such as
where a slice starts.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from pumice import ops
from pumice.array.lazy.programs import Structure
from pumice.array.lazy.tape import Dims, Node
from pumice.compiler.options import Options
from pumice.core import algebra
from pumice.core.dtypes import BOOL, INT32, DType
from pumice.core.sizes import LEAST_SYMBOLIC, Scope, Shape
from pumice.execution import CompiledFunction, Parameter, executor
from pumice.execution.executor.interface import Executor
from pumice.execution.executor.uncompiled import NumpyExecutor
from pumice.execution.trace.tracing import Sizes
from pumice.execution.trace.transactions import guarded
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.ops.complex.tensor import AnyValue, Complex, part_dtype
from pumice.runtime import discovery
from pumice.runtime.arrays import Data
from pumice.runtime.device import Device, DeviceInfo

_MOST_FUNCTIONS = 512


class Leaf(NamedTuple):
    dtype: DType
    rank: int | None
    """None for a number on the host."""


leaf_of = cache(Leaf)  # quicker than making one
_executors: dict[tuple[DeviceInfo, bool], Executor] = {}


def executor_of(device: DeviceInfo, compiles: bool = False) -> Executor:
    """On `cpu` it is NumPy, unless it `compiles`."""
    known = _executors.get(key := (device, compiles or device.kind != "cpu"))
    if known is None or (known.device is not None and known.device.health.is_lost):
        options = Options("exact", general=True, releases_workspace=True)
        known = executor(discovery.open_device(device), options) if key[1] else NumpyExecutor()
        _executors[key] = known
    return known


def is_number(node: Node) -> bool:
    return not node.shape and type(node.data) is np.ndarray


class Compiled:
    """Its inputs are the arrays, the numbers of each dtype, and the sizes.

    `updates` pairs outputs with the leaves that they replace. On a GPU that makes it a step, whose
    last leaf and first output tell whether steps are halted. See `transactions`.
    """

    def __init__(
        self,
        device: DeviceInfo,
        compiles: bool,
        structure: Structure,
        leaves: tuple[Leaf, ...],
        updates: tuple[tuple[int, int], ...] = (),
    ) -> None:
        self.device, self._compiles, self._structure = device, compiles, structure
        self.replaces = bool(updates)
        self.is_step = self.replaces and device.kind != "cpu"
        self._leaves = leaves = (*leaves, Leaf(BOOL, 0)) if self.is_step else leaves
        self.arrays = [i for i, leaf in enumerate(leaves) if leaf.rank is not None]
        """The leaf that each of its first inputs is."""
        positions = {leaf: position for position, leaf in enumerate(self.arrays)}
        self.updates = {1 + new: positions[old] for new, old in updates if self.is_step}
        self._numbers: dict[DType, list[int]] = {}
        for position, leaf in enumerate(leaves):
            if leaf.rank is None:
                self._numbers.setdefault(leaf.dtype, []).append(position)
        self._function: CompiledFunction | None = None

    def bind(self, data: Sequence[Data], sizes: Dims) -> tuple[CompiledFunction, list[Data]]:
        inputs = [data[position] for position in self.arrays]
        inputs += [np.array([data[i] for i in positions]) for positions in self._numbers.values()]
        inputs.append(cast(Data, Sizes(sizes)))
        function, executor = self._function, executor_of(self.device, self._compiles)
        if function is None or function.executor is not executor:
            function = self._function = CompiledFunction(
                self._build_whole, self._parameters(inputs), executor, self.updates
            )
        return function, inputs

    def _build_whole(self, _: object, inputs: Sequence[Any]) -> list[Value]:
        outputs = self._build(inputs)
        if not self.is_step:
            return outputs
        olds = {new - 1: inputs[old] for new, old in self.updates.items()}
        features = cast(Device, executor_of(self.device).device).features
        return guarded(outputs, olds, inputs[len(self.arrays) - 1], features.max_bindings)

    def _build(self, inputs: Sequence[Any]) -> list[Value]:
        remaining = iter(inputs)
        values = dict(zip(self.arrays, remaining, strict=False))
        for positions, numbers in zip(self._numbers.values(), remaining, strict=False):
            for index, position in enumerate(positions):
                values[position] = ops.take(numbers, ops.constant(index, INT32), 0)
        leaves: list[AnyValue] = [
            Complex.of(values[position]) if leaf.dtype.kind == "c" else values[position]
            for position, leaf in enumerate(self._leaves)
        ]
        results = self._structure.build(leaves[: len(leaves) - self.is_step], inputs[-1])
        return [x.pairs if isinstance(x, Complex) else x for x in results]

    def _parameters(self, inputs: Sequence[Data]) -> list[Parameter]:
        """Sizes that have to be equal get one name, so that kernels know them to be."""
        open_axes = [range(self._leaves[position].rank or 0) for position in self.arrays]
        open_axes += [range(0)] * len(self._numbers)
        open_axes += [range(len(inputs[-1].shape))]
        scope, declared, values = Scope(), [], []
        for position, (x, axes) in enumerate(zip(inputs, open_axes, strict=True)):
            named = [f"{position}.{i}" if i in axes else n for i, n in enumerate(x.shape)]
            declared.append(named)
            pairs = list(zip(named, x.shape, strict=True))
            scope.bindings.update(pairs)
            shape: Shape = tuple(
                scope.named(name) if isinstance(name, str) and size >= LEAST_SYMBOLIC else size
                for name, size in pairs
            )
            is_array = position < len(inputs) - 1
            values.append(
                apply(p.Input(position, shape, part_dtype(x.dtype))) if is_array else shape
            )
        self._build(values)
        same = _same_sizes(scope)
        return [
            Parameter("x", x.dtype, tuple(same.get(name, name) for name in named))
            for x, named in zip(inputs, declared, strict=True)
        ]


def _same_sizes(scope: Scope) -> dict[str | int, str | int]:
    """For each name, the first of those that equal it or, if one was fixed, their number."""
    fixed = {name for size in scope.fixed if len(size.terms) == 1 for name in _names(size)}
    classes = {name: {name} for name in fixed}
    for guard in scope.guards:
        terms, names = guard.expr.terms, _names(guard.expr)
        is_difference = len(terms) == len(names) == 2 and terms[0][1] == -terms[1][1]
        if guard.equality and guard.expected and is_difference:
            joined = set(names).union(*(classes.get(name, ()) for name in names))
            classes.update(dict.fromkeys(joined, joined))
    return {
        name: min(others) if fixed.isdisjoint(others) else scope.bindings[name]
        for name, others in classes.items()
    }


def _names(size: algebra.Expr) -> list[str]:
    """Those that are terms by themselves."""
    atoms = [factors[0] for factors, _ in size.terms if len(factors) == 1]
    return [atom.name for atom in atoms if isinstance(atom, algebra.Symbol)]


compiled = lru_cache(maxsize=_MOST_FUNCTIONS)(Compiled)


def forget() -> None:
    compiled.cache_clear()
    for known in list(_executors.values()):
        known.close()
