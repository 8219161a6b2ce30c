"""Models of a node or two, whose inputs have symbolic sizes."""

from unittest import mock

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from pumice.onnx import translate
from tests.support.running import assert_close, model, reference, session

BOTH = pytest.mark.parametrize("profile", ["cpu", "gpu"])


def ints(*values):
    return np.array(values, np.int64)


def symbolic(body, feeds, outputs="float y", opset=21, fixed=(), **weights):
    """`fixed` names the axes, such as "x2", whose size is declared."""

    def declare(name, x):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        axes = {f"{name}{axis}": str(size) for axis, size in enumerate(x.shape)}
        shape = ",".join(size if axis in fixed else axis for axis, size in axes.items())
        return f"{kind.lower()}[{shape}] {name}".replace("[]", "")

    inputs = ", ".join(declare(name, x) for name, x in feeds.items())
    return model(f"({inputs}) => ({outputs.replace(' ', '[] ')}) {{ {body} }}", opset, **weights)


def run(body, profile, feeds, **options):
    results = session(symbolic(body, feeds, **options), profile).run(None, feeds)
    return results[0] if len(results) == 1 else results


def check(body, profile, *calls, rare=(), peer=reference, tolerance=None, **options):
    """All agree with `peer`. Of `calls` only the first may trace, and of the `rare` ones any."""
    source = symbolic(body, calls[0], **options)
    ours = session(source, profile)
    with mock.patch.object(translate, "_call", wraps=translate._call) as traced_node:
        for number, feeds in enumerate([*calls, *rare]):
            traced_node.reset_mock()
            for result, expected in zip(ours.run(None, feeds), peer(source, feeds), strict=True):
                assert_close(result, expected, tolerance)
            assert not (traced_node.called and 0 < number < len(calls))


def onnx_reference(source, feeds):
    return ReferenceEvaluator(source).run(None, feeds)
