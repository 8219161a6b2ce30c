import itertools
from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.graph import evaluation
from pumice.ops import Sliding
from tests.support.running import Compiled, assert_close, counted, model, normal, reference, session

SAME = Sliding((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))
FEW_CORES = {"cores": 1}


def test_elementwise_work_and_views_are_one_kernel():
    x, y = normal(6, 8), normal(8, 6)
    compiled = Compiled(lambda a, b: ops.relu(ops.transpose(a) * b + 1) / ops.exp(b), "gpu")
    assert_close(compiled(x, y), np.maximum(x.T * y + 1, 0) / np.exp(y))
    assert compiled.kernels(x, y) == ["map"]


def test_independent_kernels_share_a_level():
    def heads(x):
        return [ops.matmul(x, ops.constant(normal(16, 16, seed=seed))) + 1 for seed in range(3)]

    compiled, x = Compiled(heads, "gpu", features={"unified_memory": True}), normal(9, 16)
    work = counted(lambda: compiled(x))
    assert (work["dispatches"], compiled.report(x).barriers) == (3, 0)
    assert work["kernels_compiled"] <= 1


def test_memory_is_reused_by_lifetime():
    def chain(x):
        for _ in range(20):
            x = ops.softmax(ops.softmax(x, [0]), [1])
        return x

    x = normal(64, 64)
    report = Compiled(chain, "gpu").report(x)
    assert len(report.operations) == 40
    assert report.arena_bytes <= 2 * x.nbytes < report.unplanned_bytes / 10


def test_tensors_spread_over_blocks_where_allocations_are_capped():
    x = normal(64, 64)
    compiled = Compiled(
        lambda v: [ops.softmax(ops.softmax(v * n, [0]), [1]) for n in (2, 3, 4)],
        "subgroup",
        features={"max_allocation": x.nbytes + 1000},
    )
    for result, expected in zip(compiled(x), Compiled(compiled._python, "cpu")(x), strict=True):
        assert_close(result, expected)
    regions = {
        r for level in compiled.device.levels for c in level for r in getattr(c, "regions", ())
    }
    assert len({region.buffer for region in regions}) >= 3


def test_constants_are_folded_and_broadcasts_are_not_stored():
    x, table = normal(100, 100), normal(100, 100, seed=1)

    def function(v):
        return (
            v + ops.transpose(ops.exp(ops.constant(table))) * 2 + ops.full((100, 100), 3, v.dtype)
        )

    compiled = Compiled(function, "gpu")
    assert_close(compiled(x), x + np.exp(table).T * 2 + 3)
    report = compiled.report(x)
    assert [operation.fused for operation in report.operations] == [("add", "add")]
    assert report.weight_bytes == table.nbytes


def test_convolutions_stay_channels_last_through_what_lies_between():
    def network(x):
        first = ops.relu(ops.conv(x, ops.constant(normal(8, 3, 3, 3)), SAME))
        pooled = ops.max_pool(ops.concat([first, first * 2], 1), SAME)
        second = ops.conv(pooled, ops.constant(normal(8, 16, 3, 3)), SAME) + first
        return ops.mean(second, (2, 3), keepdims=False)

    x, compiled = normal(2, 3, 6, 7), Compiled(network, "gpu", features=FEW_CORES)
    assert_close(compiled(x), Compiled(network, "cpu")(x))
    written = [
        result for operation in compiled.report(x).operations for result in operation.results
    ]
    assert all(result.startswith("float32[2, 6, 7, ") for result in written[:-1])
    assert compiled.kernels(x).count("map") <= 1


def batch_norm(outputs="float[1,8,5,5] y", dtype="float32", scale=1):
    kind = {"float32": "float", "float16": "float16"}[dtype]
    text = f"""({kind}[1,4,5,5] x) => ({outputs.replace("float", kind)}) {{
        c = Conv<pads=[1,1,1,1]>(x, w, b)
        y = BatchNormalization(c, scale, shift, mean, variance)
    }}"""
    small = {name: normal(8, seed=len(name)) for name in ("b", "shift", "mean")}
    weights = {"w": normal(8, 4, 3, 3) * scale, "scale": normal(8) * scale, **small}
    weights["variance"] = np.full(8, 0.3)
    return model(text, **{name: array.astype(dtype) for name, array in weights.items()})


@pytest.mark.parametrize(
    ("outputs", "fused"),
    [
        ("float[1,8,5,5] y", ("conv", "add")),
        ("float[1,8,5,5] y, float[1,8,5,5] c", ("conv", "add", "subtract", "multiply", "add")),
    ],
)
def test_batch_norm_folds_into_a_convolution_that_nothing_else_reads(outputs, fused):
    source, feeds = batch_norm(outputs), {"x": normal(1, 4, 5, 5)}
    loaded = session(source, "gpu")
    for result, expected in zip(loaded.run(None, feeds), reference(source, feeds), strict=True):
        assert_close(result, expected)
    assert loaded._report(feeds).operations[0].fused == fused


def test_batch_norm_is_not_folded_where_the_weights_would_overflow():
    source = batch_norm(dtype="float16", scale=300)
    feeds = {"x": normal(1, 4, 5, 5, dtype="float16") / np.float16(5000)}
    (result,) = session(source, "gpu").run(None, feeds)
    assert np.isfinite(result).all()
    assert_close(result, *session(source, "cpu").run(None, feeds))


@pytest.mark.parametrize("profile", ["gpu", "small"])
def test_more_operands_and_results_than_a_kernel_can_bind(profile):
    arrays = [normal(3, 5, seed=seed) for seed in range(60)]

    def function(*values):
        sums = [values[0]]
        for value in values[1:]:
            sums.append(sums[-1] + value)
        return [ops.concat(values, 1), *sums[1:]]

    joined, *sums = Compiled(function, profile)(*arrays)
    assert_close(joined, np.concatenate(arrays, 1))
    assert_close(np.array(sums), np.cumsum(arrays, 0, np.float64)[1:])


def test_a_stencil_that_doubles_at_each_step_does_not_explode():
    def smooth(x):
        for _ in range(40):
            size = x.shape[0]
            x = (ops.slice_axis(x, 0, 0, size - 1) + ops.slice_axis(x, 0, 1, size)) * 0.5
        return x

    x = normal(64)
    assert_close(Compiled(smooth, "gpu")(x), Compiled(smooth, "cpu")(x))


@pytest.mark.parametrize(("profile", "optimize"), [("cpu", True), ("gpu", True), ("gpu", False)])
def test_a_chain_of_ten_thousand_nodes(profile, optimize):
    nodes = " ".join(f"x{i + 1} = Add(x{i}, c{i % 7})" for i in range(10_000))
    steps = {f"c{i}": np.float32([i + 2]) for i in range(7)}
    source = model(f"(float[1] x0) => (float[1] x10000) {{ {nodes} }}", **steps)
    loaded, results = session(source, profile, optimize=optimize), []
    work = counted(lambda: results.extend(loaded.run(None, {"x0": np.float32([1])})))
    assert results[0] == 1 + sum(i % 7 + 2 for i in range(10_000))
    assert work["dispatches"] == 10_000 if not optimize else work["dispatches"] < 100
    assert work["kernels_compiled"] <= 3


def test_operands_that_are_pinned_late_still_count_against_the_budget():
    def function(x):
        parts = [x * (n + 2) for n in range(12)]
        weights = ops.constant(normal(4, 4))
        return ops.concat([ops.concat(parts, 0), *(ops.matmul(part, weights) for part in parts)], 0)

    x = normal(2, 4)
    assert_close(Compiled(function, "small")(x), Compiled(function, "cpu")(x))


def test_sibling_products_merge_unless_more_would_fuse_into_them():
    weights = [normal(24, columns, seed=columns) for columns in (8, 16, 32, 40)]
    x, shift = normal(2, 9, 24), normal(16)

    def siblings(x):
        a, b, c, d = (ops.matmul(x, ops.constant(w)) for w in weights)
        parts = a, (b + ops.constant(shift)) * 3.0, c * 0.5, ops.relu(d)
        return [ops.permute(part, (1, 0, 2)) for part in parts]

    compiled = Compiled(siblings, "gpu")
    a, b, c, d = (x.astype(np.float64) @ w for w in weights)
    for result, right in zip(
        compiled(x), (a, (b + shift) * 3, c / 2, np.maximum(d, 0)), strict=True
    ):
        assert_close(result, right.swapaxes(0, 1))
    assert compiled.kernels(x).count("matmul") == 2


def test_an_operand_does_not_narrow_its_sibling():
    x, small, large = normal(16, 24), normal(24, 16), normal(24, 16, seed=1) * 1e4

    def siblings(x):
        a, b = (ops.transpose(ops.matmul(x, ops.constant(w))) for w in (small, large))
        return ops.matmul(a, x), b

    assert_close(Compiled(siblings, "gpu", precision="half")(x)[1], (x @ large).T, 1e-3)


@pytest.mark.parametrize("profile", ["gpu", "small"])
def test_a_step_of_a_decoder_stores_nothing_large_but_its_caches(profile):
    def step(new, keys, values):
        query, key, value = (ops.permute(ops.take(new, i, 0), (0, 2, 1, 3)) for i in rows)
        keys, values = ops.concat([keys, key], 2), ops.concat([values, value], 2)
        scores = ops.matmul(query * 0.5, ops.transpose(keys) * 0.25)
        return ops.matmul(ops.softmax(scores, [-1]), values), keys, values

    rows = [ops.constant(np.int32(i)) for i in range(3)]
    compiled = Compiled(step, profile, symbolic=True)
    for length in (5, 70):
        arrays = normal(3, 2, 1, 6, 8), *normal(2, 2, 6, length, 8, seed=1)
        query, *added = arrays[0].astype(np.float64).swapaxes(2, 3)
        keys, values = (np.concatenate(pair, 2) for pair in zip(arrays[1:], added, strict=True))
        weights = np.exp(query @ keys.mT / 8)
        expected = weights / weights.sum(-1, keepdims=True) @ values, keys, values
        for result, right in zip(compiled(*arrays), expected, strict=True):
            assert_close(result, right)
        operations = compiled.report(*arrays).operations
        assert sorted(x.kernel for x in operations) == ["map", "map", "matvec", "matvec", "rows"]
        assert all(len(x.results) == 1 for x in operations)


def test_a_chain_of_softmaxes_makes_no_kernel_of_quadratic_size():
    def chain(x):
        for _ in range(16):
            x = x + ops.softmax(x, [1])
        return x

    x, compiled = normal(5, 70), Compiled(chain, "gpu", symbolic=True)
    assert_close(compiled(x), Compiled(chain, "cpu")(x), 1e-5)
    codes = [
        x.program.code for level in compiled.device.levels for x in level if hasattr(x, "program")
    ]
    assert max(map(len, codes)) < 200_000


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_chain_of_large_constants_is_computed_once(profile):
    start = normal(5000)

    def chain(x):
        table = ops.constant(start)
        for _ in range(50):
            x = x + (table := ops.elementwise("sin", table))
        return x

    with mock.patch.object(evaluation, "compute", side_effect=evaluation.compute) as spy:
        result = Compiled(chain, profile)(start)
    tables = itertools.accumulate(range(50), lambda x, _: np.sin(x), initial=start.astype("f8"))
    assert_close(result, sum(tables))
    assert spy.call_count < 200


@pytest.mark.parametrize("profile", ["gpu", "bare"])
def test_a_size_that_is_used_as_a_number_has_64_bits(profile):
    def scaled(x):
        size = x.shape[0]
        numbers = [size * 16000, 7 - size * 65025, size * size]
        return ops.constant(numbers, np.dtype("int64")), x / (size * 255 * 255)

    compiled = Compiled(lambda x: [y + y for y in scaled(x)], profile, symbolic=True)
    for size in (5, 300_000):
        numbers, quotients = compiled(np.ones(size, "f4"))
        assert numbers.tolist() == [size * 32000, 14 - size * 130050, 2 * size * size]
        assert_close(quotients, np.full(size, 2 / size / 255**2))


@pytest.mark.parametrize("profile", ["gpu", "webgpu", "cuda"])
def test_a_number_and_its_negative_do_not_cancel_infinities(profile):
    x = np.float32([np.inf, -np.inf, np.nan, 1])
    for result in Compiled(
        lambda x: [x + -x, -x + x, -x - -x, ops.elementwise("negative", -x) - x], profile
    )(x):
        np.testing.assert_array_equal(result, [np.nan, np.nan, np.nan, 0])
