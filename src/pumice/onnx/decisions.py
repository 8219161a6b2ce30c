"""Finds the tensors whose last bits decide something discrete, such as a comparison or an index.

16-bit floats are computed in float32. These tensors are rounded where they are made, so that the
decision and all their other users see one value: `a - Floor(a)` is never negative.
"""

from onnx import TensorProto

from pumice.onnx.loading.graphs import OnnxGraph, OnnxNode

_DISCRETE = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "Sign", "NonZero"),
    *("Floor", "Ceil", "Round", "Mod", "QuantizeLinear", "DynamicQuantizeLinear", "OneHot"),
    *("ArgMax", "ArgMin", "TopK", "Hardmax", "Unique", "NonMaxSuppression"),
    *("ThresholdedRelu", "Shrink"),
}
_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE}
# Models count on these to give exact ties. The search ends at any other operator: a long sum or an
# elementary function has an error of its own, and its operands may need the range of float32.
_EXACT = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Sum", "Relu", "Clip", "Where"),
    *("Cast", "CastLike", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"),
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Concat", "Pad", "Gather", "GatherElements", "GatherND"),
}


def decides(node: OnnxNode) -> bool:
    if node.operator == "Cast":
        return node.attributes.get("to") not in _FLOATS
    return node.operator in _DISCRETE or (node.operator == "MaxPool" and len(node.outputs) > 1)


def decisive_tensors(graph: OnnxGraph) -> set[str]:
    names: set[str] = set()
    for node in reversed(graph.nodes):
        if decides(node) or (node.operator in _EXACT and not names.isdisjoint(node.outputs)):
            names.update(node.inputs)
        for inner in node.attributes.values():
            if isinstance(inner, OnnxGraph):
                names |= decisive_tensors(inner).intersection(inner.captures)
    return names
