"""Each template of the CPU at random sizes, for each processor, against NumPy in float64."""

import random

import numpy as np
import pytest

from pumice import ops
from pumice.core.blocks import FORMATS
from pumice.core.dtypes import FLOAT32
from pumice.graph.value import constant
from pumice.ops.fourier import fft
from pumice.ops.indexing import scatter
from pumice.ops.nn.attention import attention
from pumice.ops.nn.windows import Sliding, conv
from pumice.ops.quant.quantization import centered
from pumice.ops.scan import scan
from pumice.ops.sorting import argsort
from tests.kernels.matmul.test_matvec import blocks, product
from tests.support import processors
from tests.support.running import Compiled, assert_close, normal
from tests.support.sweeps import covering, first

SIZES = (1, 2, 3, 5, 8, 15, 16, 17, 33, 48, 100, 150, 290)
everywhere = pytest.mark.parametrize("profile", processors.COMPILED)


def seeds(count):
    return pytest.mark.parametrize("seed", first(count, range(8 * count)))


def codes(*shape, dtype):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def compiled(function, profile, rng):
    return Compiled(function, profile, symbolic=rng.random() < 0.5)


@everywhere
@seeds(24)
@covering("seed", "profile")
def test_matmuls_in_any_layout(profile, seed):
    rng = random.Random(seed)
    rows, columns, k = *rng.choices((*SIZES, 600), k=2), rng.choice((*SIZES, 600, 2500))
    dtype = rng.choice(["float32", "float32", "float16", "float64", "int32", "int8", "uint8"])
    make = normal if dtype.startswith("float") else codes
    turns, is_fixed = [rng.random() < 0.4 for _ in "ab"], rng.random() < 0.5
    batch = rng.choice([(), (3,)])
    a, b = (
        make(*batch, *x[:: 1 - 2 * t], dtype=dtype)
        for x, t in zip([(rows, k), (k, columns)], turns, strict=True)
    )

    def multiply(*given):
        pair = zip((given[0], constant(b) if is_fixed else given[1]), turns, strict=True)
        pair = [ops.transpose(x) if turn else x for x, turn in pair]
        return ops.matmul(*(centered(x, None) if "8" in dtype else x for x in pair)) * 2 + 1

    wide = "float64" if make is normal else "int64"
    left, right = (
        x.astype(wide).mT if t else x.astype(wide) for x, t in zip((a, b), turns, strict=True)
    )
    expected = left @ right * 2 + 1
    result = compiled(multiply, profile, rng)(a, b)
    assert_close(result, expected if make is normal else expected.astype(np.int32))


@everywhere
@seeds(16)
@covering("seed", "profile")
def test_convolutions_of_any_groups(profile, seed):
    rng = random.Random(seed)
    groups, depth, features = rng.choice(
        [(1, 3, 24), (1, 20, 70), (1, 96, 16), (2, 12, 9), (21, 1, 1), (8, 4, 4), (5, 1, 2)]
    )
    rank, is_bytes = rng.choice([1, 2, 2]), rng.random() < 0.3
    extents, strides, dilations = (
        tuple(rng.choices(x, k=rank)) for x in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = tuple((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank))
    make, dtype = (codes, "int8") if is_bytes else (normal, "float32")
    x = make(2, groups * depth, *rng.choices(range(9, 40), k=rank), dtype=dtype)
    weights = make(groups * features, depth, *extents, dtype=dtype)

    def layer(x):
        pair = (
            ops.reshape(x, (x.shape[0], groups * depth, *x.shape[2:])),
            constant(weights.astype(x.dtype)),
        )
        if x.dtype == np.int8:
            pair = centered(pair[0], constant(np.int8(7))), centered(pair[1], None)
        return conv(*pair, Sliding(extents, strides, dilations, padding), groups) * 2 + 1

    expected = Compiled(layer, "cpu")(x.astype(np.float64) - 7 * is_bytes)
    assert_close(compiled(layer, profile, rng)(x), expected)


@everywhere
@seeds(12)
@covering("seed", "profile")
def test_attention_under_any_mask(profile, seed):
    rng = random.Random(seed)
    (rows, keys), (depth, features) = (
        rng.choices(SIZES, k=2),
        rng.choices([8, 20, 64, 80, 128], k=2),
    )
    keys += 1
    q, k, v = (
        normal(3, *x, seed=i)
        for i, x in enumerate([(rows, depth), (keys, depth), (keys, features)])
    )
    distance = np.arange(keys) - np.arange(rows)[:, None] * keys // rows
    hidden = rng.choice([distance > 0, abs(distance) > 9, distance % 3 == 1, distance > keys])
    mask = np.where(hidden, -np.inf, normal(rows, keys) * (seed % 2)).astype(np.float32)

    def attend(q, k, v, mask):
        q, k, v = (
            ops.reshape(x, (1, 3, x.shape[1], n))
            for x, n in ((q, depth), (k, depth), (v, features))
        )
        return attention(q, k, v, [mask], scale=0.25).result

    scores = q.astype(float) @ k.mT * 0.25 + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    own = compiled(attend, profile, rng)
    assert_close(own(q, k, v, mask)[0], weights / weights.sum(-1, keepdims=True) @ v)
    assert "attention" in own.kernels(q, k, v, mask)


@everywhere
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("is_coarse", [False, True])
@covering("name is_coarse", "profile is_coarse")
def test_each_format_of_blocks(profile, name, is_coarse):
    rng, own = random.Random(name), FORMATS[name]
    shape = rng.choice([5, 37, 64]), own.elements * rng.choice([1, 2, 3, 4])
    (data, weights), x = blocks(name, *shape), normal(rng.choice([1, 3, 9, 70]), shape[1])
    spans = x.reshape(-1, own.span)
    peaks = np.abs(spans).max(1, keepdims=True)
    rounded = np.rint(spans * (np.float32(127) / peaks).astype("f8")) * peaks / 127
    result = Compiled(product(data, name, shape, is_coarse), profile)(x)
    assert_close(result, (rounded.reshape(x.shape) if is_coarse else x) @ weights.T, 1e-5)


@everywhere
@seeds(12)
@covering("seed", "profile")
def test_folds_scans_and_sorts_along_any_axis(profile, seed):
    rng = random.Random(seed)
    shape = rng.sample(
        [rng.choice(SIZES[:7]), rng.choice(SIZES[:9]), rng.choice([40, 300, 1100])], 3
    )
    x, axis = normal(*shape, dtype=rng.choice(["float32", "float64"])).round(1), rng.randrange(3)

    def work(x):
        folds = ops.reduce("add", x * x, [axis]), ops.softmax(x, [axis])
        return *folds, scan("add", x * x, axis), argsort(x, axis)

    wide, grown = x.astype(float), np.exp(x.astype(float))
    folds = (wide**2).sum(axis, keepdims=True), grown / grown.sum(axis, keepdims=True)
    expected = *folds, (wide**2).cumsum(axis), x.argsort(axis, stable=True)
    for pair in zip(compiled(work, profile, rng)(x), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(1, 70_001), (40_000, 3), (1500, 70), (3, 40_000)])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_has_the_same_bits_on_any_number_of_threads(shape, axis):
    x = normal(*shape) + 1
    found = [
        Compiled(lambda x: ops.reduce("add", x, [axis]), "compiled", symbolic=True, threads=n)(x)
        for n in (1, 5)
    ]
    np.testing.assert_array_equal(*found)
    assert_close(found[0], x.sum(axis, float, keepdims=True))


@everywhere
@pytest.mark.parametrize(("rows", "length"), [(4, 2), (5, 13), (17, 60), (40, 1024), (7, 1009)])
@covering("rows length", "profile")
def test_fourier_transforms_across_rows(profile, rows, length):
    x = normal(rows, length, 2)
    expected = np.fft.fft(x.astype(float).view(complex)[..., 0])
    assert_close(Compiled(fft, profile)(x), expected[..., None].view(float))


@pytest.mark.parametrize("width", [1, 40])
def test_a_scatter_s_long_sums_do_not_drift(width):
    count = 4_000_000 // width
    updates, indices = np.full((count, width), 0.1, FLOAT32), np.arange(count) % 2
    add = Compiled(lambda x, i, u: scatter(x, [i], u, function="add"), "compiled")
    result = add(np.zeros((3, width), FLOAT32), indices, updates)
    assert_close(result, np.tile([[1.0], [1.0], [0.0]], width) * updates[::2, 0].sum(dtype=float))


def test_lanes_divide_by_an_open_size_exactly():
    """A line that is not known to divide its axis takes no scalar division."""

    def rows(x, like):
        flat = ops.slice_axis(
            ops.reshape(ops.transpose(x), (x.shape[0] * x.shape[1],)), 0, 0, like.shape[0]
        )
        return flat + like

    own = Compiled(rows, "compiled", symbolic=True)
    for height in (7, 49, 1023):
        x, like = normal(height, 300), normal(height * 290 + 1)
        np.testing.assert_array_equal(own(x, like), x.T.ravel()[: like.size] + like)


@pytest.mark.parametrize("name", processors.ARM)
def test_every_template_compiles_for_arm(name):
    weights, data = constant(codes(64, 48, dtype="int8")), blocks("q4_0", 32, 64)[0]

    def everything(x, y):
        picture, window = (
            ops.reshape(x, (1, 16, 10, 16)),
            Sliding((3, 3), (1, 1), (1, 1), ((1, 1),) * 2),
        )
        heads = ops.reshape(x, (1, 1, 40, 64))
        return (
            ops.matmul(centered(y, None), centered(weights, None)),
            product(data, "q4_0", (32, 64), True)(x),
            conv(picture, constant(normal(16, 1, 3, 3)), window, 16),
            conv(picture, constant(normal(24, 16, 3, 3).astype("f4")), window, 1),
            attention(heads, heads, heads).result,
            ops.cast(ops.transpose(ops.softmax(ops.elementwise("sin", x), [1])), np.dtype("f2")),
            argsort(scan("add", x, 0), 1),
            fft(ops.reshape(x, (40, 32, 2))),
        )

    with processors.only_compiling(processors.ARM[name]) as listings:
        kernels = Compiled(everything, "arm").kernels(normal(40, 64), codes(9, 64, dtype="int8"))
    assert {"matmul", "matvec", "depthwise", "conv", "attention", "fft", "sort"} <= set(kernels)
    assert "fmla" in "".join(listings)
    assert ("sdot" in "".join(listings)) == (name == "apple")
