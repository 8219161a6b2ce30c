"""A model as one operation on arrays, so that `jit` and `grad` see through it."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pumice import array as xp
from pumice import ops
from pumice.array.core.dtypes import checked
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import forget_programs, record_many
from pumice.array.transforms.draws import Counter
from pumice.core import dtypes, sizes
from pumice.core.errors import InputError, TracingError, UnsupportedError
from pumice.graph import host
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.onnx.feeds import TENSOR
from pumice.onnx.loading.model import Model
from pumice.onnx.ports import Port
from pumice.onnx.translate import translate
from pumice.ops.shaping import stack

_NOT_LEARNT = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1,),
    "MatMulNBits": (2, 3),
    "QuantizeLinear": (1,),
    "Resize": (1, 2),
    "Upsample": (1,),
}
"""The inputs that are statistics or settings."""


class ModelRecorder:
    def __init__(self, model: Model, device: str, seed: int, owner: object) -> None:
        self._model, self._device, self._draws = model, device, Counter(seed, outlives=True)
        self._build = self._translate  # one object, which `record` asks for
        self._at_collection = weakref.finalize(owner, _forget_soon)
        self._at_collection.atexit = False

    def close(self) -> None:
        self._at_collection.detach()
        forget_programs()

    def weights(self) -> dict[str, Array]:
        graph = self._model.graph
        used = {name for node in graph.nodes for name in node.needs}
        scales = {
            name
            for node in graph.nodes
            if "Quantize" in node.operator
            for name in node.outputs[1:2]
        }
        for node in graph.nodes:
            if not scales.isdisjoint(node.inputs):  # it joins them with the scales of weights
                used -= set(node.inputs)
            positions = _NOT_LEARNT.get(node.operator, ())
            used -= {name for position, name in enumerate(node.inputs) if position in positions}
        return {
            name: xp.asarray(x.primitive.array, x.dtype, device=self._device)
            for name, x in graph.initializers.items()
            if name in used and isinstance(x.primitive, p.Constant) and _is_weight(x)
        }

    def run(
        self,
        selection: tuple[str, ...],
        feed: Mapping[Port, Any],
        weights: Mapping[str, Any],
    ) -> list[Array]:
        if not self._model.gives_tensors or not all(port.is_tensor for port in feed):
            raise UnsupportedError("a model with sequences or optionals cannot be traced")
        if not isinstance(weights, Mapping):
            raise InputError(f"weights must be a dict of arrays, got {type(weights).__name__}")
        given = {**feed, **{self._port(name): x for name, x in weights.items()}}
        for port in (*given, *(x for x in self._model.outputs if x.name in selection)):
            checked(port.dtype)
        arrays = [xp.asarray(port.traced(x), device=self._device) for port, x in given.items()]
        # Plain calls count their draws up, and these down.
        words = [*self._draws.key, ~self._draws.take(1)[0]] if self._model.is_random else []
        self._model.files.verify()
        static: dict[str, Any] = {"ports": tuple(given), "selection": selection}
        return list(record_many(self._build, arrays, words, name="model", **static))

    def _port(self, name: str) -> Port:
        if (stored := self._model.graph.initializers.get(name)) is None:
            raise InputError(f"the model has no weight {name!r}")
        return Port(name, stored.dtype, tuple(map(int, stored.shape)))

    def _translate(
        self,
        arrays: Sequence[Value],
        words: Sequence[Value],
        *,
        ports: tuple[Port, ...],
        selection: tuple[str, ...],
    ) -> tuple[Value, ...]:
        inputs = [*map(_as_declared, arrays, ports)]
        inputs += [stack([*words, words[-1]], 0)] if words else []
        try:
            with host.without_data():
                return (*translate(self._model, dict.fromkeys(ports, TENSOR), selection, inputs),)
        except host.VariesError:
            raise TracingError(
                "its shapes, branches or loops depend on its data, so `jit` and `grad` cannot "
                "record it; run it outside them"
            ) from None


def _forget_soon() -> None:
    """The collector may have interrupted a thread that holds the executors' locks."""
    with suppress(RuntimeError):  # no thread starts once Python is shutting down
        threading.Thread(target=forget_programs, name="pumice-forget", daemon=True).start()


def _is_weight(x: Value) -> bool:
    return (
        x.dtype in dtypes.ALL
        and dtypes.is_float(x.dtype)
        and bool(x.ndim and sizes.product(x.shape))
    )


def _as_declared(x: Value, port: Port) -> Value:
    pairs = zip(x.shape, port.shape or x.shape, strict=True)
    return ops.reshape(x, tuple(int(size) if isinstance(n, int) else size for size, n in pairs))
