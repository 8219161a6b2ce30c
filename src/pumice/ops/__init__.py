"""Tensor functions, composed from the primitives. Every front door uses these."""

from pumice.graph.value import Value, broadcast_to, constant, elementwise, full, permute, reshape
from pumice.ops.activation import gelu, relu, sigmoid
from pumice.ops.arithmetic import (
    cast,
    clip,
    convert,
    exp,
    maximum,
    minimum,
    power,
    where,
)
from pumice.ops.indexing import arange, gather, positions, take, take_along_axis
from pumice.ops.linalg import matmul, transpose
from pumice.ops.normalization import layer_norm, log_softmax, softmax, standardize
from pumice.ops.reduction import mean, reduce
from pumice.ops.shaping import (
    concat,
    expand_dims,
    normalize_axes,
    normalize_axis,
    pad,
    slice_axis,
    squeeze,
)
from pumice.ops.windows import Sliding, average_pool, conv, max_pool

__all__ = [
    "Sliding",
    "Value",
    "arange",
    "average_pool",
    "broadcast_to",
    "cast",
    "clip",
    "concat",
    "constant",
    "conv",
    "convert",
    "elementwise",
    "exp",
    "expand_dims",
    "full",
    "gather",
    "gelu",
    "layer_norm",
    "log_softmax",
    "matmul",
    "max_pool",
    "maximum",
    "mean",
    "minimum",
    "normalize_axes",
    "normalize_axis",
    "pad",
    "permute",
    "positions",
    "power",
    "reduce",
    "relu",
    "reshape",
    "sigmoid",
    "slice_axis",
    "softmax",
    "squeeze",
    "standardize",
    "take",
    "take_along_axis",
    "transpose",
    "where",
]
