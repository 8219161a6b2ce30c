"""The activations, products and norms of com.microsoft, against onnxruntime."""

import numpy as np
import pytest

import pumice
from tests.support.running import assert_close, normal
from tests.support.single import Single

BOTH = pytest.mark.parametrize("profile", ["cpu", "gpu"])
X, SKIP = normal(2, 3, 8), normal(2, 3, 8, seed=1)
GAMMA, BETA, BIAS = normal(3, 8)
IDS = np.int32([[4, 0, 9], [1, 1, 7]])
EMBEDDED = ["float32", "int32", "float32"]
CONV = [normal(2, 4, 6, 5), normal(6, 2, 3, 3), normal(6)]


def node(name, *inputs, **options):
    return Single(f"com.microsoft.{name}", inputs, **options)


def embedding(ids=IDS, segments=IDS % 2, mask=None, positions=None):
    tables = normal(10, 8), normal(5, 8), None if segments is None else normal(2, 8)
    inputs = ids, segments, *tables, GAMMA, BETA, mask, positions
    return node("EmbedLayerNormalization", *inputs, results=EMBEDDED, fixed=True)


CASES = {
    "gelu": node("Gelu", X),
    "bias gelu": node("BiasGelu", X, BIAS),
    "fast gelu": node("FastGelu", X, BIAS),
    "quick gelu": node("QuickGelu", X),
    "quick gelu extremes": node("QuickGelu", np.float32([np.nan, np.inf, 200, -200]), alpha=1.0),
    "skip": node("SkipLayerNormalization", X, SKIP, GAMMA, BETA, BIAS, outputs=4),
    "shared skip": node("SkipLayerNormalization", X, SKIP[0], GAMMA, epsilon=0.1),
    "skip rms": node("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA, BIAS, outputs=4),
    "rms": Single("SimplifiedLayerNormalization", [X, SKIP[0]], axis=1),
    "embedding": embedding(mask=np.int32([[1, 1, 0], [1, 0, 1]])),
    "embedding by position": embedding(segments=None, positions=np.int32([[4, 2, 2]])),
    "matmul": node("FusedMatMul", X, SKIP, transB=1, alpha=0.25),
    "conv": node("FusedConv", *CONV, normal(2, 6, 4, 3), group=2, activation="Relu"),
    "grid": node("GridSample", CONV[0], normal(2, 3, 4, 2), padding_mode="border"),
    "trilu": node("Trilu", X, np.array(1), upper=0),
    "expand": node("ExpandDims", X, np.int32(-2)),
    "gather": node("GatherND", X, np.int32([[1, 2], [0, 1]])),
    "pad": node("Pad", X, np.array([[0, 1, 2, 1, 0, 3]]), np.float32([7])),
    "range": node("Range", np.int32(2), np.int32(7)),
}
ON_BOTH = ("quick gelu extremes", "skip", "skip rms", "embedding")


@pytest.mark.parametrize(
    ("case", "profile"), [*((case, "cpu") for case in CASES), *((case, "gpu") for case in ON_BOTH)]
)
def test_operator(case, profile):
    CASES[case].check(profile)


@BOTH
def test_skip_norm_of_large_float16(profile):
    """The squares are beyond float16."""
    inputs = [x.astype(np.float16) for x in (X * 800, SKIP * 800, GAMMA)]
    for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        node(name, *inputs).check(profile, [inputs[0][:, :2], inputs[1][:, :2], inputs[2]])


@BOTH
@pytest.mark.parametrize("has_segments", [True, False])
def test_quantized_embedding(profile, has_segments):
    random = np.random.default_rng(0)
    codes = [random.integers(0, 256, shape, np.uint8) for shape in [(600, 8), (5, 8), (2, 8), 8, 8]]
    scales, zeros = [*np.float32([1, 2, 3, 4, 5]) / 100], [*np.uint8([128, 100, 7, 90, 200])]
    if not has_segments:
        codes[2] = scales[2] = zeros[2] = None
    inputs = IDS, IDS % 2 if has_segments else None, *codes, IDS % 2, *scales, *zeros
    node("QEmbedLayerNormalization", *inputs, results=EMBEDDED[:2], fixed=True).check(profile)


def test_empty():
    assert node("SkipLayerNormalization", X[:0], SKIP[:0], GAMMA).run("cpu")[0].shape == (0, 3, 8)
    result, counts, _ = embedding(IDS[:, :0], IDS[:, :0], IDS[:, :0]).run("cpu")
    assert (result.shape, counts.tolist()) == ((2, 0, 8), [0, 0])


@pytest.mark.parametrize("flags", list(np.ndindex(2, 2, 2, 2)))
def test_fused_matmul(flags):
    attributes = dict(zip(("transA", "transB", "transBatchA", "transBatchB"), flags, strict=True))
    node("FusedMatMul", normal(3, 3, 3, 3), normal(3, 3, 3, 3, seed=1), **attributes).check("cpu")


def test_transpose_matmul_of_a_vector():
    node("TransposeMatMul", BIAS, X, transA=1, transB=1).check("cpu")


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Elu", {"alpha": 0.5}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("LeakyRelu", {"alpha": 0.2}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 0.4}),
        ("ScaledTanh", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.5, "gamma": 1.1}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
    ],
)
def test_fused_gemm(activation, parameters):
    named = {f"activation_{name}": value for name, value in parameters.items()}
    options = {"transB": 1, "alpha": 0.5, "beta": 2.0, "activation": activation, **named}
    node("FusedGemm", X[0], SKIP[0], BIAS[:3], **options).check("cpu")


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])],
)
def test_fused_conv(activation, parameters):
    options = {"activation": activation, "activation_params": parameters}
    node("FusedConv", *CONV, group=2, pads=[1, 0, 1, 2], **options).check("cpu")


# onnxruntime has the rest only for GPUs, so its other operators give the expected values.


def test_bias_add():
    assert_close(*node("BiasAdd", X, BIAS, SKIP).run("cpu"), X + BIAS + SKIP)


@BOTH
def test_bias_split_gelu(profile):
    left, right = np.split(X + BIAS, 2, -1)
    expected = left * node("Gelu", right).expected()[0]
    assert_close(*node("BiasSplitGelu", X, BIAS).run(profile), expected)


def test_gemm_fast_gelu():
    expected = node("FastGelu", X @ normal(8, 8), BIAS).expected()
    assert_close(*node("GemmFastGelu", X, normal(8, 8), BIAS).run("cpu"), *expected)


@pytest.mark.parametrize(("inner", "shape"), [(1, (2, 1, 1, 5)), (0, (1, 3, 4, 5)), (0, (4, 5))])
def test_bias_softmax(inner, shape):
    x, bias = normal(2, 3, 4, 5), normal(*shape)
    results = node("BiasSoftmax", x, bias, axis=3, is_inner_broadcast=inner).run("cpu")
    assert_close(*results, *Single("Softmax", [x + bias]).expected())


def test_nhwc_conv():
    x, weights = (np.moveaxis(x, 1, -1) for x in CONV[:2])
    options = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 2]}
    (result,) = node("NhwcConv", x, weights, CONV[2], **options).run("cpu")
    assert_close(np.moveaxis(result, -1, 1), *Single("Conv", CONV, **options).expected())


@BOTH
@pytest.mark.parametrize(
    ("last", "dtype", "skip"), [(1, "float16", (2, 8)), (0, "float32", (2, 8, 3, 4))]
)
def test_group_norm(profile, last, dtype, skip):
    x, skip, bias = normal(2, 8, 3, 4, dtype=dtype), normal(*skip, dtype=dtype), BIAS.astype(dtype)
    total = x.astype(float) + skip.reshape(2, 8, *skip.shape[2:] or (1, 1))
    total += bias[:, None, None]
    groups = total.reshape(2, 2, -1)
    groups = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1)[..., None] + 1e-5)
    y = groups.reshape(x.shape) * GAMMA[:, None, None] + BETA[:, None, None]

    def laid(x):
        return np.moveaxis(x, 1, -1) if last else x

    options = {"groups": 2, "channels_last": last}
    fused = node(
        "SkipGroupNorm", laid(x), GAMMA, BETA, skip, bias, outputs=2, activation=1, **options
    )
    result, added = fused.run(profile)
    assert_close(added, laid(total))
    assert_close(result, laid(y / (1 + np.exp(-y))))
    plain = node("GroupNorm", added, GAMMA, BETA, activation=0, **options)
    assert_close(*plain.run(profile), laid(y))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (embedding(IDS + 1), "out of range"),
        (embedding(IDS - 1), "out of range"),
        (embedding(np.tile(IDS, 2), None), "out of range"),
        (node("BiasGelu", BIAS, X), "cannot broadcast"),
        (node("BiasSplitGelu", X[..., :7], BIAS[:7]), "cannot halve"),
        (node("BiasSoftmax", X, normal(4, 8), axis=2, is_inner_broadcast=0), "cannot repeat"),
        (node("FusedConv", *CONV, group=2, activation="Warp"), "activation 'Warp'"),
        (node("FusedConv", *CONV, group=2, activation="Clip"), "invalid inputs or attributes"),
        (node("FusedMatMul", X[0], X[0], transBatchA=1), "no batch"),
    ],
)
def test_bad_input(bad, message):
    with pytest.raises(pumice.Error, match=message):
        bad.run("cpu")
