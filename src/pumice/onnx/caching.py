"""What a model's traces are kept under on disk."""

import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from pumice.core.source import source_digest
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.interface import Executor
from pumice.execution.trace.store import TraceStore
from pumice.graph.value import Value
from pumice.onnx import registry
from pumice.onnx.loading.graphs import OnnxGraph
from pumice.onnx.loading.loader import Model
from pumice.onnx.origins import Origin

_LEAST_NODES = 50  # fewer are traced about as soon as an entry is read
_SOURCE = source_digest("execution", "graph", "onnx", "ops")
_LIBRARIES = sys.version, np.__version__, onnx.__version__, ml_dtypes.__version__


def trace_store(
    model: Model, origin: Origin, executor: Executor, feed: Hashable
) -> TraceStore | None:
    """`feed` tells how the inputs are given. A user's operator may depend on anything, so a model
    that could reach one is not stored."""
    if not (_SOURCE and isinstance(executor, GpuExecutor)):
        return None
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.nodes]
    users = {
        x.function: name
        for name, xs in registry.HANDLERS.items()
        for x in xs
        if not _is_ours(x.function)
    }
    replaces_ours = any("." not in name for name in users.values())  # a function's body may use it
    if len(nodes) < _LEAST_NODES or replaces_ours or any(node.handler in users for node in nodes):
        return None
    constants = [value for graph in graphs for value in graph.initializers.values()]
    constants += [x for node in nodes for x in node.attributes.values() if isinstance(x, Value)]
    return TraceStore(str([_SOURCE, _LIBRARIES, origin.contents, feed]), constants, executor)


def _is_ours(handler: Callable[..., Any]) -> bool:
    return getattr(handler, "func", handler).__module__.startswith(
        ("pumice.onnx.operators.", "pumice.ops.")
    )


def _graphs(graph: OnnxGraph) -> Iterator[OnnxGraph]:
    yield graph
    for node in graph.nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, OnnxGraph):
                yield from _graphs(attribute)
