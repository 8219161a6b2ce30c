import tracemalloc

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from pumice.core.errors import ArgumentError, InputError, ShapeError, UnsupportedError
from pumice.ops.quant.encoders import ENCODERS, encode

pytestmark = pytest.mark.filterwarnings("error")
every_format = pytest.mark.parametrize("format", ENCODERS)

NORMAL = np.random.RandomState(0).standard_normal((256, 1024)).astype("f")
HEAVY = np.random.RandomState(0).standard_t(3, (256, 1024)).astype("f")
GGML_ERRORS = {
    "q4_0": (0.08588, 0.2225),
    "q4_1": (0.07818, 0.1752),
    "q5_0": (0.0427, 0.1151),
    "q5_1": (0.03783, 0.0848),
    "q8_0": (0.005351, 0.01502),
    "q2_k": (0.2961, 0.6084),
    "q3_k": (0.1507, 0.3273),
    "q4_k": (0.07129, 0.1599),
    "q5_k": (0.03613, 0.08206),
    "q6_k": (0.01774, 0.04507),
    "iq4_nl": (0.07621, 0.1768),
    "iq4_xs": (0.07679, 0.179),
    "mxfp4": (0.1149, 0.2461),
}
"""The RMS errors of ggml 0.12's `ggml_quantize_chunk` on those two, with no importance matrix."""


def error(array, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    decoded = gguf.dequantize(encode(array, format).reshape(len(array), -1), kind)
    return np.sqrt(np.mean(np.square(decoded - array, dtype=float)))


@every_format
def test_errors_are_no_larger_than_those_of_llama_cpp(format):
    for array, theirs in zip((NORMAL, HEAVY), GGML_ERRORS[format], strict=True):
        assert error(array, format) < 1.01 * theirs


@every_format
@pytest.mark.parametrize("scale", [0.01, 1000])
def test_errors_follow_the_scale(format, scale):
    assert error(NORMAL[:16] * scale, format) < 1.1 * scale * GGML_ERRORS[format][0]


@every_format
def test_degenerate_blocks(format):
    assert error(np.zeros((1, 256), "f"), format) == 0
    for tiny in (1e-9, 1e-24, 1e-40):
        assert error(NORMAL[:1] * tiny, format) < 2 * tiny + 1e-37
    for constant in (3, -3):
        assert error(np.full((1, 256), constant, "f"), format) < 0.02
    assert error(np.eye(4, 256, dtype="f"), format) < 0.003  # IQ4 has no level at 0
    assert error(np.abs(NORMAL[:4]), format) < 1.3 * GGML_ERRORS[format][0]


@pytest.mark.parametrize("dtype", [bfloat16, np.float16, np.float64])
def test_any_float_and_any_strides(dtype):
    view = NORMAL.astype(dtype).reshape(4, 64, 1024)[:, 16:]
    expected = encode(np.ascontiguousarray(view, "f").reshape(-1), "q4_k")
    np.testing.assert_array_equal(encode(view, "q4_k"), expected, strict=True)
    assert encode(view[:0], "q4_k").shape == (0,)


def test_memory_is_bounded():
    array = np.broadcast_to(NORMAL.astype("e"), (96, *NORMAL.shape))
    tracemalloc.start()
    try:
        packed = encode(array, "q8_0")
        assert tracemalloc.get_traced_memory()[1] < packed.nbytes + 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("array", "format", "kind", "message"),
    [
        (NORMAL, "iq2_xs", UnsupportedError, "'iq2_xs' is not one of"),
        (NORMAL[:, :32], "q4_k", ShapeError, "whole blocks of 256"),
        (np.ones(32, int), "q4_0", ArgumentError, "needs floats"),
        (np.full(32, np.nan), "q4_0", InputError, "NaN"),
        (np.full(32, 1e7), "q4_0", InputError, "float16 scale"),
    ],
)
def test_refusals(array, format, kind, message):
    with pytest.raises(kind, match=message):
        encode(array, format)
