"""One plan serves every shape that passes its guards."""

from functools import partial

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.compiler.plan import choosing
from pumice.kernels import specialization
from pumice.ops.indexing import scatter
from pumice.runtime.device import Dispatch
from tests.support import devices
from tests.support.devices import EVERYWHERE
from tests.support.running import Compiled, assert_close, model, normal, reference, session, traces


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_only_a_failed_guard_or_a_size_of_0_or_1_traces_again(profile):
    def function(x):
        return ops.slice_axis(x, 0, 0, min(x.shape[0], 5)) * x.shape[0]

    compiled, traces = Compiled(function, profile, symbolic=True), []
    for size in (3, 5, 2, 9, 70, 1, 0, 4, 6):
        x = normal(size)
        assert_close(compiled(x), x[:5] * size)
        traces.append(compiled.traces)
    assert traces == [1, 1, 1, 2, 2, 3, 4, 4, 4]


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_sizes_that_were_equal_by_chance_are_checked_again(profile):
    compiled = Compiled(lambda a, b: ops.softmax(a + b, [1]), profile, symbolic=True)
    for left, right in (((4, 4), (4, 4)), ((3, 5), (3, 5)), ((3, 5), (1, 5)), ((6, 2), (6, 2))):
        a, b = normal(*left), normal(*right, seed=1)
        assert_close(compiled(a, b), np.exp(a + b) / np.exp(a + b).sum(1, keepdims=True))
    with pytest.raises(ValueError, match=r"cannot broadcast \[3, 5\] with \[3, 4\]"):
        compiled(normal(3, 5), normal(3, 4))


@pytest.mark.parametrize("profile", EVERYWHERE)
@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) n = Slice(s, zero, one) m = Sub(n, two) y = Slice(x, one, m)",
        "y = Slice(x, minus, least, zero, minus)",
        "y = Slice(x, least, most, one, two)",
        "s = Shape<end=1>(x) n = Div(s, two) t = Concat<axis=0>(n, one) y = Expand(one_f, t)",
        "s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) g = Gather(r, one) y = Div(x, g)",
        "n = Size(x) z = Squeeze(zero) o = Squeeze(two) r = Range(z, n, o)"
        " f = Cast<to=1>(r) y = Unsqueeze(f, zero)",
        "s = Shape(x) f = Cast<to=1>(s) h = Mul(f, half) i = Cast<to=7>(h) y = ConstantOfShape(i)",
        "a, b = Split<axis=1, num_outputs=2>(x) y = Concat<axis=1>(b, x, a)",
        "t = Concat<axis=0>(minus, one) r = Reshape(x, t) y = Transpose(r)",
    ],
)
def test_shape_arithmetic_across_sizes(profile, body):
    numbers = {"zero": 0, "one": 1, "two": 2, "minus": -1, "least": -(2**63), "most": 2**63 - 1}
    weights = {name: np.int64([number]) for name, number in numbers.items()}
    weights |= {"one_f": np.float32([1]), "half": np.float32([0.5])}
    source = model(f"(float[n,m] x) => (float[?,?] y) {{ {body} }}", **weights)
    loaded = session(source, profile)
    for shape in ((8, 6), (9, 7), (3, 2), (4, 3), (2, 9), (1, 4)):
        feeds = {"x": normal(*shape)}
        assert_close(*loaded.run(None, feeds), *reference(source, feeds))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_shape_that_is_an_input_is_read_at_every_call(profile):
    loaded = session(
        model("(float[12] x, int64[2] s) => (float[?,?] y) { r = Relu(x) y = Reshape(r, s) }"),
        profile,
    )
    x = normal(12)
    for shape in ([3, 4], [2, -1], [3, 4]):
        assert_close(*loaded.run(None, {"x": x, "s": shape}), np.maximum(x, 0).reshape(shape))


def test_a_tensor_past_the_largest_allocation_is_refused_before_anything_is_allocated():
    compiled = Compiled(
        lambda x: ops.broadcast_to(x, (40_000, 20_000)) + 1,
        "gpu",
        features={"max_allocation": 2**31},
    )
    with pytest.raises(pumice.UnsupportedError, match=r"3\.0 GiB is over .* allocation, 2\.0 GiB"):
        compiled(normal(1, 20_000))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_view_that_is_never_stored_is_counted_to_32_bits(symbolic, dtype):
    def pick(repeats, x, indices):
        flat = ops.reshape(ops.broadcast_to(x, (repeats, 10_007)), (repeats * 10_007,))
        return ops.take(flat, indices, 0)

    x, indices = normal(1, 10_007), np.array([5, 2**31 + 7, -1]).astype(dtype)
    result = Compiled(partial(pick, 400_000), "gpu", symbolic=symbolic)(x, indices)
    np.testing.assert_array_equal(result, x[0, indices % 10_007])
    with pytest.raises(pumice.UnsupportedError, match="cannot count to 5,003,500,000"):
        Compiled(partial(pick, 500_000), "gpu", symbolic=symbolic)(x, indices)


@pytest.mark.parametrize(("rows", "dtype"), [(49_152, "uint8"), (15_360, "uint32")])
def test_tensors_of_over_2_to_the_31_elements_or_bytes(rows, dtype):
    columns = 2**16 + 3
    size = rows * columns * np.dtype(dtype).itemsize
    features, memory = devices.real().features, devices.real().info.memory
    if features.max_allocation < size or memory < 4 * size:
        pytest.skip("this device cannot hold such a tensor")

    def checksums(a, b):
        table = scatter(a + b, [ops.constant([rows - 1])], b * 3)
        return [ops.reduce("add", ops.cast(table, np.dtype("int64")), [axis]) for axis in (0, 1)]

    a, b = (np.random.default_rng(n).integers(0, 40, n, dtype) for n in (rows, columns))
    down, across = Compiled(checksums, "gpu")(a[:, None], b[None])
    a, b = a.astype(np.int64), b.astype(np.int64)
    np.testing.assert_array_equal(down[0], a[:-1].sum() + b * (rows + 2))
    np.testing.assert_array_equal(across[:, 0], [*(a[:-1] * columns + b.sum()), 3 * b.sum()])


def test_an_input_that_decides_a_shape_is_known_by_its_own_shape_too():
    body = (
        "r = ReduceMin<axes=[0]>(s)  m = ReduceMax(r)  u = Reshape(m, one)  y = ConstantOfShape(u)"
    )
    loaded = session(model(f"(int64[a,b] s) => (float[?] y) {{ {body} }}", 13, one=[1]), "cpu")
    for shape in ((2, 3), (3, 2)):
        assert loaded.run(None, {"s": np.arange(1, 7).reshape(shape)})[0].shape == shape[1:]


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_sizes_as_data_and_deeply_nested_sizes(profile):
    def function(x):
        size, rest = x.shape[0], x
        for _ in range(30):
            rest = ops.slice_axis(rest, 0, rest.shape[0] // 10, rest.shape[0])
        large = ops.constant([size], x.dtype) * 10**9 + 2**40
        return size - x + large, rest + 1, ops.slice_axis(x, 0, 1, size, 2**40) + 1

    compiled = Compiled(function, profile, symbolic=True)
    for size in (900, 1000):
        x = rest = np.arange(size)
        for _ in range(30):
            rest = rest[len(rest) // 10 :]
        expected = (size - x + size * 10**9 + 2**40, rest + 1, x[1:2] + 1)
        for result, right in zip(compiled(x), expected, strict=True):
            assert_close(result, right)


def test_padding_of_no_width_needs_no_trace_of_its_own():
    body = """c = Conv<auto_pad = "SAME_UPPER", strides = [2]>(x, w)
        s = Shape<start = 2>(c)  r = Mod(s, four)  p = Concat<axis = 0>(r, k)
        y = Pad(c, p, , last)"""
    weights = {"w": normal(1, 1, 3), "four": [4], "last": [2]}
    source = model(f"(float[1,1,n] x, int64[1] k) => (float[1,1,?] y) {{ {body} }}", **weights)
    loaded = session(source, "gpu")
    with traces() as count:
        for length in range(20, 30):
            feeds = {"x": normal(1, 1, length), "k": np.array([length % 3])}
            assert_close(*loaded.run(None, feeds), *reference(source, feeds))
    assert count.call_count == 1


def test_neighbours_that_wrap_round_a_fixed_size_with_64_bit_indices():
    a, b = normal(2048, 1), normal(1, 3)
    np.testing.assert_array_equal(Compiled(lambda a, b: a + b, "wide")(a, b), a + b)


@pytest.mark.parametrize("profile", ["gpu", "small"])
def test_large_work_takes_vectors_where_its_sizes_allow(profile, monkeypatch):
    monkeypatch.setattr(specialization, "LEAST_ALIGNED", 1000)
    monkeypatch.setattr(choosing, "LEAST_ALIGNED", 1000)

    def work(x, gain):
        scaled = x * gain
        return ops.transpose(scaled) + 1, ops.reduce("add", scaled * x, [1, 2]), scaled - 2

    compiled, programs = Compiled(work, profile, symbolic=True), []
    for shape in [(3, 30, 41), (5, 31, 42), (3, 31, 44), (7, 9, 100), (4, 24, 48), (2, 3, 8)]:
        x, gain = normal(*shape), normal(shape[0], 1, 1)
        scaled = x.astype(float) * gain
        wanted = scaled.swapaxes(1, 2) + 1, (scaled * x).sum((1, 2), keepdims=True), scaled - 2
        for result, expected in zip(compiled(x, gain), wanted, strict=True):
            assert_close(result, expected)
        commands = (x for level in compiled.device.levels for x in level)
        programs.append({x.program.code for x in commands if isinstance(x, Dispatch)})
    assert programs[0] == programs[1] and programs[1].isdisjoint(programs[4])
    assert programs[1] != programs[2] == programs[3]
