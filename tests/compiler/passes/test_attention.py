import re
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

import pumice
import pumice.array as xp
from pumice import nn, ops
from pumice.autodiff import gradients
from pumice.core.dtypes import BFLOAT16, FLOAT32
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.template import Option
from pumice.ops.nn.attention import attention, join_heads, split_heads
from tests.support import devices
from tests.support.arrays import on
from tests.support.running import (
    Compiled,
    assert_close,
    model,
    normal,
    reference,
    session,
    variants_of,
)


def softmax(scores):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)


def exact(q, k, v, mask=0.0, after=lambda weights: weights):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    with np.errstate(invalid="ignore"):
        return after(softmax(q @ k.swapaxes(-1, -2) * 0.25 + mask)) @ v


def weights_of(q, k, mask):
    return ops.softmax(ops.matmul(q, ops.transpose(k)) * 0.25 + mask, [q.ndim - 1])


def eager(q, k, v, mask):
    return ops.matmul(weights_of(q, k, mask), v)


def guarded(q, k, v, mask):
    """As PyTorch exports its fused attention."""
    weights = weights_of(q, k, mask)
    return ops.matmul(ops.where(ops.elementwise("isnan", weights), 0, weights), v)


def operator(q, k, v, mask):
    return attention(q, k, v, [mask], scale=0.25).result


def operands(rows, keys, depth, dtype="float32", batch=(2, 3)):
    shapes = ((rows, depth), (keys, depth), (keys, depth))
    arrays = [normal(*batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
    return [*arrays, normal(*batch[:1], *[1] * len(batch[1:]), rows, keys, dtype=dtype)]


@pytest.mark.parametrize(
    ("profile", "dtype", "form"),
    [
        ("gpu", "float16", eager),
        ("gpu", "float16", operator),
        ("subgroup", "float32", eager),
        ("small", "float32", eager),
    ],
)
def test_every_variant_with_ragged_edges(profile, dtype, form):
    arrays = operands(70, 531, 20, dtype, (1, 2))
    for blocks in variants_of(FlashAttentionTemplate, Compiled(form, profile), arrays):
        with mock.patch.object(FlashAttentionTemplate, "options", return_value=[Option(blocks, 3)]):
            result = Compiled(form, profile)(*arrays)
        assert_close(result, exact(*arrays), 1e-5 if "bfloat16" in str(blocks) else None)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 2)], ids=str)
def test_any_leading_axes(dtype, batch):
    arrays, compiled = operands(9, 40, 8, dtype, batch), Compiled(eager, "gpu")
    assert_close(compiled(*arrays), exact(*arrays))
    assert compiled.kernels(*arrays)[0] == "attention"


@pytest.mark.parametrize(("dtype", "cores"), [("float32", 1), ("float16", 1), ("float32", 99)])
@pytest.mark.parametrize("form", [eager, guarded, operator])
def test_masked_and_undefined_rows_are_as_they_are_unfused(form, dtype, cores):
    q, _, v, mask = arrays = operands(12, 520, 16, dtype)
    mask[:, :, 0], mask[:, :, 1, :510], mask[:, :, 2, 5:] = -np.inf, -np.inf, -np.inf
    mask[:, :, 3], mask[:, :, 4, 77], mask[:, :, 5, 3] = np.finfo(dtype).min, np.nan, np.inf
    mask[:, :, 6], mask[:, :, 6, 100] = -np.inf, np.nan
    q[:, :, 3], v[1, 2, 9, 3] = 0, np.nan
    hidden = np.all(mask == -np.inf, -1, keepdims=True)
    after = {
        eager: lambda weights: weights,
        guarded: lambda weights: np.where(np.isnan(weights), 0, weights),
        operator: lambda weights: np.where(hidden, 0, weights),
    }
    compiled = Compiled(form, "gpu", precision="exact", features={"cores": cores})
    assert_close(compiled(*arrays), exact(*arrays, after[form]))
    assert compiled.kernels(*arrays)[1:] == ["attention", "combine"][: 1 + (cores > 1)]


@pytest.mark.parametrize("cores", [1, 99])
def test_values_near_the_largest_float_do_not_overflow(cores):
    q, k, v, mask = operands(12, 520, 16)
    arrays = q / 100, k, np.float32(3e38) - abs(v) * 1e37, mask / 100
    compiled = Compiled(eager, "gpu", features={"cores": cores})
    assert_close(compiled(*arrays), exact(*arrays))
    assert "attention" in compiled.kernels(*arrays)


def test_a_layer_is_three_kernels_at_every_length():
    weights = [normal(48, 48, seed=i) / 7 for i in range(4)]
    biases = [normal(48, seed=i) for i in range(3)]

    def layer(x):
        x = ops.reshape(x, (*x.shape[:2], 48))
        pairs = zip(weights, biases, strict=False)
        q, k, v = (
            split_heads(ops.matmul(x, ops.constant(w)) + ops.constant(b), 3) for w, b in pairs
        )
        joined = join_heads(eager(q * 0.5, k * 2.0, v, 0.0))
        return ops.matmul(joined, ops.constant(weights[3])) + x

    compiled = Compiled(layer, "gpu", symbolic=True, precision="exact")
    for length in (2, 33, 130):
        x = normal(2, length, 48)
        parts = (x.astype(np.float64) @ w + b for w, b in zip(weights, biases, strict=False))
        heads = exact(*(part.reshape(2, length, 3, 16).swapaxes(1, 2) for part in parts))
        assert_close(compiled(x), heads.swapaxes(1, 2).reshape(x.shape) @ weights[3] + x)
        assert compiled.kernels(x) == ["matmul", "attention", "matmul"]
    assert compiled.traces == 1


def test_shared_heads_a_cap_and_a_causal_mask():
    q, (k, v) = normal(2, 6, 17, 8), normal(2, 2, 2, 17, 8)
    causal = np.tri(17, dtype=bool)
    compiled = Compiled(lambda *x: attention(*x[:3], x[3:], scale=0.25, softcap=2).result, "gpu")
    keys, values = (np.repeat(x.astype(np.float64), 3, 1) for x in (k, v))
    scores = np.where(causal, 2 * np.tanh(q @ keys.swapaxes(2, 3) / 8), -np.inf)
    assert_close(compiled(q, k, v, causal), softmax(scores) @ values)
    assert "attention" in compiled.kernels(q, k, v, causal)


def test_open_lengths_under_two_names_with_a_cap_and_two_masks():
    def capped(q, k, v, mask):
        q, k, v = (ops.reshape(x, (2, 3, x.shape[2], 8)) for x in (q, k, v))
        return attention(q, k, v, [mask, mask > -1], scale=0.25, softcap=2).result

    arrays, compiled = operands(9, 14, 8), Compiled(capped, "gpu", symbolic=True)
    assert_close(compiled(*arrays), Compiled(capped, "cpu")(*arrays))
    assert "attention" in compiled.kernels(*arrays)


def test_a_split_with_a_crowded_store_keeps_to_the_bindings():
    def crowded(x, a, b, c, d, e):
        return eager(x, x, x, 0.0) * a + b + x + c * d + e

    arrays, compiled = [normal(1, 300, 8, seed=i) for i in range(6)], Compiled(crowded, "small")
    assert_close(compiled(*arrays), Compiled(crowded, "cpu")(*arrays))
    assert "combine" in compiled.kernels(*arrays)


def test_a_prompt_and_a_step_share_their_weights():
    weights = [ops.constant(normal(72, 72, seed=i) / 9) for i in range(3)]

    def layer(x, *past):
        q, *new = (
            split_heads(ops.matmul(ops.reshape(x, (*x.shape[:2], 72)), w), 9) for w in weights
        )
        past = (ops.reshape(cache, (1, 9, cache.shape[2], 8)) for cache in past)
        k, v = (ops.concat(pair, 2) for pair in zip(past, new, strict=True))
        return eager(q, k, v, 0.0), k, v

    compiled, past = Compiled(layer, "gpu", symbolic=True), normal(2, 1, 9, 3, 8)
    prompt, step = (compiled.report(normal(1, n, 72), *past).weights for n in (6, 1))
    assert prompt == step and sum(step.values()) == 3 * 72 * 72 * 4


def rounded_weights(q, k, v, mask):
    return [ops.matmul(ops.cast(ops.cast(weights_of(q, k, mask), BFLOAT16), v.dtype), v)]


def over_queries(q, k, v, mask):
    return [ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k)), [2]), v)]


def transposed_scores(q, k, v, mask):
    return [ops.matmul(ops.softmax(ops.transpose(ops.matmul(q, ops.transpose(k))), [3]), v)]


def with_weights(q, k, v, mask):
    return [eager(q, k, v, mask), weights_of(q, k, mask)]


def two_products(q, k, v, mask):
    return [eager(q, k, v, ops.matmul(k, ops.transpose(v)))]


def narrower_values(q, k, v, mask):
    return [eager(q, k, ops.slice_axis(v, 3, 0, 6), mask)]


@pytest.mark.parametrize(
    "form",
    [rounded_weights, over_queries, transposed_scores, with_weights, two_products, narrower_values],
)
def test_what_only_looks_like_it_is_right(form):
    arrays = operands(10, 10, 8)
    results, expected = (Compiled(lambda *x: [*form(*x), x[0]], p)(*arrays) for p in ("gpu", "cpu"))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def gradients_of(form):
    def function(*arrays):
        *operands, mask, weights = arrays

        def loss(sources):
            result = ops.convert(form(*sources, mask), FLOAT32)
            return [ops.reduce("add", result * weights, range(4), keepdims=False)]

        return gradients(loss, operands)[1]

    return function


def causal(q, k, v, _):
    rows, keys = q.shape[2], k.shape[2]
    mask = ops.positions(keys, 1, 2) <= ops.positions(rows, 0, 2) + (keys - rows)
    return attention(q, k, v, [mask], scale=0.25, narrows=True).result


def capped(q, k, v, mask):
    return attention(q, k, v, [mask], scale=0.25, softcap=2).result


@pytest.mark.parametrize(
    ("profile", "dtype", "form", "groups"),
    [
        ("gpu", "float32", causal, 2),
        ("gpu", "float32", capped, 1),
        ("gpu", "float16", causal, 1),
        ("cuda", "float16", causal, 2),
        ("ampere", "float16", operator, 2),
    ],
)
def test_gradients_store_no_scores(profile, dtype, form, groups):
    q, k, v, mask = operands(70, 530, 8, dtype, (1, 2))
    mask[:, :, 3], mask[..., 500:] = np.finfo(dtype).min, -np.inf
    q[:, :, 3] = 0
    arrays = q, k[:, :groups], v[:, :groups], mask, normal(1, 2, 70, 8)
    tq, tk, tv, bias, weights = (torch.tensor(x, dtype=torch.float64) for x in arrays)
    scores = tq.requires_grad_() @ tk.requires_grad_().mT / 4
    scores = 2 * torch.tanh(scores / 2) if form is capped else scores
    bias = torch.full((70, 530), -torch.inf).triu(461) if form is causal else bias
    ((scores + bias).softmax(-1) @ tv.requires_grad_() * weights).sum().backward()
    compiled = Compiled(gradients_of(form), profile)
    for result, source in zip(compiled(*arrays), (tq, tk, tv), strict=True):
        assert_close(result, source.grad.numpy())
    operations = compiled.report(*arrays).operations
    assert sum(x.kernel == "attention" for x in operations) == 4
    stored = " ".join(result for x in operations for result in x.results)
    assert not re.search("(70|140), 530|530, (70|140)", stored)


@pytest.mark.parametrize(
    ("profile", "dtype", "depth", "features"),
    [
        ("gpu", "float16", 40, 24),
        ("registers", "float32", 300, 300),
        ("cuda", "float16", 256, 256),
        ("ampere", "float16", 192, 128),
        ("ampere", "float16", 512, 512),
    ],
)
def test_large_and_unequal_heads(profile, dtype, depth, features):
    def fixed_heads(q, k, v):
        q, k, v = (ops.reshape(x, (x.shape[0], int(x.shape[1]))) for x in (q, k, v))
        return eager(q, k, v, 0.0)

    arrays = (
        normal(9, depth, dtype=dtype) / 4,
        *(normal(70, n, dtype=dtype, seed=i) for i, n in enumerate((depth, features))),
    )
    compiled = Compiled(fixed_heads, profile, symbolic=True)
    assert_close(compiled(*arrays), exact(*arrays))
    assert compiled.kernels(*arrays) == ["attention"]


@pytest.mark.parametrize("profile", ["subgroup", "cuda"])
def test_one_query_of_each_shared_head_splits_the_keys(profile):
    q, k, v, mask = operands(1, 900, 16, "float16", (1, 4))
    arrays, compiled = (q, k[:, :2], v[:, :2], mask), Compiled(operator, profile)
    assert_close(compiled(*arrays), exact(q, *(x.repeat(2, 1) for x in arrays[1:3]), mask))
    assert "combine" in compiled.kernels(*arrays)


@pytest.mark.parametrize(
    ("profile", "dtype", "converts"),
    [
        ("cuda", "float16", True),
        ("ampere", "float32", True),
        pytest.param("gpu", "float16", False, marks=devices.vulkan_only),
        ("gpu", "float16", True),
    ],
)
def test_scores_that_keep_rising_in_every_variant(profile, dtype, converts):
    """Each block's greatest is a little or much above the last's, so tops rise or lag."""
    q, k, v, _ = operands(40, 400, 16, dtype, (1, 1))
    arrays = q / 4, k, v, (np.arange(400) * np.linspace(0, 0.2, 40)[:, None]).astype(dtype)
    matrix = replace(devices.real(profile).features.subgroup_matrix, converts=converts)
    make = partial(Compiled, guarded, profile, features={"subgroup_matrix": matrix})
    for blocks in variants_of(FlashAttentionTemplate, make(), arrays):
        with mock.patch.object(FlashAttentionTemplate, "options", return_value=[Option(blocks, 2)]):
            assert_close(make()(*arrays), exact(*arrays), 1e-5 if dtype == "float32" else None)


ROWS, KEYS = np.ogrid[:150, :700]
MASKS = {
    "causal": KEYS <= ROWS + 300,
    "window": (KEYS <= ROWS + 300) & (KEYS > ROWS + 200),
    "lengths": KEYS < 450,
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize(
    ("profile", "dtype", "form", "lowest"),
    [
        ("gpu", "float16", eager, -65504),
        ("subgroup", "float32", guarded, np.finfo(np.float32).min),
        ("webgpu", "float32", operator, -np.inf),
    ],
)
def test_blocks_that_a_mask_hides_are_skipped(name, profile, dtype, form, lowest):
    """The NaN among the hidden values would show if they were weighed, even by 0."""
    q, k, v, _ = operands(150, 700, 16, dtype, (1, 2))
    mask = np.where(MASKS[name], 0, lowest).astype(dtype)[None, None]
    expected = exact(q, k, v, mask)
    v[:, :, 520:] = np.nan
    for blocks in variants_of(FlashAttentionTemplate, Compiled(form, profile), [q, k, v, mask]):
        with mock.patch.object(FlashAttentionTemplate, "options", return_value=[Option(blocks, 3)]):
            result = Compiled(form, profile)(q, k, v, mask)
        assert_close(result, expected, 1e-5 if "bfloat16" in str(blocks) else None)


@pytest.mark.parametrize("seed", range(6))
def test_random_masks_of_shared_heads_at_open_lengths(seed):
    rng = np.random.default_rng(seed)

    def layers(q, k, v, allowed, bias):
        q, k, v = (ops.reshape(x, (2, int(x.shape[1]), x.shape[2], 8)) for x in (q, k, v))
        first = attention(q, k, v, [allowed, bias], scale=0.25, softcap=20).result
        return attention(first, k, v, [allowed, bias], scale=0.25).result

    compiled, plain = Compiled(layers, "gpu", symbolic=True), Compiled(layers, "cpu")
    rows, keys = rng.integers(5, 90), rng.integers(20, 400)
    low, high = np.sort(rng.integers(0, keys + 1, (2, 2, 1, rows, 1)), axis=0)
    allowed = (np.arange(keys) >= low // 2) & (np.arange(keys) < high)
    bias = np.where(rng.random((2, 1, 1, keys)) < 0.5, -1e9, 0).astype(np.float32)
    arrays = normal(2, 4, rows, 8), *(normal(2, 2, keys, 8, seed=i) for i in (1, 2)), allowed, bias
    assert_close(compiled(*arrays), plain(*arrays), 1e-5)
    assert compiled.kernels(*arrays).count("rows") == 1  # the ranges, for both layers


USES = {
    "weights * total": lambda s, top, e, total, w: w * total,
    "weights / total": lambda s, top, e, total, w: w / total,
    "e * e / total": lambda s, top, e, total, w: e * e / total,
    "e": lambda s, top, e, total, w: e,
    "scores - top": lambda s, top, e, total, w: s - top,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_parts_of_a_softmax(use, dtype):
    def f(q, k, v, u):
        s = ops.matmul(q, ops.transpose(k))
        top = ops.reduce("maximum", s, [-1])
        e = ops.exp(s - top)
        total = ops.reduce("add", e, [-1])
        w = e / total
        return ops.matmul(w, v), ops.matmul(USES[use](s, top, e, total, w), u)

    arrays = [
        (normal(2, n, 32, seed=i) * 0.5).astype(dtype) for i, n in enumerate((64, 640, 640, 640))
    ]
    for pair in zip(Compiled(f, "gpu")(*arrays), Compiled(f, "cpu")(*arrays), strict=True):
        assert_close(*pair, 1e-4 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("profile", ["small", "apple"])
def test_bias_causal_and_padding(profile):
    def f(q, k, v, *masks):
        return attention(q, k, v, masks).result

    arrays = [normal(2, 2, 40, 16, seed=i) for i in range(3)]
    arrays += [normal(1, 2, 40, 40), np.tril(np.ones((40, 40), bool)), normal(2, 1, 1, 40) > -1]
    assert_close(Compiled(f, profile)(*arrays), Compiled(f, "cpu")(*arrays), 1e-4)


def test_mask_on_flattened_scores():
    source = model(
        "(float[2,64,32] q, float[2,32,640] k, float[2,640,32] v, float[2,40960] m)"
        " => (float[2,64,32] y) { s = MatMul(q, k) f = Reshape(s, a) g = Add(f, m)"
        " h = Reshape(g, b) w = Softmax(h) y = MatMul(w, v) }",
        a=np.array([2, 40960]),
        b=np.array([2, 64, 640]),
    )
    shapes = {"q": (2, 64, 32), "k": (2, 32, 640), "v": (2, 640, 32), "m": (2, 40960)}
    feeds = {name: normal(*shape) for name, shape in shapes.items()}
    assert_close(session(source, "gpu").run(None, feeds)[0], reference(source, feeds)[0], 1e-4)


def test_a_nan_in_a_query_reaches_the_gradients():
    q, k, v = (normal(1, 1, n, 16, seed=i) for i, n in enumerate((16, 64, 64)))
    q[0, 0, 3, 0] = np.nan
    counts = {}
    for profile in ("cpu", "gpu"):
        with on(profile) as device:
            gradients = pumice.grad(lambda *x: nn.attention(*x).sum(), (0, 1, 2))(
                *(xp.asarray(x, device=device) for x in (q, k, v))
            )
            counts[profile] = [int(np.isnan(np.asarray(x)).sum()) for x in gradients]
    assert counts["gpu"] == counts["cpu"], counts
