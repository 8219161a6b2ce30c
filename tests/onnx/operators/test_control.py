import signal
import threading

import numpy as np
import onnx
import pytest

import pumice
from tests.support.devices import EVERYWHERE
from tests.support.running import assert_close, counted, model, normal, reference, session, traces


def check(source, profile, *calls):
    loaded = session(source, profile)
    for feeds in calls:
        for result, expected in zip(loaded.run(None, feeds), reference(source, feeds), strict=True):
            assert result.dtype == expected.dtype
            assert_close(result, expected)
    return loaded


BRANCHES = """(float[n, 8] x) => (float[?, ?] y) {
    hidden = MatMul(x, w)
    total = ReduceSum<keepdims = 0>(hidden)
    zero = Constant<value = float {0}>()
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[?, ?] r) { r = Relu(hidden) },
        else_branch = b () => (float[?, ?] t) { t = Transpose(hidden) }
    >
}"""


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_both_branches_on_computed_data_share_what_came_before(profile):
    source = model(BRANCHES, w=abs(normal(8, 3)))
    calls = [{"x": sign * abs(normal(n, 8))} for n in (4, 9) for sign in (1, -1)]
    with traces() as count:
        loaded = check(source, profile, *calls)
    assert count.call_count == 2
    for feeds in calls[:2]:
        report = loaded._report(feeds)
        assert sum(op.fused.count("matmul") for op in report.operations) == 1
        assert report.round_trips == 1
    if loaded.device.kind != "cpu":
        assert counted(lambda: loaded.run(None, calls[1]))["bytes_downloaded"] == 1 + 4 * 3 * 4


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_a_computed_length_is_a_named_size(profile):
    text = """(float[n] durations) => (float[?, 3] y) {
        whole = Ceil(durations)
        total = ReduceSum<keepdims = 0>(whole)
        length = Cast<to = 7>(total)
        steps = Range(zero, length, one)
        row = Unsqueeze(length, axes)
        shape = Concat<axis = 0>(row, three)
        column = Unsqueeze(steps, last)
        wide = Expand(column, shape)
        real = Cast<to = 1>(wide)
        y = Mul(real, total)
    }"""
    source = model(text, zero=0, one=1, axes=[0], last=[1], three=[3])
    with traces() as count:
        loaded = check(source, profile, *({"durations": abs(normal(n))} for n in (5, 70, 9)))
    assert count.call_count == 1
    assert loaded._report({"durations": abs(normal(5))}).round_trips == 1
    check(source, profile, {"durations": np.float32([0, 0])}, {"durations": np.float32([0, 1])})


@pytest.mark.parametrize(("step", "traced"), [(0.5, 1), (-1, 1), (0.1, 2)])
def test_a_range_of_floats_up_to_a_computed_limit(step, traced):
    text = """(float[n] x) => (float[?] y) {
        longest = ReduceMax<keepdims = 0>(x)
        limit = Mul(longest, step)
        y = Range(zero, limit, step)
    }"""
    source = model(text, zero=np.float32(0), step=np.float32(step))
    with traces() as count:
        check(source, "gpu", {"x": np.float32([3, 1])}, {"x": np.float32([2, 40.5, 7])})
    assert count.call_count == traced


def test_a_small_input_that_decides_a_shape_is_traced_once_and_costs_no_round_trip():
    text = """(float[n] x, int64[1] start) => (float[?] y) {
        end = Add(start, width)
        part = Slice(x, start, end)
        y = Neg(part)
    }"""
    calls = [{"x": normal(50), "start": np.array([start])} for start in (2, 30, 7)]
    with traces() as count:
        loaded = check(model(text, width=[4]), "gpu", *calls)
    assert count.call_count == 1
    assert loaded._report(calls[0]).round_trips == 0
    check(
        model(text, width=[4]),
        "gpu",
        *({"x": normal(9), "start": np.array([i])} for i in (-7, -2, 8)),
    )


FOR = """(int64 n, float[b, 8] x) => (float[b, 8] y, float[?, b] sums) {
    bias = Tanh(x)
    y, sums = Loop(n, , x) <body = g (int64 i, bool c, float[b, 8] h)
            => (bool d, float[b, 8] k, float[b] s) {
        d = Identity(c)
        product = MatMul(h, w)
        time = Cast<to = 1>(i)
        total = Sum(product, bias, time)
        k = Sin(total)
        s = ReduceSum<keepdims = 0>(k, axes)
    }>
}"""


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_a_loop_of_known_length_is_one_submit_for_any_length(profile):
    source = model(FOR, w=normal(8, 8) / 8, axes=[1])
    calls = [{"n": np.array(n), "x": normal(3, 8)} for n in (2, 11, 5)]
    with traces() as count:
        loaded = check(source, profile, *calls)
    assert count.call_count == 1
    assert loaded._report(calls[0]).round_trips == 0
    assert [x.shape for x in loaded.run(None, calls[0] | {"n": np.array(-3)})] == [(3, 8), (0, 3)]
    check(source, profile, calls[0] | {"n": np.array(1)})


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_states_that_swap_pass_through_or_become_constant_in_nested_loops(profile):
    text = """(float[3] x, float[3] z) => (float[3] a, float[3] b, float[3] c, float[4, 3] all) {
        a, b, c, all = Loop(four, , x, z, z)
            <body = g (int64 i, bool t, float[3] p, float[3] q, float[3] r)
                => (bool u, float[3] p2, float[3] q2, float[3] r2, float[3] s) {
            u = Identity(t)
            p2 = Identity(q)
            r2 = Identity(ones)
            s = Identity(p)
            q2 = Loop(four, , p) <body = h (int64 j, bool v, float[3] m) => (bool w, float[3] m2) {
                w = Identity(v)
                m2 = Sum(m, r, x)
            }>
        }>
    }"""
    check(
        model(text, four=4, ones=np.ones(3, "f")), profile, {"x": normal(3), "z": normal(3, seed=1)}
    )


WHILE = """(float[n] x, float bound) => (float[?] y, float[?] totals) {
    scale = Cos(bound)
    y, totals = Loop("", yes, x) <body = g (int64 i, bool c, float[?] h)
            => (bool d, float[?] k, float s) {
        s = ReduceL1<keepdims = 0>(h)
        more = Mul(x, scale)
        k = Concat<axis = 0>(h, more)
        d = Less(s, bound)
    }>
}"""


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_a_while_loop_whose_state_grows(profile):
    calls = [
        {"x": normal(n), "bound": np.array(bound, "f")} for n, bound in ((5, 25), (80, 400), (5, 0))
    ]
    with traces() as count:
        check(model(WHILE, yes=True), profile, *calls)
    assert count.call_count <= 4  # the graph and the body, and again for a result of one row


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_loop_that_slices_by_its_counter(profile):
    text = """(float[n, 2] x) => (float[?, 1, 2] y) {
        shape = Shape(x)
        n = Gather(shape, zero)
        y = Loop(n, yes) <body = g (int64 i, bool c) => (bool d, float[1, 2] s) {
            d = Identity(c)
            start = Unsqueeze(i, axes)
            end = Add(start, one)
            row = Slice(x, start, end)
            s = Neg(row)
        }>
    }"""
    check(
        model(text, zero=0, yes=True, axes=[0], one=[1]),
        profile,
        {"x": normal(40, 2)},
        {"x": normal(3, 2)},
    )


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_loop_that_appends_to_a_sequence(profile):
    text = """(float[n, 3] x) => (float[3, ?] y, int64 length) {
        rows = SplitToSequence<keepdims = 0>(x, one)
        count = SequenceLength(rows)
        empty = SequenceEmpty()
        list = Loop(count, yes, empty) <body = g (int64 i, bool c, seq(float[3]) a)
                => (bool d, seq(float[3]) b) {
            row = SequenceAt(rows, i)
            twice = Add(row, row)
            b = SequenceInsert(a, twice, zero)
            least = ReduceMin<keepdims = 0>(row)
            d = Greater(least, floor)
        }>
        shorter = SequenceErase(list)
        length = SequenceLength(shorter)
        mapped = SequenceMap<body = m (float[3] p) => (float[3] q) { q = Abs(p) }>(list)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(mapped)
    }"""
    stops = normal(6, 3)
    stops[2, 1] = -20
    check(
        model(text, yes=True, zero=0, one=1, floor=np.float32(-9)),
        profile,
        {"x": normal(6, 3)},
        {"x": stops},
    )


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize(("axis", "new_axis"), [(0, 1), (-1, 1), (0, 0), (-1, 0)])
def test_a_loop_that_only_appends_is_traced_once_for_every_length(profile, axis, new_axis):
    text = f"""(float[3, n] x, float[3, 1] h) => (float[] y) {{
        columns = SplitToSequence<axis = 1>(x)
        count = SequenceLength(columns)
        first = SequenceConstruct(h)
        list, last = Loop(count, yes, first, h) <body = g (int64 i, bool c, seq(float[3, 1]) a,
                float[3, 1] p) => (bool d, seq(float[3, 1]) b, float[3, 1] q) {{
            d = Identity(c)
            column = SequenceAt(columns, i)
            q = Max(p, column)
            b = SequenceInsert(a, q)
        }}>
        y = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(list)
    }}"""
    calls = ({"x": normal(3, n), "h": normal(3, 1)} for n in (4, 31, 2))
    with traces() as count:
        check(model(text, yes=True), profile, *calls)
    assert count.call_count == 1


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_scan_along_other_axes_and_backwards(profile):
    text = """(float[3] s, float[3, t] x, float[t, 3] z) => (float[3] last, float[3, t] y) {
        last, y = Scan<num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [1, 0], scan_output_axes = [1], scan_output_directions = [1],
            body = g (float[3] a, float[3] b, float[3] c) => (float[3] d, float[3] e) {
                e = Mul(a, b)
                d = Add(e, c)
            }>(s, x, z)
    }"""
    calls = [{"s": normal(3), "x": normal(3, t), "z": normal(t, 3)} for t in (7, 2, 1)]
    loaded = check(model(text), profile, *calls)
    last, y = loaded.run(None, {"s": normal(3), "x": normal(3, 0), "z": normal(0, 3)})
    assert y.shape == (3, 0) and np.array_equal(last, normal(3))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_an_index_out_of_range_in_a_loop_names_its_node(profile):
    text = """(float[3] x) => (float[5] y) {
        y = Loop(five, yes) <body = g (int64 i, bool c) => (bool d, float picked) {
            d = Identity(c)
            picked = Gather(x, i)
        }>
    }"""
    with pytest.raises(IndexError, match="Gather node 'picked'"):
        session(model(text, five=5, yes=True), profile).run(None, {"x": normal(3)})


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("limit", ['""', "most"])
def test_ctrl_c_stops_an_endless_loop_and_the_session_goes_on(profile, limit):
    text = f"""(float[2] x, bool go) => (float[2] y) {{
        y = Loop({limit}, go, x) <body = g (int64 i, bool c, float[2] a) => (bool d, float[2] b) {{
            d = Identity(c)
            b = Sin(a)
        }}>
    }}"""
    loaded = session(model(text, most=2**63 - 1), profile)
    main = threading.main_thread().ident
    if threading.get_ident() != main:
        pytest.skip("signals reach only the main thread")
    threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.run(None, {"x": normal(2), "go": np.array(True)})
    assert_close(loaded.run(None, {"x": normal(2), "go": np.array(False)})[0], normal(2))


def test_optionals():
    text = """(float[2] x) => (float[2] y, bool has, bool lacks) {
        some = Optional(x)
        none = Optional<type = float[2]>()
        has = OptionalHasElement(some)
        lacks = OptionalHasElement(none)
        y = OptionalGetElement(some)
    }"""
    check(model(text), "cpu", {"x": normal(2)})
    proto = onnx.load_from_string(model(text))
    proto.graph.node[-1].input[0] = "none"
    with pytest.raises(pumice.InputError, match="node 'y': the optional is empty"):
        session(proto.SerializeToString(), "cpu").run(None, {"x": normal(2)})


@pytest.mark.parametrize("profile", EVERYWHERE)
def test_a_count_agrees_with_its_mask_however_they_round(profile):
    text = """(float[10] p, float t) => (int64[1, ?] chosen, bool[10] mask) {
        sums = CumSum(p, zero)
        mask = LessOrEqual(sums, t)
        chosen = NonZero(mask)
    }"""
    loaded = session(model(text, zero=0), profile)
    for t in np.arange(1, 11, dtype="f") / 10:
        chosen, mask = loaded.run(None, {"p": np.full(10, 0.1, "f"), "t": t})
        np.testing.assert_array_equal(chosen, np.nonzero(mask))


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_a_loop_that_takes_no_turn_runs_nothing_of_its_body(profile):
    text = """(float[n] x, int64 k) => (float[?, 2] y) {
        y = Loop(zero, yes) <body = g (int64 i, bool c) => (bool d, float[2] s) {
            d = Identity(c)
            picked = Gather(x, k)
            flag = Cast<to = 9>(picked)
            s = If(flag) <
                then_branch = a () => (float[2] p) { p = Identity(pair) },
                else_branch = b () => (float[2] q) { q = Neg(pair) }
            >
        }>
    }"""
    calls = [{"x": normal(n), "k": np.array(k)} for n, k in ((3, 1), (3, 7), (4, 7))]
    check(model(text, zero=0, yes=True, pair=normal(2)), profile, *calls)


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_the_counter_has_its_declared_rank_and_float16_states_round(profile):
    text = """(float16[1] x) => (float16[1] y, int64[?, 1] numbers) {
        y, numbers = Loop(nine, yes, x) <body = g (int64[1] i, bool c, float16[1] a)
                => (bool d, float16[1] b, int64[1] j) {
            d = Identity(c)
            b = Add(a, one)
            j = Identity(i)
        }>
    }"""
    check(model(text, nine=9, yes=True, one=np.float16(1)), profile, {"x": np.float16([2045])})


def test_nested_loops_are_not_recorded_whole_where_they_come_to_many_turns():
    text = """(float[2] x) => (float[2] y) {
        y = Loop(n, yes, x) <body = g (int64 i, bool c, float[2] a) => (bool d, float[2] b) {
            d = Identity(c)
            b = Loop(n, yes, a) <body = h (int64 j, bool e, float[2] p) => (bool f, float[2] q) {
                f = Identity(e)
                q = Add(p, x)
            }>
        }>
    }"""
    feeds = {"x": np.float32([1, -2])}
    assert check(model(text, n=130, yes=True), "cpu", feeds)._report(feeds).round_trips == 1


def test_an_error_in_a_driven_loop_names_its_node_in_every_call():
    text = """(float[n] x, int64 count) => (float[?, ?] y) {
        y = Loop(count, yes) <body = g (int64 i, bool c) => (bool d, float[?] s) {
            d = Identity(c)
            end = Unsqueeze(i, zero)
            s = Slice(x, zero, end)
        }>
    }"""
    loaded = session(model(text, yes=True, zero=[0]), "cpu")
    for _ in range(2):
        with pytest.raises(pumice.InputError, match=r"^Loop node 'y': a loop cannot stack"):
            loaded.run(None, {"x": normal(5), "count": 3})
        assert loaded.run(None, {"x": normal(0), "count": 3})[0].shape == (3, 0)
        with pytest.raises(pumice.InputError, match=r"^Loop node 'y': a loop cannot stack"):
            loaded.run(None, {"x": normal(5), "count": 4})
