"""ONNX's own node tests, for every operator that Pumice has."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import pumice
from pumice.core import dtypes
from pumice.onnx import functions, operators, registry  # noqa: F401
from tests.support.running import reference, session

REFUSED = {  # the parts of operators that are refused by name, as the error words them
    "BatchNormalization": "training mode",
    "Dropout": "training mode",
}
# The expected values of these differ between releases of onnx, so onnxruntime gives them.
UNSETTLED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


def as_array(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def is_numeric(case):
    inputs, outputs = case.data_sets[0]
    arrays = [as_array(data) for data in (*inputs, *outputs)]
    return all(isinstance(x, np.ndarray | np.generic) and x.dtype in dtypes.ALL for x in arrays)


@functools.cache
def cases():
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            nodes = case.model.graph.node
            if len(nodes) == 1 and is_numeric(case):
                found.setdefault(nodes[0].op_type, []).append(case)
    return found


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("name", sorted({*registry.HANDLERS, *functions.BY_BODY}))
def test_operator(name, profile):
    if name not in cases():
        pytest.skip(f"onnx {onnx.__version__} has no node test of {name}")
    passed = 0
    for case in cases()[name]:
        inputs, outputs = (map(as_array, data) for data in case.data_sets[0])
        feeds = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
        source = case.model.SerializeToString()
        if case.name in UNSETTLED:
            outputs = reference(source, feeds)
        try:
            results = session(source, profile).run(None, feeds)
        except pumice.UnsupportedError as error:
            assert name in REFUSED and REFUSED[name] in str(error), case.name
            continue
        for result, expected in zip(results, outputs, strict=True):
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape), case.name
            if dtypes.is_float(result.dtype):
                # As in ONNX's own runner, bfloat16 may be one step off.
                rtol = max(case.rtol, 2**-6) if result.dtype == dtypes.BFLOAT16 else case.rtol
                wide = result.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(*wide, rtol, case.atol, err_msg=case.name)
            else:
                np.testing.assert_array_equal(result, expected, err_msg=case.name)
        passed += 1
    assert passed
