"""What a node of the graph can be.

`infer` is a primitive's shape rule. `evaluate` is its meaning: it takes and returns arrays of
the working dtype, so 16-bit floats are rounded only where a `Cast` says so.
"""

from pumice.graph.primitives.base import Inferred, Primitive, Resolve, Typed
from pumice.graph.primitives.blocks import RowSquares, Unpack
from pumice.graph.primitives.combining import (
    Attention,
    Convolution,
    Deviations,
    Fourier,
    Matmul,
    Reduce,
    RowStatistics,
    Scan,
    Sort,
    Steps,
    Zeros,
)
from pumice.graph.primitives.elementwise import Bitcast, Cast, Elementwise
from pumice.graph.primitives.launch import Launch, LaunchOutput
from pumice.graph.primitives.random import Random
from pumice.graph.primitives.sources import Constant, Input, Iota, Sizes
from pumice.graph.primitives.views import (
    Broadcast,
    Concat,
    Gather,
    OptimizationBarrier,
    Pad,
    Permute,
    Reshape,
    Scatter,
    Slice,
    Stretch,
    UpdateSlice,
    View,
    Window,
    out_of_range,
)

__all__ = [
    "Attention",
    "Bitcast",
    "Broadcast",
    "Cast",
    "Concat",
    "Constant",
    "Convolution",
    "Deviations",
    "Elementwise",
    "Fourier",
    "Gather",
    "Inferred",
    "Input",
    "Iota",
    "Launch",
    "LaunchOutput",
    "Matmul",
    "OptimizationBarrier",
    "Pad",
    "Permute",
    "Primitive",
    "Random",
    "Reduce",
    "Reshape",
    "Resolve",
    "RowSquares",
    "RowStatistics",
    "Scan",
    "Scatter",
    "Sizes",
    "Slice",
    "Sort",
    "Steps",
    "Stretch",
    "Typed",
    "Unpack",
    "UpdateSlice",
    "View",
    "Window",
    "Zeros",
    "out_of_range",
]
