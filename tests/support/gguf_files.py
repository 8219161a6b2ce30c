"""Writes GGUF files with NumPy alone."""

import struct

import numpy as np

CODES = {
    "float32": 0, "float16": 1, "bfloat16": 30, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7,
    "q8_0": 8, "q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq2_xxs": 16,
    "iq4_nl": 20, "iq4_xs": 23, "mxfp4": 39,
}  # fmt: skip
VALUE_CODES = {
    "uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "uint32": 4, "int32": 5, "float32": 6,
    "bool": 7, "uint64": 10, "int64": 11, "float64": 12,
}  # fmt: skip
STRING, ARRAY = 8, 9


def string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def value(item):
    """Python's numbers take the types that llama.cpp expects. NumPy's keep their own."""
    if isinstance(item, str):
        return struct.pack("<I", STRING) + string(item)
    if isinstance(item, list) and all(isinstance(x, str) for x in item):
        return struct.pack("<IIQ", ARRAY, STRING, len(item)) + b"".join(map(string, item))
    array = np.asarray(item)
    if not isinstance(item, np.ndarray | np.generic):
        integer = "int32" if array.ndim or array.min() < 0 else "uint32"
        array = array.astype({"b": "bool", "i": integer, "f": "float32"}[array.dtype.kind])
    code = VALUE_CODES[array.dtype.name]
    head = struct.pack("<IIQ", ARRAY, code, array.size) if array.ndim else struct.pack("<I", code)
    return head + array.tobytes()


def described(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.shape, tensor, tensor.dtype.name
    shape, data, format = tensor if isinstance(tensor, tuple) else vars(tensor).values()
    return shape, data, format or data.dtype.name


def write_gguf(path, metadata, tensors, version=3):
    """A tensor is an array of floats, a `Weight`, or a tuple (shape, bytes as uint8, format)."""
    alignment, offset = int(metadata.get("general.alignment", 32)), 0
    tensors = {name: described(tensor) for name, tensor in tensors.items()}
    with open(path, "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(metadata)))
        for key, item in metadata.items():
            file.write(string(key) + value(item))
        for name, (shape, data, format) in tensors.items():
            layout = f"<I{len(shape)}QIQ"
            file.write(string(name))
            file.write(struct.pack(layout, len(shape), *shape[::-1], CODES[format], offset))
            offset += data.nbytes + -data.nbytes % alignment
        for _, data, _ in tensors.values():
            file.write(bytes(-file.tell() % alignment))
            file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8))
        file.write(bytes(-file.tell() % alignment))
    return path
