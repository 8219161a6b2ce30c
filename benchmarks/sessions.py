"""Small models written as text, and sessions on devices that are masked or watched."""

from dataclasses import replace
from unittest import mock

import numpy as np
import onnx

import pumice
from pumice.runtime import discovery

MASKS = {
    "no matrices": {"subgroup_matrix": None},
}


def opened(name):
    return discovery.open_device(discovery.resolve(name))


def masked(features, mask):
    """What a lesser GPU would offer."""
    return replace(features, **MASKS.get(mask, {}))


def session_on(device, model):
    """`device` is a stand-in for one that `opened` gave."""
    with mock.patch.object(discovery, "open_device", return_value=device) as open_device:
        session = pumice.InferenceSession(model, device=device.info.id)
    open_device.assert_called()
    return session


def parsed(text, **weights):
    imports = '["" : 23, "com.microsoft" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 11, opset_import: {imports}> graph {text}")
    arrays = (onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    model.graph.initializer.extend(arrays)
    return model.SerializeToString()


def resident(device, array):
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    copy = parsed(f"({kind}[] x) => ({kind}[] y) {{ y = Max(x, x) }}")
    return pumice.InferenceSession(copy, device=device).run_on_device(None, {"x": array})[0]


def reference(model):
    """onnxruntime on the CPU, which shares the cores with others."""
    import onnxruntime as ort

    settings = ort.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 2, 3
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry("session.x64quantprecision", "1")  # AVX2's int8 saturates
    return ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
