import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.array.lazy.programs import walk
from tests.support import arrays
from tests.support.arrays import assert_same, sample
from tests.support.running import measured
from tests.support.sweeps import first


def test_nothing_runs_until_a_value_is_needed_and_then_it_is_fused(gpu):
    source = sample((50, 300))
    x = xp.asarray(source, device=gpu)
    with measured() as recorded:
        centered = x - x.mean(1, keepdims=True)
        y = xp.tanh(centered / xp.sqrt((centered**2).mean(1, keepdims=True)) * 2.0)
    assert not any(recorded.values())
    assert pumice.explain(y).kernels == ("rows",)
    wide = source.astype(np.float64)
    expected = np.tanh((wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) * 2)
    assert_same(y, expected.astype(np.float32))


def test_a_value_that_is_used_twice_does_not_end_a_kernel(gpu):
    x = xp.asarray(sample(3000), device=gpu)
    total = xp.mean((xp.maximum(1.01 * x - 0.02, 0) ** 1.8 - x) ** 2)
    assert pumice.explain(total).kernels == ("reduce",)


def test_other_numbers_sizes_and_slices_compile_nothing(gpu):
    def work(np, x, k, start):
        y = np.sin(x[start:] * k + 1) + np.arange(x.shape[1], dtype=x.dtype) + x[start]
        return (y @ y.T).sum(0) + np.sort(y.max(1)) ** k if k < 1 else y.cumsum(1).mean(0) + y.std()

    def run(shape, k, start):
        x = sample(shape)
        assert_same(
            work(xp, xp.asarray(x, device=gpu), k, start),
            work(np, x.astype(float), k, start).astype(x.dtype),
        )

    run((40, 30), 0.5, 1)
    run((40, 30), 1.5, 1)
    with measured() as changes:
        for shape, start in ((41, 30), 0), ((7, 3001), 5), ((600, 64), 2):
            run(shape, 0.25, start)
            run(shape, 2.0, start)
    assert changes["kernels_compiled"] == 0


def test_a_long_loop_builds_no_long_graph_and_few_kernels(gpu):
    x, expected, longest = xp.zeros(100, device=gpu), np.zeros(100), 0
    with measured() as changes:
        for i in range(3000):
            x, expected = x * 0.999 + i, expected * 0.999 + i
            longest = max(longest, len(walk([x.node])[1]) if i % 7 == 0 else 0)
        assert_same(x, expected)
    assert longest < 200
    assert changes["kernels_compiled"] < 10


def test_a_loop_over_new_data_does_not_keep_it_all(unchecked):
    total, most = xp.zeros(1 << 20, device=unchecked), 0
    with measured() as changes:
        for _ in range(80):
            total += xp.asarray(np.ones(1 << 20), device=unchecked)
            most = max(most, pumice.stats()["device_bytes"])
    assert most - pumice.stats()["device_bytes"] + changes["device_bytes"] < 300 << 20
    assert float(total[0]) == 80


def test_a_loop_that_only_assigns_builds_no_long_graph():
    x = xp.zeros((2, 600), device="cpu")
    for i in range(600):
        x[:, i] = i
    assert len(walk([x.node])[1]) < 256
    assert x[1].tolist() == [*range(600)]


@pytest.mark.parametrize("kind", [dict, lambda: xp.zeros(150, device="cpu")], ids=["dict", "array"])
def test_a_history_of_numbers_does_not_keep_its_data(kind):
    history, sources = kind(), []
    for i in range(150):
        x = xp.asarray(np.full(1 << 18, float(i)), device="cpu")
        history[i] = x.mean() if isinstance(history, xp.Array) else 2 * x.mean() / 2
        sources.append(weakref.ref(x.node))
    assert sum(source() is not None for source in sources) < 70
    assert [float(history[i]) for i in range(150)] == [*range(150)]


def test_memory_returns_when_arrays_die(unchecked):
    def work():
        x = xp.asarray(sample((1024, 1024)), device=unchecked)
        y = xp.cumsum(xp.sort(x, 0)[::2], 1).T
        y[0] = 1
        return y.compute()

    work()
    pumice.synchronize()  # or the next call would get staging memory of its own
    gc.disable()
    try:
        with measured() as while_alive:
            y = work()
        with measured() as after:
            del y
    finally:
        gc.enable()
    assert 2 << 20 <= while_alive["device_bytes"] <= 4 << 20
    assert after["device_bytes"] == -while_alive["device_bytes"]


def test_dear_work_that_is_still_held_is_done_once(gpu):
    x = xp.asarray(sample((64, 64)), device=gpu)
    product = x @ x
    float(product.sum())
    with measured() as changes:
        np.asarray(product)
    assert changes["dispatches"] == 0


def test_a_result_stays_on_the_device(unchecked):
    x = xp.asarray(sample(100_000), device=unchecked)
    with measured() as changes:
        y = xp.exp(x).compute()
        float(xp.cumsum(y)[-1])
    assert changes["bytes_uploaded"] + changes["bytes_downloaded"] < 64


def random_expression(rng, np, pool):
    a, b = (pool[i] for i in rng.integers(len(pool), size=2))
    axis, k = int(rng.integers(2)), float(rng.uniform(0.5, 1.5))
    choices = (
        *(lambda: a + b, lambda: a * np.tanh(b), lambda: np.sin(a) * k, lambda: k - a),
        *(lambda: np.maximum(a, b), lambda: a.T, lambda: a[::-1], lambda: np.roll(a, 3, axis)),
        lambda: a - a.mean(axis, keepdims=True),
        lambda: b * np.tanh(a.max(axis)),
        lambda: a @ np.tanh(b) / len(a),
        lambda: a.cumsum(axis) / len(a),
        lambda: np.concat([a[:2], b[2:]]),
        lambda: np.sort(a, axis),
    )
    return choices[rng.integers(len(choices))]()


@pytest.mark.parametrize("seed", [*first(2, range(8)), *first(1, range(8, 12))])
def test_random_programs_fused_and_unfused_against_numpy(seed):
    def run(np, inputs, after_each):
        rng, pool = globals()["np"].random.default_rng(seed), list(inputs)
        for _ in range(14):
            pool = [*pool[-4:], after_each(random_expression(rng, np, pool))]
        return pool[-3:]

    inputs = [sample((5 + 3 * seed,) * 2, seed=i) for i in range(2)]
    expected = run(np, [x.astype(np.float64) for x in inputs], lambda x: x)
    with arrays.on("gpu" if seed < 8 else "small") as device:
        for after_each in (lambda x: x), xp.Array.compute:
            results = run(xp, [xp.asarray(x, device=device) for x in inputs], after_each)
            assert_same(results, [x.astype(np.float32) for x in expected], 1e-5)


def test_threads_share_pending_work(gpu):
    shared, results = xp.sort(xp.asarray(source := sample(5000), device=gpu)), {}

    def work(k):
        results[k] = [np.asarray(shared * k + i) for i in range(20)][-1]

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for k in range(4):
        np.testing.assert_array_equal(results[k], np.sort(source) * k + 19)


def test_copies_and_pickles_are_arrays_of_their_own(device):
    x = xp.arange(100, device=device) * 1j
    others = [copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))]
    x[0] = 5
    assert_same(others, [np.arange(100) * 1j] * 3)


def test_an_array_prints_its_values():
    x = xp.asarray([[1.5, 2]], xp.float32, device="cpu")
    assert repr(x) == "Array([[1.5, 2. ]], dtype=float32, device='cpu')"
    assert (str(x), f"{x[0, 0]:.2f}") == ("[[1.5 2. ]]", "1.50")


def test_reductions_of_one_array_share_a_pass(device):
    x = xp.asarray(source := sample((3, 70_000)), device=device)
    together = (x.max(1) - x.min(1)) * x.mean(1) + (x > 0).sum(1, xp.int32).astype(x.dtype)
    wide = source.astype(np.float64)
    assert_same(together, (np.ptp(wide, 1) * wide.mean(1) + (wide > 0).sum(1)).astype(np.float32))
    if device != "cpu":
        assert pumice.explain(together).kernels.count("reduce") <= 2
