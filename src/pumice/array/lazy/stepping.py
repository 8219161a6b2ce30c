"""Runs one structure again and again, where each run gives some arrays their next contents.

Such an array has two buffers, and a run writes the one that it does not read. So nothing is
allocated, two recordings serve all runs, and an error or Ctrl-C leaves every array as it was.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pumice.array.lazy import offload
from pumice.array.lazy.compiling import Compiled, Leaf, compiled, is_number
from pumice.array.lazy.execution import Run, move
from pumice.array.lazy.programs import Structure
from pumice.array.lazy.tape import Dims, Node
from pumice.execution.trace.progress import Progress
from pumice.runtime.arrays import Data, lies_on


class Stepper:
    def __init__(
        self,
        structure: Structure,
        sizes: Dims,
        outputs: Sequence[Node],
        choice: offload.DeviceChoice,
        changing: Sequence[bool],
    ) -> None:
        """`changing` tells for each input whether a run gives it its next contents."""
        self._structure, self._sizes, self._choice = structure, sizes, choice
        self._typed = [(node.shape, node.dtype, node.device) for node in outputs]
        self._steady = [position for position, changes in enumerate(changing) if not changes]
        self._device_outputs = frozenset(range(len(outputs)))
        self._compiled: dict[tuple[int, ...], Compiled] = {}

    def _program(self, inputs: Sequence[Node]) -> Compiled:
        numbers = tuple([i for i in self._steady if is_number(inputs[i])])
        if (program := self._compiled.get(numbers)) is None:
            ranks = (None if i in numbers else len(x.shape) for i, x in enumerate(inputs))
            leaves = tuple(map(Leaf, (x.dtype for x in inputs), ranks))
            program = compiled(self._choice.device, self._structure, leaves)
            self._compiled = {numbers: program}
        return program

    def __call__(
        self, inputs: Sequence[Node], olds: Sequence[Node]
    ) -> tuple[list[Node], Callable[[], None]]:
        """`inputs` have their data. The last outputs take the place of `olds`, in their arrays.

        The caller puts them there, and with that calls the function that swaps their buffers.
        """
        device, first = self._choice.device, len(self._typed) - len(olds)
        if device.kind != "cpu":
            for node in inputs:
                if type(node.data) is np.ndarray and node.shape:
                    node.data = move(node.data, device)
        data: list[Data] = [node.data for node in inputs]  # type: ignore[misc]
        function, arrays = self._program(inputs).bind(data, self._sizes)
        executor, progress = function.executor, Progress(function.executor, arrays)
        bound = function.last_segment((), progress)

        recycles, run = executor.gives_own_memory(bound), Run(self._choice, bound)
        found = enumerate([old.spare for old in olds] if recycles else (), first)
        spares = {i: x for i, x in found if x and x.is_private and lies_on(x.data, executor.device)}
        targets = {i: node.data for i, node in spares.items()}
        results = executor.run(bound, progress.data, self._device_outputs, targets)  # type: ignore[arg-type]

        nodes = [spares.get(i) or Node(*self._typed[i]).settle(x) for i, x in enumerate(results)]
        for node in nodes:
            node.ran = run
        for old in olds:
            old.is_private &= recycles  # otherwise a result may be its very memory

        def swap() -> None:
            for old, new in zip(olds, nodes[first:], strict=True):
                old.spare, new.spare = None, old if old.is_private else None
                new.is_private = recycles

        return nodes, swap
