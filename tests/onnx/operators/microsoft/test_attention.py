"""The attention operators of com.microsoft, against onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import pumice
from tests.support.running import assert_close, measured, model, normal, reference, session, traces
from tests.support.single import Single

BOTH = pytest.mark.parametrize("profile", ["cpu", "gpu"])
NEWEST = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32),
    reason="before 1.32, onnxruntime lacks this part of the operator or gives other values",
)
ATTENTION = "com.microsoft.Attention"
MULTI_HEAD = "com.microsoft.MultiHeadAttention"
GROUPED = "com.microsoft.GroupQueryAttention"
ROTARY = "com.microsoft.RotaryEmbedding"


def ints(data):
    return np.array(data, np.int32)


def ones_and_zeros(*shape):
    mask = ints(normal(*shape) > -0.5)
    mask[..., 0] = 1
    return mask


def projected(batch=2, length=5, width=48):
    return [normal(batch, length, 12), normal(12, width) / 4, normal(width)]


MASKS = {
    "none": None,
    "ends": ints([5, 3]),
    "ends and starts": ints([5, 4, 1, 2]),
    "keys": ones_and_zeros(2, 5),
    "pairs": ones_and_zeros(2, 5, 5),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask, unidirectional):
    """A mild filter value shows that it is added, and keeps wholly masked rows exact."""
    options = {"num_heads": 2, "unidirectional": unidirectional, "mask_filter_value": -3.0}
    Single(ATTENTION, [*projected(), MASKS[mask]], **options).check("cpu")


def test_attention_rows_masked_by_the_lowest_float():
    options = {"unidirectional": 1, "mask_filter_value": float(np.finfo(np.float32).min)}
    mask = ints([[0, 0, 1, 1, 1], [0] * 5])
    Single(ATTENTION, [*projected(), mask], num_heads=2, **options).check("cpu")


@BOTH
def test_attention_with_a_past(profile):
    def inputs(batch, past):
        mask = ones_and_zeros(batch, past + 3)
        return [*projected(batch, 3), mask, normal(2, batch, 2, past, 8)]

    node = Single(ATTENTION, inputs(2, 4), outputs=2, num_heads=2, unidirectional=1)
    node.check(profile, *[inputs(2, 7)] * (profile == "cpu"))


def test_attention_with_a_bias_and_other_sizes():
    inputs = [*projected(width=44), ints([4, 2]), None, normal(1, 2, 5, 5)]
    Single(ATTENTION, inputs, num_heads=2, qkv_hidden_sizes=[16, 16, 12], scale=0.2).check("cpu")


def test_attention_forms_that_onnxruntime_has_only_for_cuda():
    past, mask = normal(2, 2, 2, 4, 8), ones_and_zeros(2, 1, 12, 12)
    plain = Single(ATTENTION, [*projected(), mask[:, 0, 4:9, :9], past], 2, num_heads=2)
    expected, present = plain.expected()
    buffer = np.concatenate([past, np.full((2, 2, 2, 8, 8), np.nan, np.float32)], 3)
    inputs = [*projected(), mask, buffer, None, ints(4)]
    shared = Single(ATTENTION, inputs, 2, num_heads=2, past_present_share_buffer=1)
    result, after = shared.run("cpu")
    assert_close(result, expected)
    buffer[:, :, :, :9] = present
    assert_close(after, buffer)


@pytest.mark.parametrize("width", [8, 4])
def test_attention_rotates_as_gpt_neox(width):
    x, weights, bias = projected()
    past = normal(2, 2, 2, 3, 8)
    q, k, v = np.split((x @ weights + bias).reshape(2, 5, 6, 8), 3, 2)
    turns = np.exp(1j * np.arange(3, 8)[:, None, None] / 1e4 ** (np.arange(0, width, 2) / width))
    for part in (q, k):
        turned = (part[..., : width // 2] + 1j * part[..., width // 2 : width]) * turns
        part[..., :width] = np.concatenate([turned.real, turned.imag], -1)
    inputs = [*(part.reshape(2, 5, 16) for part in (q, k, v)), None, None, None, *past]
    expected = Single(MULTI_HEAD, inputs, 3, num_heads=2).expected()[0]
    options = {"num_heads": 2, "do_rotary": 1, "rotary_embedding_dim": width}
    node = Single(ATTENTION, [x, weights, bias, None, past], **options)
    assert_close(node.run("cpu")[0], expected)


@pytest.mark.parametrize(("profile", "columns"), [("cpu", ()), ("cpu", (48,)), ("gpu", (48,))])
def test_quantized_attention(profile, columns):
    """The codes are small, since onnxruntime's sums of two products saturate on some CPUs."""
    random = np.random.default_rng(0)
    codes = (
        random.integers(0, 128, (2, 2, 12), np.uint8),
        random.integers(-64, 64, (12, 48), np.int8),
    )
    scales = np.float32(0.02), random.uniform(0.005, 0.01, columns).astype(np.float32)
    zeros = np.uint8(60), random.integers(-5, 5, columns, np.int8)
    inputs = [*codes, normal(48), *scales, ints([5, 4]), *zeros, normal(2, 2, 2, 3, 8)]
    options = {"results": ["float32"] * 2, "fixed": True, "num_heads": 2, "unidirectional": 1}
    Single("com.microsoft.QAttention", inputs, **options).check(profile)


Q, K, V = normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 16, seed=1)
PAST = [normal(2, 2, 4, 8), normal(2, 2, 4, 8, seed=1)]
MULTI_HEAD_CASES = {  # the inputs, the number of outputs, the attributes
    "narrow values": ([Q, K, normal(2, 5, 12), normal(44)], 1, {"scale": 0.5}),
    "ends": ([Q, K, V, None, ints([5, 2])], 1, {}),
    "ends and offsets": ([Q, K, V, None, ints([5, 2, 0, 3, 6, 0, 5, 10])], 1, {}),
    "keys": ([Q, K, V, None, ones_and_zeros(2, 5), normal(2, 1, 3, 5)], 1, {}),
    "pairs": ([Q, K, V, None, ones_and_zeros(2, 3, 5)], 1, {}),
    "cached cross": ([Q, *PAST, normal(48)], 1, {}),
    "present": ([Q, K, V, normal(48)], 3, {}),
    "causal": ([K, V, K], 1, {"unidirectional": 1}),
    "causal cross": ([Q, K, V], 1, {"unidirectional": 1}),
    "causal single": ([Q[:, :1], K, V], 1, {"unidirectional": 1}),
    "causal past": ([K, V, K, None, ones_and_zeros(2, 9), None, *PAST], 3, {"unidirectional": 1}),
    "scores": ([K, V, K, None, ones_and_zeros(2, 9), normal(1, 2, 5, 9), *PAST], 4, {}),
}


@pytest.mark.parametrize("case", MULTI_HEAD_CASES)
def test_multi_head(case):
    inputs, outputs, attributes = MULTI_HEAD_CASES[case]
    Single(MULTI_HEAD, inputs, outputs, num_heads=2, **attributes).check("cpu")


def test_multi_head_packed():
    def packed(*parts):
        return np.stack([part.reshape(2, -1, 2, 8) for part in parts], 3)

    for parts, inputs in (([K, V, K], [packed(K, V, K)]), ([Q, K, V], [Q, packed(K, V)])):
        (result,) = Single(MULTI_HEAD, inputs, num_heads=2).run("cpu")
        assert_close(result, *Single(MULTI_HEAD, parts, num_heads=2).expected())


def test_multi_head_in_a_shared_buffer():
    new = [Q[:, :1], K[:, :1], V[:, :1], None, None, None]
    expected = Single(MULTI_HEAD, [*new, *PAST], 3, num_heads=2).expected()
    buffers = [np.concatenate([past, past], 2) for past in PAST]
    result, *caches = Single(MULTI_HEAD, [*new, *buffers, ints([4])], 3, num_heads=2).run("cpu")
    assert [cache.shape[2] for cache in caches] == [8, 8]
    for pair in zip([result, *(cache[:, :, :5] for cache in caches)], expected, strict=True):
        assert_close(*pair)


def tables(width=8, dtype="float32"):
    angles = normal(32, width)
    return [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


def grouped(counts, length, room, dtype="float32", packed=False):
    """The first seven inputs, for four heads that share two."""
    batch = len(counts)
    qkv = normal(batch, length, 128, dtype=dtype)
    parts = [qkv, None, None] if packed else np.split(qkv, [64, 96], -1)
    past = normal(2, batch, 2, room, 16, dtype=dtype)
    return [*parts, *past, ints(counts) - 1, ints(max(counts))]


def grouped_node(inputs, outputs=3, **attributes):
    return Single(GROUPED, inputs, outputs, num_heads=4, kv_num_heads=2, **attributes)


STEPS = {  # the keys of each sequence afterwards, the new tokens, the size of the cache before
    "prompt": ([5, 5], 5, 0),
    "prompt in a buffer": ([5, 5], 5, 9),
    "token": ([7, 7], 1, 6),
    "ragged token": ([4, 7], 1, 6),
    "token in a buffer": ([7, 3], 1, 12),
    "chunk": ([9], 3, 6),
    "chunk in a buffer": ([9], 3, 12),
}
OPTIONS = {  # the inputs after the seventh, and the attributes
    "plain": ([], {}),
    "rotary": (tables(), {"do_rotary": 1, "scale": 0.1}),
    "interleaved": (tables(), {"do_rotary": 1, "rotary_interleaved": 1}),
    "window": ([], {"local_window_size": 3, "softcap": 1.5}),
    "smooth": ([], {"smooth_softmax": 1}),
    "sink": ([None] * 4 + [normal(4) * 3], {}),
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("step", STEPS)
def test_grouped(step, option):
    more, attributes = OPTIONS[option]
    inputs = grouped(*STEPS[step], packed=option in ("interleaved", "smooth"))
    grouped_node([*inputs, *more], **attributes).check("cpu")


@pytest.mark.parametrize("step", ["prompt", "ragged token", "chunk in a buffer"])
def test_grouped_with_positions_and_a_bias(step):
    counts, length, _ = STEPS[step]
    positions = np.random.default_rng(0).integers(0, 20, (len(counts), length))
    more = [*tables(), positions, normal(1, 4, length, max(counts))]
    grouped_node([*grouped(*STEPS[step]), *more], do_rotary=1, softcap=2.0).check("cpu")


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("step", ["prompt", pytest.param("ragged token", marks=NEWEST)])
def test_grouped_shows_its_scores(step, stage):
    counts, length, _ = STEPS[step]
    more = [None, None, None, normal(1, 4, length, max(counts))]
    grouped_node([*grouped(*STEPS[step]), *more], 4, qk_output=stage, softcap=2.0).check("cpu")


def test_grouped_prompt_padded_on_the_right():
    node = grouped_node([*grouped([5, 3], 5, 0), *tables()], do_rotary=1)
    for ours, theirs in zip(node.run("cpu"), node.expected(), strict=True):
        assert_close(ours[0], theirs[0])
        assert_close(ours[1][..., :3, :], theirs[1][..., :3, :])


def test_grouped_without_a_past():
    inputs = grouped([5, 5], 5, 0)
    inputs[3:5] = None, None
    grouped_node(inputs).check("cpu")


@NEWEST
def test_grouped_in_both_directions():
    grouped_node(grouped([9], 3, 6), causal=0).check("cpu")


@NEWEST
def test_grouped_reads_the_cache_of_another_layer():
    inputs = grouped([9], 3, 9)
    inputs[1:3] = (x[:, :0] for x in inputs[1:3])
    grouped_node([*inputs, *tables()], do_rotary=1).check("cpu")


@NEWEST
def test_grouped_with_padded_chunks():
    inputs = [*grouped([9, 5], 3, 12), *tables(), *[None] * 7, ints([3, 2])]
    node = grouped_node(inputs, do_rotary=1)
    for ours, theirs, valid in zip(node.run("cpu"), node.expected(), (2, 5, 5), strict=True):
        assert_close(ours[0], theirs[0])
        assert_close(ours[1][..., :valid, :], theirs[1][..., :valid, :])


def test_grouped_normalises_heads():
    inputs, weights = grouped([7, 7], 1, 6), normal(2, 16)
    results = grouped_node([*inputs, *[None] * 7, *weights], qk_norm_epsilon=0.5).run("cpu")
    for i in (0, 1):
        heads = inputs[i].reshape(2, 1, -1, 16)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 0.5) * weights[i]
        inputs[i] = heads.reshape(2, 1, -1)
    for pair in zip(results, grouped_node(inputs).expected(), strict=True):
        assert_close(*pair)


@BOTH
def test_grouped_ignores_what_is_left_in_a_buffer(profile):
    def inputs(counts):
        given = [*grouped(counts, 1, 12, packed=True), *tables(), None, None, normal(4)]
        for cache in given[3:5]:
            for sequence, count in zip(cache, counts, strict=True):
                sequence[:, count - 1 :] = np.nan
        return given

    grouped_node(inputs([7, 3]), do_rotary=1).check(profile, inputs([2, 7]))


@BOTH
def test_grouped_in_float16(profile):
    node = grouped_node([*grouped([9], 2, 7, "float16"), *tables(8, "float16")], do_rotary=1)
    node.check(profile)


@BOTH
def test_decoding_compiles_nothing_and_downloads_only_its_outputs(profile):
    """The lengths come from the mask, as in the models that onnxruntime-genai builds."""
    text = """(float[1,new,128] x, int32[1,total] mask, float[1,2,past,16] k, float[1,2,past,16] v)
        => (float[1,new,64] y, float[1,2,total,16] k2, float[1,2,total,16] v2) {
        count = ReduceSum(mask, axes)
        last = Sub(count, one)
        shape = Shape(mask)
        wide = Gather(shape, one)
        total = Cast<to=6>(wide)
        y, k2, v2 = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
            (x, "", "", k, v, last, total, cos, sin)
    }"""
    cos, sin = tables()
    source = model(text, axes=[1], one=ints(1), cos=cos, sin=sin)
    proto = onnx.load_from_string(source)
    proto.opset_import.add(domain="com.microsoft", version=1)
    source = proto.SerializeToString()
    ours, results = session(source, profile), [None, *normal(2, 1, 2, 2, 16)]
    for total in range(3, 9):
        feeds = {"x": normal(1, 1, 128, seed=total), "mask": ints([[1] * total])}
        feeds |= {"k": results[1], "v": results[2]}
        with measured() as added, traces() as traced:
            results = ours.run(None, feeds)
        assert traced.called == (total == 3)
        for pair in zip(results, reference(source, feeds), strict=True):
            assert_close(*pair)
        assert added["bytes_downloaded"] <= sum(x.nbytes for x in results)
        assert total < 5 or added["kernels_compiled"] == 0


@BOTH
@pytest.mark.parametrize("last", [-1, 7])
def test_grouped_checks_its_lengths(profile, last):
    inputs = grouped([7, 7], 1, 12)
    inputs[5] = ints([6, last])
    with pytest.raises(pumice.Error, match=r"'single'.*out of range"):
        grouped_node(inputs).run(profile)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (grouped_node(grouped([7], 1, 6), k_quant_type="PER_TENSOR"), "quantised cache"),
        (grouped_node(grouped([7], 1, 6), sliding_window_cache=1), "sliding_window_cache"),
        (grouped_node(grouped([7], 1, 6), do_rotary=1), "needs cos_cache"),
        (grouped_node(grouped([2], 3, 6)), "total_sequence_length"),
        (Single(ATTENTION, projected(), num_heads=3), "into 3 heads"),
        (Single(ATTENTION, projected(width=47), num_heads=3), "cannot split"),
        (Single(ATTENTION, [*projected(), ints([1, 2, 3])], num_heads=2), "is not a mask"),
        (Single(MULTI_HEAD, [Q, K], num_heads=2), "hold 2 tensors"),
        (Single(MULTI_HEAD, [Q, K, V, *[None] * 3, PAST[0]], num_heads=2), "together"),
        (Single(MULTI_HEAD, [Q, K, V, *[None] * 3, *PAST, ints(2)], num_heads=2), "is full"),
        (Single(ROTARY, [Q, np.array([-1]), *tables(4)]), "out of range"),
        (Single(ROTARY, [Q, np.array([30]), *tables(4)]), "out of range"),
    ],
)
def test_bad_input(node, message):
    with pytest.raises(pumice.Error, match=message):
        node.run("cpu")


@BOTH
@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 3, 16), [4], {}),
        ((2, 3, 16), [[4, 0, 9], [1, 2, 31]], {"interleaved": 1}),
        ((2, 3, 24), [[4, 0, 9], [1, 2, 3]], {"num_heads": 2, "rotary_embedding_dim": 8}),
        ((2, 4, 3, 8), [7], {}),
    ],
)
def test_rotary(profile, shape, positions, attributes):
    Single(ROTARY, [normal(*shape), np.array(positions), *tables(4)], **attributes).check(profile)


@pytest.mark.parametrize(("batch", "length"), [(0, 5), (2, 0)])
def test_empty(batch, length):
    inputs = [*projected(batch, length), np.ones((batch, length), np.int32)]
    (result,) = Single(ATTENTION, inputs, num_heads=2, unidirectional=1).run("cpu")
    assert result.shape == (batch, length, 16)
