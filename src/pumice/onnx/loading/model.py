"""A loaded model. Nothing here needs the `onnx` package."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pumice.graph.value import Value
from pumice.onnx import registry
from pumice.onnx.contents import Checksums, WeightFiles
from pumice.onnx.descriptions import Metadata
from pumice.onnx.ports import Port

if TYPE_CHECKING:
    from pumice.onnx.loading.graphs import OnnxGraph


class Outline(NamedTuple):
    """All that a session needs of a model, besides its weights, for as long as it has plans."""

    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    """The inputs that have an initialiser, and need no feed."""
    outputs: tuple[Port, ...]
    metadata: Metadata
    operators: dict[str, int]
    """The number of nodes of each, with those of subgraphs."""
    is_random: bool


class Model:
    def __init__(
        self,
        outline: Outline,
        weights: Sequence[Value],
        graph: OnnxGraph | Callable[[], OnnxGraph],
        files: WeightFiles,
        checksums: Checksums,
    ) -> None:
        """`weights` are its large constants, and `checksums` those of its own file."""
        self.outline, self.weights, self.files, self.checksums = outline, weights, files, checksums
        self.inputs, self.overridable = outline.inputs, outline.overridable
        self.outputs, self.is_random = outline.outputs, outline.is_random
        self.input_names = {port.name for port in self.inputs}
        self.gives_tensors = all(port.is_tensor for port in self.outputs)
        self.is_built_in = not registry.may_reach_users(outline.operators)
        """Whether all its operators were Pumice's own when it was opened."""
        self._graph, self._lock = graph, threading.Lock()

    @property
    def graph(self) -> OnnxGraph:
        """A model that was opened from its outline is parsed only now."""
        with self._lock:
            if callable(self._graph):
                self._graph = self._graph()
            return self._graph
