"""Checks ResNet-50 and MiniLM against onnxruntime, when a limit forces them over several devices.

Usage: python tools/check_splits.py vulkan:0 webgpu:0 cpu
It takes the first two devices, and then all. ResNet-50 has random weights.
"""

import sys

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import pumice

TOLERANCE = 1e-4
rng = np.random.default_rng(0)


def resnet50():
    nodes, weights = [], {"head": rng.standard_normal((2048, 1000), np.float32)}

    def conv(x, inputs, outputs, side, stride=1):
        name, shape = f"c{len(nodes)}", (outputs, inputs, side, side)
        weights[f"{name}w"] = rng.standard_normal(shape, np.float32) / (inputs**0.5 * side)
        weights[f"{name}b"] = rng.standard_normal(outputs, np.float32) / 10
        how = f"pads={[side // 2] * 4}, strides={[stride] * 2}"
        return node(f"Conv<{how}>({x}, {name}w, {name}b)")

    def node(call):
        nodes.append(f"{(name := f'n{len(nodes)}')} = {call}")
        return name

    stem = node(f"Relu({conv('x', 3, 64, 7, 2)})")
    x, inputs = node(f"MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>({stem})"), 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(count):
            stride = 2 if block == 0 and width > 64 else 1
            y = node(f"Relu({conv(x, inputs, width, 1)})")
            y = conv(node(f"Relu({conv(y, width, width, 3, stride)})"), width, 4 * width, 1)
            skip = x if block else conv(x, inputs, 4 * width, 1, stride)
            x, inputs = node(f"Relu({node(f'Add({y}, {skip})')})"), 4 * width
    nodes.append(f"p = GlobalAveragePool({x})  f = Flatten(p)  y = MatMul(f, head)")
    graph = f"g (float[1,3,96,96] x) => (float[1,1000] y) {{ {' '.join(nodes)} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model.SerializeToString(), {"x": rng.standard_normal((1, 3, 96, 96), np.float32)}


def minilm():
    ids, mask = rng.integers(1000, 9000, (2, 24)), (np.arange(24) < [[24], [15]]).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def check(make, devices, mebibytes):
    """`mebibytes` has a limit for each device, and no fewer of them hold the model."""
    model, feeds = make()
    (expected,) = onnxruntime.InferenceSession(model).run(None, feeds)
    limits = {name: size << 20 for name, size in zip(devices, mebibytes, strict=True)}
    with pumice.InferenceSession(model, device=devices, memory_limit=limits) as session:
        (result,) = session.run(None, feeds)
        used = [stage.device for stage in session._report(feeds).stages]
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    print(f"{make.__name__} on {', '.join(used)}: relative error {error:.0e}", flush=True)
    return error <= TOLERANCE and set(used) == set(devices)


if __name__ == "__main__":
    names = sys.argv[1:4]
    cases = [
        (resnet50, (60, 60)),
        (minilm, (50, 50)),
        (resnet50, (40,) * 3),
        (minilm, (48, 28, 28)),
    ]
    passed = [check(make, names[: len(x)], x) for make, x in cases if len(x) <= len(names)]
    sys.exit(not passed or not all(passed))
