"""What a model's traces are kept under on disk."""

from collections.abc import Hashable

from pumice.execution.executor.interface import Executor
from pumice.execution.executor.planning import PlanningExecutor
from pumice.execution.trace.store import TraceStore
from pumice.onnx import registry
from pumice.onnx.loading import outlines
from pumice.onnx.loading.model import Model
from pumice.onnx.origins import Origin

_LEAST_NODES = 50  # fewer are traced about as soon as an entry is read


def trace_store(
    model: Model, origin: Origin, executor: Executor, feed: Hashable
) -> TraceStore | None:
    """`feed` tells how the inputs are given. A user's operator may depend on anything, so a model
    that could reach one is not stored. Any other has its outline stored now."""
    operators = model.outline.operators
    if not (outlines.SOURCE and isinstance(executor, PlanningExecutor) and model.is_built_in):
        return None
    if sum(operators.values()) < _LEAST_NODES or registry.may_reach_users(operators):
        return None
    outlines.store(model)
    identity = [outlines.SOURCE, outlines.LIBRARIES, origin.contents, feed]
    return TraceStore(str(identity), model.weights, executor)
