"""Under `jit`, one trace serves all sizes, and Python that needs a size as an int stays right."""

import json
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import pumice
import pumice.array as xp
import pumice.lang
from pumice import nn

LENGTHS = (5, 7, 12, 9, 31, 6, 18)


def counted(function):
    """The jitted function, and a list that grows with each trace."""
    traces = []

    def run(*arguments):
        traces.append(None)
        return function(*arguments)

    return pumice.jit(run), traces


def data(length, width=6):
    return np.random.default_rng(length).standard_normal((length, width), np.float32)


def assign(xp, x):
    y = x.copy()
    y[1:-1] = y[2:] - y[:-2]
    y[len(y) // 2] = 3
    y[::2, 1] *= 2
    return y


def attend(xp, x):
    heads = x.reshape(x.shape[0], 2, -1).swapaxes(0, 1)
    scores = heads @ heads.swapaxes(1, 2) / math.sqrt(heads.shape[-1])
    positions = xp.arange(len(x))
    weights = xp.exp(xp.where(positions[:, None] >= positions, scores, -xp.inf))
    return ((weights / weights.sum(-1, keepdims=True)) @ heads).swapaxes(0, 1).reshape(-1, 6)


GENERAL = {
    "elementwise": lambda xp, x: xp.tanh(x) * 2 + x[0],
    "reductions": lambda xp, x: x.sum(0) + x.mean(0) + x.max(0) + x.var(0),
    "len": lambda xp, x: x.sum(0) / len(x),
    "arithmetic": lambda xp, x: x * (x.size - x.shape[0] ** 2 // 3) + 1 / len(x) ** 0.5,
    "matmul": lambda xp, x: x @ x.T,
    "slices": lambda xp, x: x[1:] - x[:-1] + x[-1] + x[len(x) - 2],
    "steps": lambda xp, x: x[::-1][::2],
    "halves": lambda xp, x: x[: len(x) // 2].sum(0) - x[len(x) // 2 :].sum(0),
    "creation": lambda xp, x: xp.ones(x.shape, x.dtype) + xp.zeros_like(x) + xp.full(6, len(x)),
    "arange": lambda xp, x: x[:, 0] * xp.arange(1, len(x) + 1),
    "reshape": lambda xp, x: x.reshape(-1, 3).reshape(len(x), 2, -1).T.ravel(),
    "concatenate": lambda xp, x: xp.concatenate([x, 2 * x[1:]]),
    "scan": lambda xp, x: xp.cumsum(xp.sort(x, axis=0), axis=0),
    "assignment": assign,
    "attention": attend,
}


@pytest.mark.parametrize("name", GENERAL)
def test_a_second_trace_serves_all_lengths(name, device):
    function, traces = counted(lambda x: GENERAL[name](xp, x))
    for length in LENGTHS:
        result = function(xp.asarray(x := data(length), device=device))
        assert all(type(size) is int for size in result.shape)
        np.testing.assert_allclose(result, GENERAL[name](np, x.astype(float)), 1e-4, 1e-4)
    assert len(traces) == 2


def in_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x.shape[0] + 1))
    thread.start()
    thread.join()
    return found[0]


def as_json(x):
    try:
        return json.dumps(x.shape)
    except TypeError:
        return ""


NEEDS = {
    "branch": lambda x: 1 if len(x) > 8 else 2,
    "parity": lambda x: len(x) % 2 and 5,
    "range": lambda x: sum(range(len(x))),
    "key": lambda x: {9: 1, 31: 2}.get(len(x), 3),
    "member": lambda x: x.shape in {(6, 6), (18, 6)},
    "text": lambda x: len(f"{x.shape}"),
    "json": lambda x: len(json.dumps(x.shape)),
    "caught": lambda x: len(as_json(x)),
    "numpy": lambda x: int(np.arange(len(x)).sum() + np.prod(x.shape)),
    "math": lambda x: math.floor(math.log2(len(x))) + math.isqrt(x.size),
    "bits": lambda x: (1 << len(x).bit_length()) | len(x) & 3,
    "list": lambda x: len([0] * len(x)),
    "type": lambda x: len(x) * (type(len(x)) is int and isinstance(x.size, int)),
    "rounding": lambda x: round(len(x) / 4) + int(len(x) * 0.3),
    "thread": in_a_thread,
}


@pytest.mark.parametrize("name", NEEDS)
def test_python_may_use_a_size_in_any_way(name):
    function = pumice.jit(lambda x: x + NEEDS[name](x))
    for length in (*LENGTHS, 1, 2, *LENGTHS):
        x = data(length)
        np.testing.assert_allclose(function(xp.asarray(x)), x + NEEDS[name](x), 1e-6)


def test_a_branch_on_a_size_takes_one_trace_for_each_side():
    function, traces = counted(lambda x: x + 1 if len(x) < 10 else x - 1)
    for length in range(3, 20):
        assert float(function(xp.zeros(length))[-1]) == (1 if length < 10 else -1)
    assert len(traces) == 3


def test_sizes_that_were_equal_may_part():
    function = pumice.jit(lambda a, b: xp.concatenate([a, b]) / len(b))
    for m, n in ((3, 3), (4, 4), (4, 6), (7, 2), (5, 5), (1, 5), (0, 2)):
        np.testing.assert_allclose(function(xp.ones(m), xp.ones(n)), np.ones(m + n) / n)


def test_shapes_that_do_not_fit_give_the_usual_error():
    add = pumice.jit(lambda a, b: a + b)
    for n in (3, 4, 5):
        add(xp.ones(n), xp.ones(n))
    with pytest.raises(ValueError, match=r"\(6,\) and \(7,\) cannot be broadcast"):
        add(xp.ones(6), xp.ones(7))
    pick = pumice.jit(lambda x: x[4])
    for n in (9, 8, 7):
        pick(xp.ones(n))
    with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 with size 3"):
        pick(xp.ones(3))


def test_a_size_beyond_a_narrow_dtype_acts_as_in_numpy():
    below, plus = pumice.jit(lambda x: x < len(x)), pumice.jit(lambda x: x + len(x))
    for n in (100, 200, 255):
        x = np.arange(n, dtype=np.uint8)[::-1] + 1
        np.testing.assert_array_equal(below(xp.asarray(x)), x < n)
        np.testing.assert_array_equal(plus(xp.asarray(x)), x + n)
    assert bool(below(xp.full(300, 255, xp.uint8)).all())
    with pytest.raises(OverflowError):
        plus(xp.ones(300, xp.uint8))


def test_sizes_leave_a_trace_as_ints():
    log, kept = [], {}

    @pumice.jit
    def function(x):
        log.append(x.shape)
        kept["ones"] = xp.ones(len(x))[1:]
        return x.shape, len(x) / 2

    for n in LENGTHS:
        shape, half = function(xp.ones(n))
        assert (shape, half, type(shape[0]), type(half)) == ((n,), n / 2, int, float)
    assert json.dumps([log[1], kept["ones"].shape]) == json.dumps([[7], [log[-1][0] - 1]])
    assert float(kept["ones"].sum()) == log[-1][0] - 1


HIDDEN = {
    "attribute": (lambda x: SimpleNamespace(n=len(x)), lambda result: result.n),
    "slice": (lambda x: slice(len(x)), lambda result: result.stop),
    "closure": (lambda x: (lambda n: lambda: n)(len(x)), lambda result: result()),
    "array": (lambda x: SimpleNamespace(a=xp.ones(len(x))), lambda result: result.a.shape[0]),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_result_that_is_no_tree_may_hold_a_size(name):
    hide, find = HIDDEN[name]
    function = pumice.jit(hide)
    found = [find(function(xp.ones(n))) for n in LENGTHS]
    assert json.dumps(found) == json.dumps(LENGTHS)


def test_a_result_that_is_no_tree_may_hold_a_float():
    function = pumice.jit(lambda rate: SimpleNamespace(rate=2 * rate))
    assert [function(rate).rate for rate in (1.0, 2.0)] == [2, 4]


def test_a_size_that_outlives_its_trace_is_a_constant_of_the_next():
    kept = []
    keep = pumice.jit(lambda x: kept.append(slice(len(x))))
    keep(xp.ones(3)), keep(xp.ones(4))
    four = kept[-1].stop
    function = pumice.jit(lambda x: xp.zeros(four + len(x)))
    assert [function(xp.ones(n)).shape for n in LENGTHS] == [(4 + n,) for n in LENGTHS]


def test_a_function_of_numpy_takes_an_array_beside_a_traced_float():
    function = pumice.jit(lambda x, fill: np.where(x > 0, x, fill))
    assert [function(xp.arange(2), fill).tolist() for fill in (5.0, 6.0)] == [[5, 1], [6, 1]]


def test_a_bound_beyond_a_narrow_dtype_clips_nothing():
    function, traces = counted(lambda x: xp.clip(x, -len(x), 100 * len(x)))
    for n in LENGTHS:
        assert function(xp.full(n, 255, xp.uint8)).tolist() == [255] * n
    assert len(traces) == 2


def test_threads_may_call_a_function_that_assigns_with_new_sizes():
    total = xp.zeros(3)

    @pumice.jit
    def add(x):
        total[...] += sum(range(len(x)))  # each size is traced
        return xp.sum(x * 2)

    lengths, interval = range(2, 26), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda n: float(add(xp.ones(n))), lengths))
    finally:
        sys.setswitchinterval(interval)
    assert found == [2 * n for n in lengths]
    assert total.tolist() == [sum(sum(range(n)) for n in lengths)] * 3


def test_random_numbers_are_those_of_plain_code():
    def noisy(rng, x):
        return x + rng.standard_normal(x.shape, xp.float32)

    ours, plain = xp.random.default_rng(1), xp.random.default_rng(1)
    function, traces = counted(lambda x: noisy(ours, x))
    for x in map(xp.asarray, map(data, LENGTHS)):
        np.testing.assert_array_equal(function(x), noisy(plain, x))
    assert len(traces) == 2


def test_a_loop_within_serves_all_lengths():
    function, traces = counted(lambda x: pumice.loop(3, lambda _, y: y * 2 + len(x), x))
    for n in LENGTHS:
        np.testing.assert_allclose(function(xp.ones(n)), np.full(n, 8 + 7 * n))
    assert len(traces) == 2


def test_a_training_step_serves_all_batches_and_lengths(device):
    def trainer():
        nn.seed(0)
        block = nn.TransformerBlock(8, 2, causal=True)
        model = nn.Sequential(nn.Embedding(11, 8), block, nn.Linear(8, 11)).to(device)
        optimizer = nn.SGD(model, 0.1)

        def step(tokens):
            def loss(model):
                return nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])

            value, gradients = pumice.value_and_grad(loss)(model)
            optimizer.update(model, gradients)
            return value

        return step

    plain, (function, traces) = trainer(), counted(trainer())
    for shape in ((3, 7), (4, 9), (5, 10), (6, 12), (3, 13)):
        tokens = xp.asarray(np.random.default_rng(0).integers(0, 11, shape), device=device)
        assert float(function(tokens)) == pytest.approx(float(plain(tokens)), rel=1e-4)
    assert len(traces) == 2


def test_a_kernel_within_serves_all_lengths(device):
    @pumice.kernel
    def scaled(x: pumice.lang.Tensor, out: pumice.lang.Output, by: int):
        i = pumice.lang.global_id(0)
        if i < x.shape[0]:
            out[i] = x[i] * by

    def launch(x):
        scaled.launch(x, out := xp.empty_like(x), len(x), threads=len(x))
        return out

    function, traces = counted(launch)
    for n in (5, 70, 300, 1000):
        np.testing.assert_array_equal(function(xp.ones(n, xp.float32, device=device)), [n] * n)
    assert len(traces) == 2
