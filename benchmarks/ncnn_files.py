"""Writes a ResNet in ncnn's format, with the layers and fusions that ncnn's own converter gives."""

from collections import Counter
from pathlib import Path

import onnx


def _layer(node, weights):
    """ncnn's name for it, and its parameters, which go by number."""
    given = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    match node.op_type:
        case "Conv":
            count, _, _, width = weights[0].shape
            window = f"1={width} 3={given['strides'][0]} 4={given['pads'][0]}"
            return "Convolution", f"0={count} {window} 5=1 6={weights[0].size}"
        case "MaxPool":
            window = f"1={given['kernel_shape'][0]} 2={given['strides'][0]} 3={given['pads'][0]}"
            return "Pooling", f"0=0 {window} 5=1"
        case "Gemm":
            return "InnerProduct", f"0={len(weights[0])} 1=1 2={weights[0].size}"
        case "ReduceMean" | "GlobalAveragePool":
            return "Pooling", "0=1 4=1"
    return {"Add": "BinaryOp", "Relu": "ReLU", "Reshape": "Flatten"}[node.op_type], ""


def write(path, folder):
    """The paths of the layers and of the weights. The input is called x, and the output y."""
    graph = onnx.load(path).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    nodes = [node for node in graph.node if node.op_type not in ("Shape", "Concat", "Constant")]
    nodes[-1].output[0] = "y"
    readers = Counter(name for node in nodes for name in node.input)
    lines, data, blobs = ["Input x 0 1 x"], [], {"x": ["x"]}
    for before, node in zip([None, *nodes], nodes, strict=False):
        sources, (name,) = [blobs[x].pop() for x in node.input if x in blobs], node.output
        weights = [
            stored[x] for x in node.input if node.op_type in ("Conv", "Gemm") and x in stored
        ]
        if node.op_type == "Relu" and before.op_type == "Conv" and sources == before.output:
            lines[-1] += " 9=1"
            (name,) = sources
        else:
            kind, parameters = _layer(node, weights)
            lines.append(f"{kind} {name} {len(sources)} 1 {' '.join(sources)} {name} {parameters}")
        if weights:  # four zeros stand for float32
            data += [bytes(4), *(x.astype("<f4").tobytes() for x in weights)]
        outlets = [name]
        if (count := readers[node.output[0]]) > 1:  # a blob may have one reader
            outlets = [f"{name}.{i}" for i in range(count)]
            lines.append(f"Split {name}.split 1 {count} {name} {' '.join(outlets)}")
        blobs[node.output[0]] = outlets
    counts = f"{len(lines)} {sum(int(line.split()[3]) for line in lines)}"
    Path(folder, "net.param").write_text("\n".join(["7767517", counts, *lines, ""]))
    Path(folder, "net.bin").write_bytes(b"".join(data))
    return str(Path(folder, "net.param")), str(Path(folder, "net.bin"))
