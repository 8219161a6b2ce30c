"""Codes of any type, and models whose inputs are declared from the arrays that they are fed."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from pumice.core import dtypes
from tests.support.running import session


def number(dtype):
    """ONNX's, for an element type."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def codes(*shape, dtype="uint8", seed=0):
    """Spread over all the finite values of `dtype`."""
    dtype, rng = np.dtype(dtype), np.random.default_rng([seed, *shape])
    if "int" in dtype.name:
        info = ml_dtypes.iinfo(dtype)
        return np.asarray(rng.integers(info.min, info.max + 1, shape)).astype(dtype)
    every = np.arange(2 ** dtypes.bits(dtype), dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        return np.asarray(rng.choice(every[np.isfinite(every)], shape))


def scales(*shape, dtype="float32", seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(0.01, 0.03, shape), dtype)


def graph(nodes, feeds, outputs, opset=21, **weights):
    """`nodes` are in ONNX's text form, and `outputs` are dtypes by name. No size is fixed."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    proto = onnx.parser.parse_model(f"{header} g () => () {{{nodes}}}")
    for name, x in feeds.items():
        sizes = [f"{name}{axis}" for axis in range(x.ndim)]
        proto.graph.input.append(helper.make_tensor_value_info(name, number(x.dtype), sizes))
    for name, dtype in outputs.items():
        proto.graph.output.append(helper.make_tensor_value_info(name, number(dtype), None))
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items() if x is not None
    )
    return proto.SerializeToString()


def node(call, dtype, x, *others, opset=21):
    """A model of `call`, such as "Cast<to=1>", and its feeds: `x`. The others are weights."""
    weights = {f"w{i}": other for i, other in enumerate(others)}
    names = ", ".join(["x", *('""' if w is None else name for name, w in weights.items())])
    return graph(f"y = {call}({names})", {"x": x}, {"y": dtype}, opset, **weights), {"x": x}


def run(source, feeds, profile):
    return session(source, profile).run(None, feeds)[0]
