import math
from dataclasses import dataclass

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.arrays import assert_same, sample
from tests.support.running import measured


def plain_loop(count, body, state):
    for i in range(count):
        state = body(np.int32(i), state)
    return state


def escape(np):
    def body(_, state):
        z, c, steps = state["z"], state["c"], state["steps"]
        inside = abs(z) < 2
        return {"steps": steps + inside, "c": c, "z": np.where(inside, z * z + c, z)}

    return body


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_an_elementwise_loop_is_one_kernel(device, size):
    c = (sample(size, "complex64") / 4).round(1)
    start = {"z": c * 0, "c": c, "steps": np.zeros(size, np.int32)}
    state = pumice.loop(9, escape(xp), {k: xp.asarray(x, device=device) for k, x in start.items()})
    expected = plain_loop(9, escape(np), start)
    assert_same([state[key] for key in start], [expected[key] for key in start], 1e-5)


def test_the_count_of_a_loop_compiles_nothing(gpu):
    table, x = xp.asarray(sample(700), device=gpu), xp.asarray(sample(999), device=gpu)

    def run(count):
        y = pumice.loop(count, lambda i, y: y * 0.5 + table[i] * x, x)
        kernels, (host, first) = pumice.explain(y).kernels, map(np.asarray, (table, x))
        assert_same(y, plain_loop(count, lambda i, y: y * 0.5 + host[i] * first, first))
        return kernels

    assert run(100) == ("loop",)
    with measured() as changes:
        assert run(7) == run(256) == ("loop",)
    assert changes["kernels_compiled"] == 0
    assert run(700) == ("loop",) * 3


@pytest.mark.parametrize("count", [0, 1, 2, 300])
def test_a_loop_of_products_reductions_and_assignments(device, count):
    def body(np, matrix):
        def step(i, state):
            x, norms, total = state
            x = matrix @ x
            norms = norms.copy()
            norms[i % 8] = np.sqrt((x * x).sum())
            return x / norms[i % 8], norms, total + 1

        return step

    matrix, start = abs(sample((6, 6))), (sample(6), np.zeros(8, np.float32), np.int64(0))
    given = tuple(xp.asarray(x, device=device) for x in start)
    result = pumice.loop(count, body(xp, xp.asarray(matrix, device=device)), given)
    assert_same(result, plain_loop(count, body(np, matrix), start))
    assert_same(given, start)


def test_float16_and_bool_states(device):
    def body(_, state):
        return state[0] + 1, state[1] ^ (state[0] > 2046)

    start = np.array([2040, 2045, 3], np.float16), np.array([True, False, True])
    result = pumice.loop(10, body, tuple(xp.asarray(x, device=device) for x in start))
    assert_same(result, plain_loop(10, body, start), 1e-9)


def test_loops_and_replays_draw_what_plain_code_would(device):
    def walk(loop, rng, x):
        def outer(_, x):
            x = loop(3, lambda _, y: y + rng.standard_normal(y.shape, y.dtype), x)
            return x * rng.random(dtype=x.dtype)

        return loop(4, outer, x) + rng.random(x.shape, x.dtype)

    def twice(loop, wrap):
        rng, x = xp.random.default_rng(0), xp.zeros(50, xp.float32, device=device)
        function = wrap(lambda x: walk(loop, rng, x))
        return function(x).tolist(), function(x).tolist(), float(rng.random())

    expected = twice(plain_loop, lambda function: function)
    assert expected[0] != expected[1]
    assert twice(pumice.loop, lambda function: function) == expected
    assert twice(pumice.loop, pumice.jit) == expected


def test_a_bad_index_in_a_loop_raises(device):
    table = xp.arange(100.0, device=device)
    with pytest.raises(IndexError):
        pumice.loop(101, lambda i, x: x + table[i], table).tolist()


def test_cond_reads_only_its_predicate_and_runs_one_branch(gpu):
    x = xp.asarray(source := sample(10_000), device=gpu)
    with measured() as changes:
        y = pumice.cond(x.max() > 0, lambda x: x + 1, pytest.fail, x).compute()
    assert changes["bytes_downloaded"] == 1
    assert_same(y, source + 1)


def test_cond_within_a_loop(device):
    def collatz(_, n):
        return pumice.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

    assert int(pumice.loop(10, collatz, xp.asarray(27, device=device))) == 214


def _assign(x):
    x[0] = 1
    return x


@pytest.mark.parametrize(
    ("error", "words", "body"),
    [
        (ValueError, "becomes one of shape", lambda i, x, _: x[1:]),
        (TypeError, "float32 becomes float64", lambda i, x, _: x * i),
        (TypeError, "not nested", lambda i, x, _: (x, x)),
        (TypeError, "has no value", lambda i, x, _: x if x[0] > 0 else -x),
        (TypeError, "has no value", lambda i, x, _: x[x > 0]),
        (TypeError, "from outside", lambda i, x, outer: _assign(outer)),
        (TypeError, "from outside", lambda i, x, _: pumice.cond(i > 0, _assign, abs, x)),
        (TypeError, "without a seed", lambda i, x, _: xp.random.default_rng()),
        (ValueError, "branches give shapes", lambda i, x, _: pumice.cond(i > 0, abs, xp.sum, x)),
    ],
)
def test_a_body_that_cannot_be_repeated_is_refused(error, words, body):
    outer = xp.zeros(3, xp.float32)
    with pytest.raises(error, match=words):
        pumice.loop(5, lambda i, x: body(i, x, outer), xp.ones(3, xp.float32))
    assert outer.tolist() == [0, 0, 0]


# jit


def counting(function):
    def wrapper(*args, **kwargs):
        jitted.traces += 1
        return function(*args, **kwargs)

    jitted = pumice.jit(wrapper)
    jitted.traces = 0
    return jitted


@dataclass(frozen=True)
class Layer:
    weights: object
    rate: float


def test_jit_traces_once_for_all_arrays_and_floats(device):
    def step(layer, x, *, name):
        y = x @ layer.weights
        return {
            name: (y * y).sum(),
            "next": Layer(layer.weights * (1 - layer.rate / 2), layer.rate),
        }

    jitted, x = counting(step), sample((5, 8))
    for seed in range(3):
        weights, rate = sample((8, 3), seed=seed), 0.1 * seed
        result = jitted(Layer(xp.asarray(weights, device=device), rate), x, name="loss")
        expected = step(Layer(weights, rate), x, name="loss")
        assert_same(*([r["loss"], r["next"].weights] for r in (result, expected)))
        assert result["next"].rate == rate
    assert jitted.traces == 1


def test_a_replay_at_a_new_shape_compiles_nothing(gpu):
    jitted = counting(lambda x: xp.exp(x).mean() / len(x))
    jitted(xp.asarray(sample(100), device=gpu)).compute()
    with measured() as changes:
        assert_same(jitted(xp.asarray(x := sample(777), device=gpu)), np.exp(x).mean() / 777)
    assert (jitted.traces, changes["kernels_compiled"]) == (2, 0)


def test_jit_traces_again_where_python_looks_at_a_value():
    jitted, x = counting(lambda x, k, n: x * k if k > 0 else x + math.sqrt(-k) * n), xp.ones(2)
    results = [
        float(jitted(x, *rest)[0]) for rest in [(2.0, 1), (3.0, 1), (-4.0, 1), (-9.0, 1), (-9.0, 2)]
    ]
    assert (results, jitted.traces) == ([2, 3, 3, 4, 7], 4)


def test_jit_follows_the_arrays_that_it_closes_over_and_assigns_to_them(device):
    weights, calls = xp.ones(100, device=device), xp.zeros((), xp.int32, device=device)

    @counting
    def step(x, out):
        calls[...] += 1
        out[1:] = x[1:] * weights[1:]
        return out

    x, outs = xp.arange(100.0, device=device), xp.zeros((2, 100), device=device)
    assert step(x, first := outs[0]) is first
    weights *= 3
    step(x, outs[1])
    assert_same(outs, np.arange(100.0) * [[1], [3]])
    assert (int(calls), step.traces) == (2, 1)


def test_jit_notices_a_change_in_what_its_python_code_has_read():
    scale = xp.asarray([2.0])
    jitted = counting(lambda x: x * float(scale.sum()))
    assert [float(jitted(xp.ones(()))) for _ in range(2)] == [2, 2]
    scale += 1
    assert (float(jitted(xp.ones(()))), jitted.traces) == (3, 2)


def test_jit_refuses_what_a_replay_would_get_wrong():
    x, leaked = xp.zeros(3), []
    with pytest.raises(TypeError, match="gets twice"):
        pumice.jit(lambda a, b: _assign(a) + b)(x, x[:])
    with pytest.raises(TypeError, match="NumPy array"):
        pumice.jit(_assign)(np.zeros(3))
    with pytest.raises(TypeError, match="changes a list"):
        pumice.jit(lambda items: items.append(1))([x])
    with pytest.raises(TypeError, match="keeps an array"):
        pumice.jit(lambda a: leaked.append(a + 1))(x)
    assert x.tolist() == [0, 0, 0]
