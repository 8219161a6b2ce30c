"""A session's executors and functions. They need the compiler, which is slow to import."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pumice.compiler.options import Options
from pumice.core.dtypes import UINT32
from pumice.core.errors import InputError
from pumice.execution import CompiledFunction, Parameter, open_executors
from pumice.execution.executor.interface import Executor
from pumice.execution.partition.placement import rate
from pumice.execution.partition.stages import SplitExecutor
from pumice.graph.value import Value
from pumice.onnx import shared_buffers
from pumice.onnx.caching import trace_store
from pumice.onnx.feeds import Count, tensor_count
from pumice.onnx.loading.model import Model
from pumice.onnx.origins import Origin
from pumice.onnx.ports import Port
from pumice.onnx.replicas import Replica
from pumice.runtime.device import DeviceInfo

_ENTROPY = Parameter("entropy", UINT32, (4,))


def open_replicas(
    devices: Sequence[DeviceInfo], options: Options, memory_limit: Any, replicate: bool
) -> list[Replica]:
    if not isinstance(replicate, bool | np.bool_):
        raise InputError(f"replicate must be True or False, got {replicate!r}")
    executors = open_executors(devices, options, memory_limit)
    if len(executors) > 1 and not replicate:
        return [Replica(SplitExecutor(executors))]
    return [Replica(x, rate(x.device.features if x.device else None)) for x in executors]


def compiled(
    model: Model,
    origin: Origin,
    executor: Executor,
    overridden: tuple[Port, ...],
    counts: tuple[Count, ...],
    pairs: shared_buffers.Pairs,
) -> CompiledFunction:
    """The model for feeds that override these initialisers, and have sequences of these lengths."""
    given = dict(zip((*model.inputs, *overridden), counts, strict=True))

    def build(selection: tuple[str, ...], inputs: list[Value]) -> list[Value]:
        from pumice.onnx.translate import translate  # a stored plan needs no operator

        whole = partial(translate, model, given, selection, inputs)
        return shared_buffers.traced(whole, inputs, pairs) if pairs else whole()

    parameters: list[Parameter] = [x for x, n in given.items() for _ in range(tensor_count(n))]
    parameters += [_ENTROPY] * model.is_random
    feed = tuple(x.name for x in overridden), counts, pairs
    store = trace_store(model, origin, executor, feed)
    return CompiledFunction(build, parameters, executor, store=store)
