"""Transposed convolution, searches, norms, Einsum and attention, against onnxruntime or NumPy."""

from unittest import mock

import numpy as np
import onnx
import pytest

import pumice
from pumice.onnx import translate
from tests.support.running import assert_close, model, normal, reference, session

BOTH = pytest.mark.parametrize("profile", ["cpu", "gpu"])
INF, NAN = np.inf, np.nan


def layer(body, feeds, outputs="float y", opset=21, fixed=(), **weights):
    """Every size of the inputs is symbolic, but for the axes in `fixed`."""

    def declare(name, x):
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
        shape = (str(n) if axis in fixed else f"{name}{axis}" for axis, n in enumerate(x.shape))
        return f"{kind.lower()}[{','.join(shape)}] {name}".replace("[]", "")

    inputs = ", ".join(declare(name, x) for name, x in feeds.items())
    return model(f"({inputs}) => ({outputs.replace(' ', '[] ')}) {{ {body} }}", opset, **weights)


def run(body, profile, outputs="float y", opset=21, **feeds):
    results = session(layer(body, feeds, outputs, opset), profile).run(None, feeds)
    return results[0] if len(results) == 1 else results


def check(body, profile, *calls, **options):
    """Each call agrees with onnxruntime, and only the first one traces."""
    source = layer(body, calls[0], **options)
    ours = session(source, profile)
    with mock.patch.object(translate, "_call", wraps=translate._call) as traced_node:
        for number, feeds in enumerate(calls):
            traced_node.reset_mock()
            pairs = zip(ours.run(None, feeds), reference(source, feeds), strict=True)
            assert traced_node.called == (number == 0)
            for result, expected in pairs:
                assert result.dtype == expected.dtype
                assert_close(result, expected)


def two_sizes(*shape):
    """The second has another batch and other spatial sizes."""
    larger = [size if axis == 1 else size + 6 for axis, size in enumerate(shape)]
    return {"x": normal(*shape)}, {"x": normal(*larger)}


TRANSPOSED = {  # the input, the weights, the groups, the attributes
    "doubling": ((2, 4, 9), (4, 3, 3), 1, "strides=[2], pads=[1,1], output_padding=[1]"),
    "vocoder": ((2, 8, 5), (8, 4, 16), 1, "strides=[8], pads=[4,4]"),
    "no overlap": ((2, 8, 5, 4), (8, 4, 2, 2), 1, "strides=[2,2]"),
    "gaps": ((2, 3, 5, 4), (3, 2, 1, 2), 1, "strides=[2,5], output_padding=[1,3]"),
    "groups": ((2, 6, 5, 4), (6, 2, 4, 3), 3, "strides=[2,3], pads=[1,0,2,4]"),
    "depthwise": ((2, 4, 5, 4), (4, 1, 4, 4), 4, "strides=[2,2], pads=[1,1,1,1]"),
    "dilated": ((2, 2, 5, 4), (2, 3, 3, 3), 1, "strides=[1,2], dilations=[2,3], pads=[1,2,0,1]"),
    "common factors": ((2, 2, 5, 4), (2, 3, 3, 4), 1, "strides=[2,4], dilations=[4,6]"),
    "cut deep": ((2, 2, 9), (2, 3, 2), 1, "strides=[2], pads=[5,4]"),
    "upper": ((2, 2, 5, 4), (2, 3, 3, 4), 1, 'strides=[2,3], auto_pad="SAME_UPPER"'),
    "lower": ((2, 2, 5, 4), (2, 3, 3, 4), 1, 'strides=[2,3], auto_pad="SAME_LOWER"'),
    "3d": ((2, 4, 3, 4, 5), (4, 3, 2, 3, 3), 2, "strides=[2,1,2], pads=[0,1,1,0,1,0]"),
}


@pytest.mark.parametrize(
    ("name", "profile"),
    [*((name, "cpu") for name in TRANSPOSED), ("groups", "gpu"), ("depthwise", "gpu")],
)
def test_conv_transpose(name, profile):
    shape, filters, groups, attributes = TRANSPOSED[name]
    body = f"y = ConvTranspose<group={groups}, {attributes}>(x, w, b)"
    w, b = normal(*filters), normal(filters[1] * groups)
    check(body, profile, *two_sizes(*shape), fixed=[1], w=w, b=b)


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER"])
@pytest.mark.parametrize("length", [8, 9, 11, 12])
def test_conv_transpose_to_a_given_shape(length, auto_pad, opset):
    body = f'y = ConvTranspose<strides=[2], output_shape=[{length}], auto_pad="{auto_pad}">(x, w)'
    check(body, "cpu", {"x": normal(1, 2, 5), "w": normal(2, 3, 3)}, opset=opset)


LAYERS = [  # the opset, the node
    (13, "ReduceL1<axes=[1,-1]>(x)"),
    (13, "ReduceL2<axes=[2], keepdims=0>(x)"),
    (13, "ReduceSumSquare(x)"),
    (13, "ReduceLogSumExp<axes=[0,2], keepdims=0>(x)"),
    (21, "InstanceNormalization<epsilon=0.01>(x, scale, bias)"),
    (21, "GroupNormalization<num_groups=3>(x, scale, bias)"),
    (23, "RMSNormalization<axis=1>(x, column)"),
    (21, "LpNormalization<axis=1, p=1>(x)"),
    (21, "LpNormalization(x)"),
    (13, "MeanVarianceNormalization(x)"),
    (21, "LRN<size=3, alpha=0.5, bias=2.0>(x)"),
    (21, "LpPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,1], p=3>(x)"),
    (21, "GlobalLpPool(x)"),
    (11, "Hardmax<axis=2>(x)"),
    (13, "Hardmax<axis=2>(x)"),
]


@BOTH
@pytest.mark.parametrize(("opset", "node"), LAYERS)
def test_layer(opset, node, profile):
    weights = {"scale": normal(6), "bias": normal(6, seed=1), "column": normal(6, 1, 1)}
    check(f"y = {node}", profile, *two_sizes(2, 6, 5, 7), opset=opset, fixed=[1], **weights)


def test_group_norm_of_opset_18_scales_groups():
    x, s, b = normal(2, 6, 5), normal(3), normal(3, seed=1)
    old = run("y = GroupNormalization<num_groups=3>(x, s, b)", "cpu", opset=18, x=x, s=s, b=b)
    new = run(
        "y = GroupNormalization<num_groups=3>(x,s,b)", "cpu", x=x, s=s.repeat(2), b=b.repeat(2)
    )
    assert_close(old, new)


def test_lrn_of_even_size_looks_further_ahead():
    body = "y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x)"
    assert_close(run(body, "cpu", x=np.float32([[1, 2, 3]])), [[1 / 5, 2 / 13, 3 / 9]])


@BOTH
@pytest.mark.parametrize(
    "node",
    [
        "InstanceNormalization(x, s, b)",
        "GroupNormalization<num_groups=1>(x, s, b)",
        "MeanVarianceNormalization<axes=[2]>(x)",
    ],
)
def test_norms_far_from_zero(node, profile):
    steps = np.float32([[[0, 1, 2, 3]]])
    expected = (steps - 1.5) / np.sqrt(1.25)
    for x, kind in ((steps + 40000, "float"), (np.float16(steps * 800), "float16")):
        s, b = np.ones(1, x.dtype), np.zeros(1, x.dtype)
        assert_close(run(f"y = {node}", profile, f"{kind} y", x=x, s=s, b=b), expected, 1e-3)


@BOTH
def test_reductions_at_the_edges(profile):
    x = np.float32([[1000, 1000], [-INF, -INF], [INF, 1], [NAN, 1], [-INF, 3]])
    body = "y = ReduceLogSumExp<axes=[1], keepdims=0>(x)"
    assert_close(run(body, profile, opset=13, x=x), [1000 + np.log(2), -INF, INF, NAN, 3])
    assert_close(run(body, profile, opset=13, x=x[:2, :0]), [-INF, -INF])
    assert_close(run("y = ReduceL2(x)", profile, "float16 y", x=np.float16([3000, 4000])), [5000])
    x = np.float32([[0, 0], [3, -4]])
    assert_close(run("y = LpNormalization(x)", profile, x=x), [[0, 0], [0.6, -0.8]])
    assert_close(run("y = ReduceSumSquare<noop_with_empty_axes=1>(x)", profile, x=x), x * x)


@BOTH
@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
def test_searches_follow_numpy(name, profile):
    search = getattr(np, name.lower())
    node = f"{name}<axis=1, keepdims=0, select_last_index={{}}>(x)"
    body = f"y = {node.format(0)} z = {node.format(1)}"
    floats = np.float32([[1, NAN, INF, NAN], [2, 5, 5, 2], [-INF] * 4, [0, -0.0, 0, -0.0]])
    for x in (floats, np.int64([[0, 1, -1, 1], [3, 2, 2, 3]]) + 2**40, floats[:, :1]):
        first, last = run(body, profile, "int64 y,int64 z", x=x)
        assert_close(first, search(x, 1))
        assert_close(last, x.shape[1] - 1 - search(x[:, ::-1], 1))


@BOTH
def test_search_of_a_long_computed_row(profile):
    calls = ({"x": normal(2, length)} for length in (30011, 50021))
    check("t = Mul(x, x) y = ArgMax<axis=-1>(t)", profile, *calls, outputs="int64 y")


@BOTH
@pytest.mark.parametrize("order", [0, 1])
def test_max_pool_indices(order, profile):
    attributes = "kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], dilations=[1,2], ceil_mode=1"
    body = f"y, i = MaxPool<{attributes}, storage_order={order}>(x)"
    calls = ({"x": np.round(feeds["x"])} for feeds in two_sizes(2, 3, 6, 8))
    check(body, profile, *calls, outputs="float y,int64 i")


def test_max_pool_never_points_at_padding():
    body = "y, i = MaxPool<kernel_shape=[2], pads=[1,1]>(x)"
    _, indices = run(body, "cpu", "float y,int64 i", x=np.float32([[[-INF, -INF, -INF]]]))
    assert_close(indices, [[[0, 0, 1, 2]]])


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "iji,jk,k->ki": [(3, 4, 3), (4, 5), (5,)],
    "bn, anm, bm -> ba": [(2, 3), (4, 3, 5), (2, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "ij,jk->ik": [(3, 1), (4, 2)],
    "ab,bc->ca": [(3, 0), (0, 2)],
    "a...b,c->...c": [(2, 3, 4), (5,)],
    "bA": [(2, 3)],
    "iii": [(3, 3, 3)],
    "i,j": [(3,), (4,)],
    ",i->i": [(), (4,)],
}


@pytest.mark.parametrize(
    ("equation", "profile"), [*((text, "cpu") for text in EQUATIONS), ("iji,jk,k->ki", "gpu")]
)
def test_einsum(equation, profile):
    feeds = {name: normal(*shape) for name, shape in zip("abc", EQUATIONS[equation], strict=False)}
    result = run(f'y = Einsum<equation="{equation}">({",".join(feeds)})', profile, **feeds)
    assert_close(result, np.einsum(equation, *feeds.values()))


def test_einsum_keeps_sizes_symbolic():
    calls = ({"a": normal(n, n + 1, 4 * n), "b": normal(n, n + 2, 4 * n)} for n in (2, 5))
    check('y = Einsum<equation="bqd,bkd->kbq">(a, b)', "cpu", *calls)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    attributes = f"num_heads=2, rotary_embedding_dim=4, interleaved={interleaved}"
    calls = ({"x": normal(2, n, 12), "at": np.arange(2 * n).reshape(2, n)} for n in (3, 5))
    body = f"y = RotaryEmbedding<{attributes}>(x, c, s, at)"
    check(body, "cpu", *calls, opset=23, fixed=[2], c=normal(10, 2), s=normal(10, 2, seed=1))


@BOTH
def test_attention_with_a_growing_cache(profile):
    def call(new, past):
        shapes = {"q": (4, new), "k": (2, new), "v": (2, new), "pk": (2, past), "pv": (2, past)}
        return {name: normal(2, *shapes[name], 8, seed=i) for i, name in enumerate(shapes)}

    body = 'y, a, b = Attention<is_causal=1>(q, k, v, "", pk, pv)'
    outputs = "float y,float a,float b"
    check(body, profile, call(3, 4), call(5, 9), outputs=outputs, opset=23, fixed=[0, 1, 3])


@BOTH
def test_attention_gives_zeros_for_a_masked_row(profile):
    x, allowed = normal(1, 1, 2, 4), np.array([[False, False], [False, True]])
    for mask in (allowed, np.float32(np.where(allowed, 0, -INF))):
        result = run("y = Attention(x, x, x, mask)", profile, opset=23, x=x, mask=mask)
        assert_close(result, x * np.float32([[0], [1]]))


def test_attention_mask_of_one_column():
    feeds = {"x": normal(1, 1, 2, 4), "mask": np.array([[True], [True]])}
    result = run("y = Attention(x, x, x, mask)", "cpu", opset=23, **feeds)
    assert_close(result, run("y = Attention(x, x, x)", "cpu", opset=23, x=feeds["x"]))
    result = run("y = Attention(x, x, x, mask)", "cpu", opset=24, **feeds)
    assert_close(result, feeds["x"][:, :, [0, 0]])


@pytest.mark.parametrize(
    ("node", "x", "message"),
    [
        ("ReduceL2(x)", np.int32([3, 4]), "norm of order 2 of int32"),
        ("ReduceLogSumExp(x)", np.int32([3, 4]), "logarithm of int32"),
        ("ArgMax(x)", normal(0, 2), "is empty"),
        ('Einsum<equation="ij->k">(x)', normal(2, 2), "of no operand"),
        ('Einsum<equation="ijk">(x)', normal(2, 2), "does not name the axes"),
        ('Einsum<equation="ii">(x)', normal(2, 3), "cannot broadcast"),
        ("ConvTranspose<pads=[2,2]>(x, x)", normal(1, 1, 2), "leaves a result"),
        ("GroupNormalization<num_groups=2>(x, x, x)", normal(1, 3, 2), "into 2 groups"),
    ],
)
def test_refusals(node, x, message):
    with pytest.raises(pumice.Error, match=message):
        run(f"y = {node}", "cpu", x=x)


@BOTH
def test_float16_attention_overflows_neither_scores_nor_sums(profile):
    q, k, v = (np.full((1, 2, n, 8), x, "float16") for n, x in ((8, 300), (256, 300), (256, 1000)))
    result = run("y = Attention(q, k, v)", profile, "float16 y", 23, q=q, k=k, v=v)
    assert_close(result, np.full(q.shape, 1000))
