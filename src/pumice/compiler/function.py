"""A function of tensors that is traced when first called, and replayed afterwards."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from pumice.compiler.options import Options
from pumice.compiler.report import Report
from pumice.compiler.runners import CpuRunner, GpuRunner, Runner, Shaped
from pumice.compiler.tracing import Parameter, Trace, name_sizes
from pumice.core.dtypes import NDArray
from pumice.graph.value import Value
from pumice.runtime.device import Device

_MOST_TRACES = 16
_MOST_SHAPES = 256


class Function:
    """`build` takes a value for each parameter, and a selection of outputs, and returns those.

    Arrays must match their parameters, in native byte order. `device` is None for `cpu`.
    """

    def __init__(
        self,
        build: Callable[[tuple[str, ...], list[Value]], list[Value]],
        parameters: Sequence[Parameter],
        device: Device | None,
        options: Options,
    ) -> None:
        self._build, self._parameters = build, parameters
        self.runner: Runner = CpuRunner() if device is None else GpuRunner(device, options)
        self._traces: deque[tuple[tuple[str, ...], Trace]] = deque(maxlen=_MOST_TRACES)
        self._shapes: dict[Hashable, Shaped] = {}
        self._lock = threading.Lock()

    def __call__(self, selection: tuple[str, ...], arrays: Sequence[NDArray]) -> list[NDArray]:
        return self.runner.run(self.shaped(selection, arrays), arrays)

    def report(self, selection: tuple[str, ...], arrays: Sequence[NDArray]) -> Report:
        return self.runner.report(self.shaped(selection, arrays))

    def shaped(self, selection: tuple[str, ...], arrays: Sequence[NDArray]) -> Shaped:
        shapes = tuple(array.shape for array in arrays)
        shaped = self._shapes.get((selection, shapes))
        if shaped is not None and shaped.trace.agrees(arrays):
            return shaped
        pattern, bindings = name_sizes(self._parameters, shapes)
        with self._lock:
            for selected, trace in self._traces:
                if selected == selection and trace.admits(pattern, bindings, arrays):
                    break
            else:
                trace = Trace(partial(self._build, selection), self._parameters, arrays)
                self._traces.appendleft((selection, trace))
            if len(self._shapes) >= _MOST_SHAPES:
                del self._shapes[next(iter(self._shapes))]
            shaped = self._shapes[selection, shapes] = Shaped(trace, bindings)
        return shaped
