"""Operators that the default domain took over later."""

from pumice import ops
from pumice.graph.host import host_number
from pumice.onnx.operators import indexing, rearranging, shaping
from pumice.onnx.operators.vision import sampling
from pumice.onnx.registry import operator
from pumice.ops import Value

operator("com.microsoft.GatherND")(indexing.gather_nd)
operator("com.microsoft.GridSample")(sampling.grid_sample)
operator("com.microsoft.Pad")(shaping.pad)
operator("com.microsoft.Trilu")(rearranging.trilu)


@operator("com.microsoft.ExpandDims")
def expand_dims(x: Value, axis: Value) -> Value:
    return ops.expand_dims(x, [int(host_number(axis))])


@operator("com.microsoft.Range")
def range_(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return shaping.range_(start, limit, delta or ops.constant(1, start.dtype))
