"""Matmuls, convolutions and attention, in each dtype and precision."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import pumice.array as xp
from pumice import nn
from pumice.cli.selftest.checks.common import (
    LIMITS,
    Check,
    Findings,
    for_dtype,
    integers,
    normal,
    put,
    run_model,
    softmax,
)
from pumice.cli.selftest.findings import close, exact
from pumice.compiler.options import Precision
from pumice.core.dtypes import NDArray

_PRECISIONS: dict[Precision, tuple[float, str]] = {
    "high": (1e-5, "bfloat16 matrices"),
    "half": (1e-3, "float16"),
}
"""The limit of each, and the feature without which it is only "exact" again."""
# M, K and N. Each gets other tiles, and the one with a long K uses split-K.
_ALIGNED, _RAGGED, _LONG_K, _LARGE = (
    (256, 128, 256),
    (203, 157, 171),
    (40, 4093, 36),
    (2048, 64, 2048),
)
_MATMUL = "(float[m,k] a, float[k,n] b) => (float[m,n] y) { y = MatMul(a, b) }"
_CONV = """(float[2,32,29,31] x, float[72,32,3,3] w) => (float[2,72,29,31] y) {
    y = Conv<pads = [1, 1, 1, 1]>(x, w)
}"""
_ATTENTION = """(float[2,4,n,64] q, float[2,4,n,64] k, float[2,4,n,64] v) => (float[2,4,n,64] y) {
    y = Attention(q, k, v)
}"""


def matmuls(sizes: tuple[tuple[int, int, int], ...], device: str, dtype: str) -> Findings:
    for rows, inner, columns in sizes:
        a, b = normal(rows, inner, dtype=dtype), normal(inner, columns, dtype=dtype)
        result = put(device, a, dtype) @ put(device, b, dtype)
        yield close(f"{rows}x{inner}x{columns}", result, a @ b, LIMITS[dtype])


def integer_matmuls(device: str, dtype: str) -> Findings:
    a, b = integers(67, 45, dtype=dtype), integers(45, 71, dtype=dtype)
    yield exact("67x45x71", put(device, a, dtype) @ put(device, b, dtype), a @ b)


def fused_matmul(device: str) -> Findings:
    a, b, bias = normal(3, 45, 67), normal(3, 71, 45), normal(71)
    result = nn.relu(put(device, a).mT @ put(device, b).mT + put(device, bias))
    expected = np.maximum(a.mT @ b.mT + bias, 0)
    yield close("batched, transposed, with bias and ReLU", result, expected, LIMITS["float32"])


def quantized(device: str) -> Findings:
    x, weights = normal(1, 256), normal(67, 256)
    # With 7 in each block, the scales are 1 and the codes are the numbers themselves.
    weights = np.rint(weights * 2).clip(-7, 7)
    weights[:, ::32] = 7
    packed = xp.quantize(put(device, weights), "int4", block=32)
    yield close("1x256x67", packed @ put(device, x.T), weights @ x.T, LIMITS["float32"])


def convolutions(device: str, dtype: str) -> Findings:
    for channels, size, stride in ((16, 16, 1), (5, 23, 2)):
        x, w = normal(2, channels, size, size, dtype=dtype), normal(24, channels, 3, 3, dtype=dtype)
        layer = nn.Conv(channels, 24, 3, stride=stride, padding=1, bias=False)
        layer.weight = put(device, w, dtype)
        expected = _convolved(x, w)[..., ::stride, ::stride]
        subject = f"{list(x.shape)}, stride {stride}"
        yield close(subject, layer(put(device, x, dtype)), expected, LIMITS[dtype])


def depthwise(device: str) -> Findings:
    for channels, size in ((32, 16), (7, 19)):
        x, w = normal(2, channels, size, size), normal(channels, 1, 3, 3)
        layer = nn.Conv(channels, channels, 3, padding=1, groups=channels, bias=False)
        layer.weight = put(device, w)
        expected = np.einsum("nchwij,cij->nchw", _windows(x), w[:, 0])
        yield close(str(list(x.shape)), layer(put(device, x)), expected, LIMITS["float32"])


def attentions(device: str, dtype: str) -> Findings:
    for queries, keys, head_size in ((128, 128, 64), (37, 77, 40), (1, 1031, 64)):
        lengths = enumerate((queries, keys, keys))
        q, k, v = (normal(2, 3, n, head_size, dtype=dtype, seed=seed) for seed, n in lengths)
        result = nn.attention(*(put(device, x, dtype) for x in (q, k, v)), causal=True)
        mask = np.where(np.tri(queries, keys, keys - queries), 0, -np.inf)
        expected = softmax(q @ k.mT / np.sqrt(head_size) + mask) @ v
        yield close(f"{queries} queries, {keys} keys", result, expected, LIMITS[dtype])


def matmuls_at(precision: Precision, device: str) -> Findings:
    for rows, inner, columns in (_ALIGNED, _RAGGED, _LONG_K, _LARGE):
        a, b = normal(rows, inner), normal(inner, columns)
        a[1, 1], a[2, 2] = np.inf, np.nan  # splitting an infinity into pieces gives NaN
        result = _run(device, _MATMUL, precision, a=a, b=b)
        yield close(f"{rows}x{inner}x{columns}", result, a @ b, _PRECISIONS[precision][0])


def convolution_at(precision: Precision, device: str) -> Findings:
    x, w = normal(2, 32, 29, 31), normal(72, 32, 3, 3)
    result = _run(device, _CONV, precision, x=x, w=w)
    yield close(str(list(x.shape)), result, _convolved(x, w), _PRECISIONS[precision][0])


def attentions_at(precision: Precision, device: str) -> Findings:
    for length in (256, 197):
        q, k, v = (normal(2, 4, length, 64, seed=seed) for seed in range(3))
        result = _run(device, _ATTENTION, precision, q=q, k=k, v=v)
        limit = 2 * _PRECISIONS[precision][0]  # for two matmuls
        yield close(f"length {length}", result, softmax(q @ k.mT / 8) @ v, limit)


def _run(device: str, text: str, precision: Precision, **feeds: NDArray) -> NDArray:
    return run_model(device, text, precision, **{k: x.astype(np.float32) for k, x in feeds.items()})


def _windows(x: NDArray) -> NDArray:
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    return np.asarray(sliding_window_view(padded, (3, 3), (2, 3)))


def _convolved(x: NDArray, w: NDArray) -> NDArray:
    return np.asarray(np.einsum("nchwij,ocij->nohw", _windows(x), w, optimize=True))


_every_tile = partial(matmuls, (_ALIGNED, _RAGGED, _LONG_K, _LARGE))
_small_tiles = partial(matmuls, (_ALIGNED, _RAGGED))
_matvecs = partial(matmuls, ((1, 1024, 512), (1, 771, 203), (203, 771, 1)))
_IN_SESSIONS = {"matmul": matmuls_at, "conv": convolution_at, "attention": attentions_at}

BASIC = (
    for_dtype("matmul", _every_tile, "float32"),
    for_dtype("matvec", _matvecs, "float32"),
    for_dtype("conv", convolutions, "float32"),
    Check("depthwise", depthwise),
    for_dtype("attention", attentions, "float32"),
)
FURTHER = (
    *(
        Check(f"{name} {precision}", partial(run, precision), (feature,))
        for name, run in _IN_SESSIONS.items()
        for precision, (_, feature) in _PRECISIONS.items()
    ),
    Check("matmul fused", fused_matmul),
    *(for_dtype("matmul", _small_tiles, dtype) for dtype in ("float16", "bfloat16", "float64")),
    *(for_dtype("matmul", integer_matmuls, dtype) for dtype in ("int8", "int32", "int64")),
    for_dtype("matvec", _matvecs, "float16"),
    Check("matvec int4", quantized),
    for_dtype("conv", convolutions, "float16"),
    for_dtype("attention", attentions, "float16"),
)
