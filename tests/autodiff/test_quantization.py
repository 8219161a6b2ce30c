"""A gradient passes through weights that are dequantised, and not through quantisation."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.running import model

CODES = np.arange(6, dtype=np.uint8).reshape(3, 2)
X = np.array([[0.5, 1, 2]], np.float32)
DEQUANTIZED = "w = DequantizeLinear(codes, scale, zero)"
QUANTIZED = {
    "dynamic": """q, s, z = DynamicQuantizeLinear(x)
        total = MatMulInteger(q, codes, z)
        steps = Cast<to=1>(total)
        y = Mul(steps, s)""",
    "pairs": f"""q = QuantizeLinear(x, scale, zero)
        near = DequantizeLinear(q, scale, zero)
        {DEQUANTIZED}
        y = MatMul(near, w)""",
    "integers": """q = QuantizeLinear(x, scale, zero)
        total = QLinearMatMul(q, scale, zero, codes, scale, zero, scale, zero)
        flat = Flatten(total)
        y = DequantizeLinear(flat, scale, zero)""",
}


def total_of(body):
    text = f"(float[1,3] x) => (float[1,2] y) {{ {body} }}"
    scale, zero = np.array(0.5, np.float32), np.array(0, np.uint8)
    session = pumice.InferenceSession(
        model(text, codes=CODES, scale=scale, zero=zero), device="cpu"
    )
    session.run(None, {"x": X})
    return lambda x: xp.sum(session.run(None, {"x": x})[0])


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_model(name):
    total = total_of(QUANTIZED[name])
    with pytest.raises(pumice.UnsupportedError, match="quantisation"):
        np.asarray(pumice.grad(total)(X))
    found = pumice.grad(lambda x: total(pumice.stop_gradient(x)) * x[0, 0])(X)
    np.testing.assert_array_equal(found, [[float(total(xp.asarray(X))), 0, 0]])


def test_dequantized_weights():
    found = pumice.grad(total_of(f"{DEQUANTIZED}\ny = MatMul(x, w)"))(X)
    np.testing.assert_array_equal(found, [CODES.sum(1) / 2])


def test_arrays():
    with pytest.raises(pumice.UnsupportedError, match="quantisation"):
        np.asarray(pumice.grad(lambda x: xp.sum(xp.dequantize(xp.quantize(x, "int8"))))(X))
    weights = xp.quantize(X, "int8")
    found = pumice.grad(lambda x: xp.sum(x * xp.dequantize(weights)))(X)
    np.testing.assert_array_equal(found, xp.dequantize(weights))
