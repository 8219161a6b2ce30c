"""What real GPUs and their drivers have been seen to get wrong, and software ones hide."""

import numpy as np

import pumice.array as xp
import pumice.lang as pl
from pumice import nn
from pumice.array.kernels.launching import kernel
from pumice.cli.selftest.checks.common import (
    LIMITS,
    Check,
    Findings,
    integers,
    normal,
    normalized,
    put,
    run_model,
    softmax,
)
from pumice.cli.selftest.findings import close, exact

_LIMIT = LIMITS["float32"]
_GROUPS = 70_001  # many GPUs start at most 65,535 along one axis
_RESIZE = """(float[1,1,1,41] x) => (float[1,1,1,12300] y) <float[4] scales = {1, 1, 1, 300}> {
    y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , scales)
}"""
_SPELLED_NORM = """(float16[5,96] x) => (float16[5,96] y)
<int64[1] last = {1}, float two = {2}> {
    mean = ReduceMean(x, last)  centered = Sub(x, mean)  squares = Pow(centered, two)
    variance = ReduceMean(squares, last)  deviation = Sqrt(variance)  y = Div(centered, deviation)
}"""


def nearest_resize(device: str) -> Findings:
    """A quotient of floats may land just under a whole number."""
    x = np.arange(41, dtype=np.float32).reshape(1, 1, 1, -1)
    yield exact("scale 300", run_model(device, _RESIZE, x=x), x.repeat(300, axis=-1))


def saturation(device: str) -> Findings:
    x = np.array([-13.24, -100, 100, 1, -1], np.float32).astype(np.float64)
    gelu = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    yield close("GELU by tanh", nn.gelu(put(device, x), approximate=True), gelu, _LIMIT)
    yield close("sigmoid", nn.sigmoid(put(device, x)), 1 / (1 + np.exp(-x)), _LIMIT)


def half_overflow(device: str) -> Findings:
    yield exact("tanh of 12 and -12", xp.tanh(put(device, [12, -12], "float16")), [1.0, -1.0])
    x = (normal(5, 96) * 800).astype(np.float16)
    result, expected = run_model(device, _SPELLED_NORM, x=x), normalized(x.astype(np.float64))
    yield close("layer norm with deviations near 800", result, expected, LIMITS["float16"])


def remainders(device: str) -> Findings:
    ours = put(device, x := [-1, -768, -769, 767], "int32")
    yield exact("modulo 768", ours % 768, np.mod(x, 768))
    yield exact("fmod 768", xp.fmod(ours, 768), np.fmod(x, 768))


def not_a_number(device: str) -> Findings:
    ours = put(device, x := np.array([np.nan, -np.inf, np.inf, -2, 3]))
    result = xp.stack([nn.relu(ours), ours.clip(-1, 1), xp.minimum(1, ours), xp.maximum(1, ours)])
    expected = [np.maximum(x, 0), x.clip(-1, 1), np.minimum(1, x), np.maximum(1, x)]
    yield exact("ReLU, clip, minimum and maximum", result, expected)
    yield exact("x * 0 and x - x", xp.stack([ours * 0, ours - ours]), [x * 0, x - x])


def cancellation(device: str) -> Findings:
    """A driver that reorders sums loses what these keep."""
    x = np.array([[40000.0, 40001, 40002, 40003]])
    yield close("layer norm near 40000", nn.LayerNorm(4)(put(device, x)), normalized(x), _LIMIT)
    ours = put(device, x := normal(1021).astype(np.float32))
    yield exact("(x + 4096) - 4096", (ours + 4096) - 4096, (x + 4096) - 4096)


def masked_rows(device: str) -> Findings:
    x, allowed = normal(1, 2, 19, 16), np.tri(19, k=-1, dtype=bool)
    scores = np.where(allowed, (x @ x.mT / 4).astype(np.float32), -np.inf).astype(np.float64)
    weights, ours = softmax(scores), put(device, x)
    yield close("softmax gives NaN", nn.softmax(put(device, scores)), weights, _LIMIT)
    result = nn.attention(ours, ours, ours, mask=put(device, allowed, "bool"))
    yield close("attention gives zeros", result, np.nan_to_num(weights) @ x, _LIMIT)


@kernel
def _number_groups(out: pl.Output) -> None:
    out[pl.group_id(0)] = pl.group_id(0)


def many_groups(device: str) -> Findings:
    out = xp.zeros(_GROUPS, xp.int32, device=device)
    _number_groups.launch(out, groups=_GROUPS, group=1)
    yield exact(f"{_GROUPS:,} of them", out, np.arange(_GROUPS))


def large_image(device: str) -> Findings:
    x = integers(3, 2160, 3840) >> 1
    yield exact("3x2160x3840, there and back", put(device, x, "int32") + 1, x + 1)


def barriers(device: str) -> Findings:
    """Each kernel reads what distant threads of the last one wrote, in memory that is reused."""
    ours = put(device, x := integers(509, 521), "int32")
    for _ in range(20):
        ours = (ours + xp.sum(ours, axis=0, dtype=xp.int32))[::-1].T.reshape(x.shape)
        x = (x + x.sum(axis=0, dtype=np.int32))[::-1].T.reshape(x.shape)
    yield exact("20 rounds", ours, x)


BASIC = (
    Check("pitfall nearest resize", nearest_resize),
    Check("pitfall saturation", saturation),
    Check("pitfall float16 overflow", half_overflow),
    Check("pitfall remainders", remainders),
    Check("pitfall NaN", not_a_number),
    Check("pitfall cancellation", cancellation),
    Check("pitfall masked rows", masked_rows),
    Check("pitfall many workgroups", many_groups),
    Check("pitfall large image", large_image),
    Check("pitfall barriers", barriers),
)
