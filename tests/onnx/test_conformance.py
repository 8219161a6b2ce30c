"""ONNX's own node tests: every one whose inputs and outputs are numeric tensors."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import pumice
from pumice.core import dtypes
from tests.onnx import unpassed
from tests.support.running import reference, session
from tests.support.sweeps import exhaustive


def collect():
    """Those whose inputs and outputs are numeric tensors, and those with containers of them."""
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    plain, contained = {}, {}
    for case in found:
        types = [info.type for info in (*case.model.graph.input, *case.model.graph.output)]
        if not any(f"elem_type: {onnx.TensorProto.STRING}\n" in str(type_) for type_ in types):
            kind = plain if all(type_.HasField("tensor_type") for type_ in types) else contained
            kind[case.name.removeprefix("test_")] = case
    return plain, contained


CASES, WITH_CONTAINERS = collect()
IS_OLD = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)


def as_array(data):
    return (
        onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)
    )


def parts(case, convert=as_array):
    inputs, outputs = ([*map(convert, data)] for data in case.data_sets[0])
    feeds = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
    return case.model.SerializeToString(), feeds, outputs


def compare(result, expected, case):
    """As ONNX's own executor does, where bfloat16 may be one step off."""
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected)
        return
    rtol = max(case.rtol, 2**-6) if result.dtype == dtypes.BFLOAT16 else case.rtol
    with np.errstate(invalid="ignore"):
        wide = result.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(*wide, rtol, case.atol)


def on(profile, names, repeats):
    """`repeats` takes a position and a name, and says whether that case is exhaustive."""
    return [
        pytest.param(name, profile, marks=exhaustive if repeats(i, name) else ())
        for i, name in enumerate(names)
    ]


# WebGPU and CUDA take a sample. With PUMICE_TEST_BACK_END, either takes them all.
NODES = [
    *on("gpu", sorted(CASES), lambda *_: False),
    *on("cpu", sorted(CASES), lambda _, name: "_expanded" in name),
    *on("compiled", sorted(CASES), lambda _, name: "_expanded" in name),
    *on("avx2", sorted(CASES), lambda i, _: i % 16),
    *on("webgpu", sorted(CASES)[::16], lambda i, _: i % 2),
    *on("cuda", sorted(CASES)[8::32], lambda i, _: i % 4),
]


@pytest.mark.parametrize(("name", "profile"), NODES)
def test_node(name, profile):
    case = CASES[name]
    source, feeds, outputs = parts(case)
    if name in unpassed.REFUSED:
        with pytest.raises(pumice.UnsupportedError, match=unpassed.REFUSED[name]):
            session(source, profile).run(None, feeds)
        return
    results = session(source, profile).run(None, feeds)
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in outputs]
    if name in unpassed.RANDOM:
        return  # test_random.py checks their distributions
    if name in unpassed.DISPUTED or (name in unpassed.CORRECTED and IS_OLD):
        outputs = reference(source, feeds)
    if re.match(r"cast(like)?_FLOAT(16)?_to_U?INT[24]", name):
        # ONNX takes these from ml_dtypes, in which a float out of range wrapped before 0.7.
        outputs[0] = outputs[0].copy()
        outputs[0][outputs[0].astype(np.float32) != np.trunc(feeds["input"])] = 0
    for result, expected in zip(results, outputs, strict=True):
        if name in unpassed.ROUNDING or (name in unpassed.ROUNDING_ON_GPU and profile != "cpu"):
            noise = np.finfo(expected.dtype).eps * abs(expected).max()
            np.testing.assert_allclose(result, expected, case.rtol, noise)
        else:
            compare(result, expected, case)


@pytest.mark.parametrize("name", sorted((unpassed.ROUNDING | unpassed.DISPUTED) & CASES.keys()))
@pytest.mark.skipif(IS_OLD, reason="the list is that of onnx 1.24")
def test_what_is_listed_as_off_is_so_in_onnxruntime_too(name):
    source, feeds, outputs = parts(CASES[name])
    for results in (session(source, "cpu").run(None, feeds), reference(source, feeds)):
        with pytest.raises(AssertionError):
            compare(results[0], outputs[0], CASES[name])


def as_object(data):
    return data and [*map(as_array, data)] if isinstance(data, list | None) else as_array(data)


@pytest.mark.parametrize("profile", ["cpu", "compiled", "gpu"])
@pytest.mark.parametrize("name", sorted(WITH_CONTAINERS))
def test_node_with_sequences_or_optionals(name, profile):
    case = WITH_CONTAINERS[name]
    source, feeds, outputs = parts(case, as_object)
    for result, expected in zip(session(source, profile).run(None, feeds), outputs, strict=True):
        assert type(result) is type(expected)
        for pair in zip(
            *(x if isinstance(x, list) else [x] for x in (result, expected)), strict=True
        ):
            assert pair[0].shape == pair[1].shape
            compare(*pair, case)


def test_at_least_95_in_100_pass():
    listed = {*unpassed.REFUSED, *unpassed.RANDOM, *unpassed.DISPUTED}
    listed |= unpassed.ROUNDING | unpassed.ROUNDING_ON_GPU
    assert len(listed & CASES.keys()) <= 0.05 * len(CASES)
