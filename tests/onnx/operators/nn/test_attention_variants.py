"""TensorScatter, LinearAttention and FlexAttention, at symbolic sizes and with bad input."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import pumice
from tests.support.running import assert_close, normal, session, traces
from tests.support.single import Single

BOTH = pytest.mark.parametrize("profile", ["cpu", "gpu"])
FLEX = "ai.onnx.preview.FlexAttention"


def check(node, profile, *later):
    """It agrees with onnx.reference, and the `later` inputs do so without another trace."""
    ours, theirs = session(node.source, profile), ReferenceEvaluator(node.source)
    with traces() as traced:
        for feeds in map(node.feeds, (node.inputs, *later)):
            for result, expected in zip(
                ours.run(None, feeds), theirs.run(None, feeds), strict=True
            ):
                assert result.dtype == expected.dtype
                assert_close(result, expected)
    assert traced.call_count == 1


def scatter(starts, length=3, **attributes):
    inputs = [normal(2, 3, 6, 4), normal(2, 3, length, 4), np.array(starts)]
    return Single("TensorScatter", inputs, opset=24, **attributes)


@BOTH
def test_tensor_scatter(profile):
    check(scatter([0, 3]), profile, scatter([4, 1], 2).inputs)
    check(scatter([5, 2**40], mode="circular"), profile)
    check(scatter([6, 0], 0), profile)


@BOTH
@pytest.mark.parametrize("start", [4, -1, 2**32])
def test_tensor_scatter_checks_its_indices(profile, start):
    with pytest.raises(pumice.Error, match=r"'single'.*out of range"):
        scatter([0, start]).run(profile)


def linear(length, dtype="float32", heads=(4, 2), **attributes):
    q, k, v, decay, beta = (
        normal(2, length, width, dtype=dtype, seed=seed) / 2
        for seed, width in enumerate((16, 8, 6, 8, 1))
    )
    inputs = [q, k, v, normal(2, 2, 4, 3), -abs(decay), abs(beta)]
    options = {"q_num_heads": heads[0], "kv_num_heads": heads[1], **attributes}
    return Single("LinearAttention", inputs, results=[dtype, "float32"], opset=27, **options)


@pytest.mark.skipif(not onnx.defs.has("LinearAttention"), reason="this onnx lacks the operator")
@BOTH
def test_linear_attention(profile):
    check(linear(3), profile, linear(40).inputs)
    check(linear(1, "float16"), profile)


def modifier(nodes):
    return onnx.parser.parse_graph(f"modifier (float[] x) => (float[] y) {{ {nodes} }}")


HEADS = [normal(2, 4, 3, 8), normal(2, 2, 4, 8), normal(2, 2, 4, 2)]


@pytest.mark.skipif(
    not onnx.defs.has("FlexAttention", "ai.onnx.preview"), reason="this onnx lacks the operator"
)
@BOTH
def test_flex_attention(profile):
    modifiers = {"score_mod": modifier("y = Tanh(x)"), "prob_mod": modifier("y = Mul(x, x)")}
    check(Single(FLEX, HEADS, **modifiers), profile)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (scatter([0, 0], 7), "cannot write"),
        (scatter([0, 0], axis=0), "batch"),
        (scatter([0, 0], mode="spiral"), "spiral"),
        (linear(3, update_rule="delta"), "not the update rule"),
        (linear(3, heads=(3, 2)), "cannot share"),
        (linear(3, v_num_heads=2), "cannot group"),
        (linear(3, heads=(2, 1)), "state must be"),
        (Single(FLEX, HEADS, score_mod=modifier("y = ReduceMax(x)")), "a modifier must give"),
    ],
)
def test_bad_input(node, message):
    with pytest.raises(pumice.Error, match=message):
        node.run("cpu")
