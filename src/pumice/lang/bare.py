"""The language as the templates use it: no promotion, no checks, and unsigned positions."""

from pumice.lang.frontend.decorators import function, static
from pumice.lang.memory import GlobalTensor, ScratchArray, local, shared, tensor
from pumice.lang.threads import barrier, group_index, reduce_lanes, scan_lanes, thread_index
from pumice.lang.tracing import Traced, features, trace
from pumice.lang.value import IrValue, Number, argument, constant, fma, index, select, size

__all__ = [
    "GlobalTensor",
    "IrValue",
    "Number",
    "ScratchArray",
    "Traced",
    "argument",
    "barrier",
    "constant",
    "features",
    "fma",
    "function",
    "group_index",
    "index",
    "local",
    "reduce_lanes",
    "scan_lanes",
    "select",
    "shared",
    "size",
    "static",
    "tensor",
    "thread_index",
    "trace",
]
