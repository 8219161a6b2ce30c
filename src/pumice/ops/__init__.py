"""Tensor functions, composed from the primitives. Every front door uses these."""

from pumice.graph.value import Value, broadcast_to, constant, elementwise, full, permute, reshape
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
from pumice.ops.extrema import argmax, argmin, hardmax
from pumice.ops.indexing import arange, gather, positions, take, take_along_axis
from pumice.ops.linalg.einsum import einsum
from pumice.ops.linalg.matmul import matmul, transpose
from pumice.ops.nn.activation import gelu, relu, sigmoid
from pumice.ops.nn.attention import attend, attention_scores, mask_scores, rotary_embedding
from pumice.ops.nn.conv_transpose import conv_transpose
from pumice.ops.nn.normalization import (
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    log_softmax,
    rms_norm,
    softmax,
    split_channels,
    standardize,
    unit_norm,
)
from pumice.ops.nn.windows import Sliding, average_pool, conv, lp_pool, max_pool, max_pool_indices
from pumice.ops.reduction import log_sum, log_sum_exp, mean, reduce, sum_of_powers, vector_norm
from pumice.ops.shaping import (
    concat,
    expand_dims,
    normalize_axes,
    normalize_axis,
    pad,
    slice_axis,
    squeeze,
)

__all__ = [
    "Sliding",
    "Value",
    "arange",
    "argmax",
    "argmin",
    "attend",
    "attention_scores",
    "average_pool",
    "broadcast_to",
    "cast",
    "clip",
    "concat",
    "constant",
    "conv",
    "conv_transpose",
    "convert",
    "einsum",
    "elementwise",
    "exp",
    "expand_dims",
    "full",
    "gather",
    "gelu",
    "group_norm",
    "hardmax",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "log_softmax",
    "log_sum",
    "log_sum_exp",
    "lp_pool",
    "mask_scores",
    "matmul",
    "max_pool",
    "max_pool_indices",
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
    "rms_norm",
    "rotary_embedding",
    "sigmoid",
    "slice_axis",
    "softmax",
    "split_channels",
    "squeeze",
    "standardize",
    "sum_of_powers",
    "take",
    "take_along_axis",
    "transpose",
    "unit_norm",
    "vector_norm",
    "where",
]
