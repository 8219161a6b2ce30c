"""The LSTM that onnxruntime's dynamic quantiser leaves."""

from functools import partial
from typing import Any

from pumice.onnx.operators.microsoft.qlinear import dynamic_quantize_matmul
from pumice.onnx.operators.nn.recurrent import biases, lstm_of, row
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.recurrent import Map


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    cell: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Its weights are the transposes of LSTM's."""

    def maps(number: int) -> list[Map]:
        weights = (
            [row(part, number) for part in m] for m in ((w, w_scale, w_zero), (r, r_scale, r_zero))
        )
        return [
            partial(dynamic_quantize_matmul, b=codes, b_scale=scale, b_zero=zero, bias=bias)
            for (codes, scale, zero), bias in zip(weights, biases(b, number), strict=True)
        ]

    return lstm_of(maps, int(r.shape[1]), x, lengths, [hidden, cell], peepholes, **attributes)
