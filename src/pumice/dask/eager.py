"""Makes each task compute the lazy arrays that it returns.

Otherwise all work would slide to whichever task first reads a value, with every chunk that it
needs kept alive until then, and an error would surface while a chunk is being sent. Dask has no
hook at the end of a task, so tasks are wrapped after it has fused them. What Dask fuses, we can.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import dask.array as da
from dask.core import istask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.utils import typename

import pumice.array as xp
from pumice.array.lazy import execution

_DASKS_OPTIMIZER = vars(da.Array)["__dask_optimize__"]  # a descriptor that follows the config


def install() -> None:
    # Not through the setting `array_optimize`: cluster managers send the config as JSON.
    da.Array.__dask_optimize__ = staticmethod(_optimize)


def _optimize(graph: Mapping[Any, Any], keys: Any, **options: Any) -> Any:
    optimized = _DASKS_OPTIMIZER.__get__(None, da.Array)(graph, keys, **options)
    if not _has_our_chunks(graph):
        return optimized
    if not isinstance(optimized, HighLevelGraph):
        return _wrapped(optimized)
    layers = {
        name: MaterializedLayer(_wrapped(layer), layer.annotations, layer.collection_annotations)
        for name, layer in optimized.layers.items()
    }
    return HighLevelGraph(layers, optimized.dependencies)


def _has_our_chunks(graph: Mapping[Any, Any]) -> bool:
    layers = graph.layers.values() if isinstance(graph, HighLevelGraph) else ()
    types = {(layer.collection_annotations or {}).get("chunk_type") for layer in layers}
    return typename(xp.Array) in types


def _wrapped(tasks: Mapping[Any, Any]) -> dict[Any, Any]:
    def wrap(key: Any, task: Any) -> Any:
        if type(task) is Task:  # the scheduler knows its subclasses by their types
            return Task(key, computed, task, _data_producer=task.data_producer)
        return (computed, task) if type(task) is tuple and istask(task) else task

    return {key: wrap(key, task) for key, task in tasks.items()}


def computed(result: Any) -> Any:
    execution.compute_checked([x.node for x in _arrays_in(result)])
    # A copy costs nothing, and a view would keep all of its base alive.
    return xp.copy(result) if isinstance(result, xp.Array) else result


def _arrays_in(result: Any) -> Iterator[xp.Array]:
    """The parts of a reduction come in dicts and lists."""
    if isinstance(result, xp.Array):
        yield result
    elif isinstance(result, dict | list | tuple):
        for part in result.values() if isinstance(result, dict) else result:
            yield from _arrays_in(part)
