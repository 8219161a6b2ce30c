"""An assignment writes only its own elements, and whoever holds the old array still sees it."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from pumice.array.lazy import running
from tests.support import arrays, devices
from tests.support.running import assert_close, model, normal
from tests.support.sweeps import first

SIDE = 300
WHOLE = 4 * SIDE * SIDE


@contextmanager
def allocations():
    """Gives the sizes of all that is allocated meanwhile."""
    sizes, allocate = [0], devices.CheckedDevice.allocate

    def noted(self, size, place):
        sizes.append(size)
        return allocate(self, size, place)

    with mock.patch.object(devices.CheckedDevice, "allocate", noted):
        yield sizes


def element(a):
    a[5, 7] = 2


def rows(a):
    for i in range(1, 60):
        a[i] = a[i] + 0.5 * a[i - 1]


def swap(a):
    row = a[3].copy()
    a[3] = a[9]
    a[9] = row


def shift(a):
    a[1:9, 2:] = a[:8, :-2]


def strided(a):
    a[:20:3, ::-7] += 1


def picked(a):
    a[[4, 2, 200], [1, 1, 7]] = a[0, :3]


def picked_on_the_device(a):
    a[a[0, :5].argsort()] = 0


@pytest.mark.parametrize(
    "change", [element, rows, swap, shift, strided, picked, picked_on_the_device]
)
@pytest.mark.parametrize("profile", ["gpu", "small", "webgpu"])
def test_an_assignment_allocates_no_copy(change, profile):
    expected = normal(SIDE, SIDE)
    with arrays.on(profile) as device:
        a = xp.asarray(expected, device=device)
        with allocations() as sizes:
            for _ in range(2):
                change(a), change(expected)
                a.compute()
        assert_close(np.asarray(a), expected)
    assert max(sizes) < WHOLE / 2


@pytest.mark.parametrize("change", [element, rows, swap, shift])
def test_an_assignment_on_cpu_copies_nothing(change):
    expected = normal(SIDE, SIDE)
    a = xp.asarray(expected, device="cpu")
    address = a.node.data.ctypes.data
    for _ in range(2):
        change(a), change(expected)
        assert a.compute().node.data.ctypes.data == address
    assert_close(np.asarray(a), expected)


def test_an_interrupted_assignment_on_cpu_is_undone():
    expected = normal(9, 9)
    a = xp.asarray(expected, device="cpu")
    for x in (a, expected):
        for i in range(1, 9):
            x[i] += x[i - 1]
    for turn in range(0, 60, 3):
        polls = [None] * turn + [KeyboardInterrupt]
        with (
            mock.patch("pumice.core.stopping.poll", side_effect=polls),
            suppress(KeyboardInterrupt),
        ):
            a.compute()
    assert_close(np.asarray(a), expected)


def sweep(a, x, i):
    a[1:] = a[:-1] * 0.5


def refill(a, x, i):
    a[1:] = x * i


@pytest.mark.parametrize("change", [sweep, refill])
def test_many_large_assignments_on_cpu_need_little_memory(change):
    expected, x = normal(1 << 18), normal((1 << 18) - 1)
    a, ours = (xp.asarray(y, device="cpu") for y in (expected, x))
    for i in range(25):
        change(expected, x, i)
    tracemalloc.start()
    try:
        for i in range(25):
            change(a, ours, i)
        a.compute()
        assert tracemalloc.get_traced_memory()[1] < 8 * a.nbytes
    finally:
        tracemalloc.stop()
    assert_close(np.asarray(a), expected)


def test_a_state_that_a_loop_passes_on_keeps_its_elements_on_cpu():
    a = xp.asarray(np.arange(8.0), device="cpu")
    same, count = pumice.loop(2, lambda _, x: (x[0], x[1] + 1), (a, xp.zeros(8, device="cpu")))
    a[0] = count[0]
    total = a + same
    del a, same, count
    assert total.tolist()[:2] == [2, 2]


def test_an_assignment_on_cpu_that_copies_holds_up_no_other_thread():
    a = xp.asarray(normal(9), device="cpu")
    held, is_free = a.copy(), []
    a[0] = 1

    def try_lock():
        is_free.append(running.lock.acquire(blocking=False) and not running.lock.release())

    def poll():
        (thread := threading.Thread(target=try_lock)).start()
        thread.join()

    with mock.patch("pumice.core.stopping.poll", poll):
        a.compute()
    assert is_free and all(is_free) and held[0] != 1


HOLDERS = {
    "a copy": lambda a: a.copy(),
    "a reshaped copy": lambda a: a.copy().reshape(-1).compute(),
    "a lazy result": lambda a: a + 0,
    "a part": lambda a: a[:8].copy(),
    "a jit result": pumice.jit(lambda a: a * 1),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("is_step", [False, True])
def test_a_holder_sees_the_old_elements(device, hold, is_step):
    a = xp.asarray(values := normal(SIDE, SIDE), device=device)
    held = hold(a)
    for _ in range(2):
        (pumice.jit(element) if is_step else element)(a)
        assert a.compute()[5, 7] == 2
    np.testing.assert_array_equal(np.asarray(held).ravel(), values.ravel()[: held.size])


def test_an_update_of_a_reshaped_copy_leaves_its_source(device):
    arrays = [xp.asarray(np.zeros(120, "f4"), device=device)]
    for value, shape in enumerate([(10, 12), (12, 10), (120,), (6, 20)], 1):
        arrays.append(x := arrays[-1].reshape(shape).copy())
        x[0] = value
        x.compute()
    assert [np.asarray(x).flat[0] for x in arrays] == [0, 1, 2, 3, 4]


def test_snapshots_of_an_array_that_a_step_fills_from_another(gpu):
    last, weights, table = (xp.asarray(np.ones(200, "f4"), device=gpu) for _ in range(3))

    @pumice.jit
    def step(index):
        last[...] = weights
        weights[...] += table[index].sum()

    snapshots = [(step(np.array([1])), last.copy())[1] for _ in range(4)]
    assert [float(x[0]) for x in snapshots] == [1, 2, 3, 4]


def test_a_device_array_never_changes(gpu):
    session = pumice.InferenceSession(
        model("(float[n] x) => (float[n] y) { y = Neg(x) }"), device=gpu
    )
    (y,) = session.run_on_device(None, {"x": (values := normal(999))})
    a = xp.asarray(y)
    a[3] = 1
    assert a[3] == 1
    np.testing.assert_array_equal(y.numpy(), -values)


def test_a_bad_index_leaves_the_array_whole(gpu):
    a = xp.asarray(values := normal(SIDE, SIDE), device=gpu)
    with allocations() as sizes, pytest.raises(IndexError, match=r"out of range.*\[300, 300\]"):
        a[xp.asarray([1, 2, SIDE], device=gpu) + 0] = 5
    np.testing.assert_array_equal(np.asarray(a), values)
    assert max(sizes) < WHOLE / 2


def test_a_loop_updates_its_state_in_place(gpu):
    def body(i, a):
        a = a.copy()
        a[0] = a[0] + a[1]
        return a

    expected = normal(SIDE, SIDE)
    with allocations() as sizes:
        result = np.asarray(pumice.loop(9, body, xp.asarray(expected, device=gpu)))
    expected[0] += 9 * expected[1]
    assert_close(result, expected)
    assert max(sizes) < 1.5 * WHOLE


@pytest.mark.parametrize("is_traced", [False, True])
def test_an_optimiser_keeps_one_copy_of_its_state(gpu, is_traced):
    def trained(device):
        weights = {"w": xp.asarray(normal(SIDE, SIDE) / 20, device=device)}
        optimizer = nn.Adam(weights, 0.01)
        x, labels = (xp.asarray(v, device=device) for v in (normal(4, SIDE), np.arange(4)))

        def step(x, labels):
            loss = pumice.value_and_grad(lambda w: nn.cross_entropy(x @ w["w"], labels))
            value, gradients = loss(weights)
            optimizer.update(weights, gradients)
            return value

        step = pumice.jit(step) if is_traced else step
        step(x, labels)
        with allocations() as sizes:
            losses = [step(x, labels) for _ in range(3)]
        return np.asarray(weights["w"]), float(losses[-1]), sum(size >= WHOLE for size in sizes)

    (found, loss, large), (expected, expected_loss, _) = trained(gpu), trained("cpu")
    assert_close(found, expected, 1e-4)
    assert loss == pytest.approx(expected_loss, 1e-3)
    assert large == (0 if is_traced else 3)  # the caller holds each step's gradient


def random_program(seed, module, device):
    """Views, copies, assignments and dropped references. It returns all that is still held."""
    random = np.random.default_rng(seed)
    place = {"device": device} if module is xp else {}
    pool = [module.asarray(random.integers(-9, 9, (12, 12)), **place) for _ in range(3)]

    def span(length, count):
        step = int(random.choice([1, 1, 1, 2, -1])) if 2 * count <= length else 1
        start = int(random.integers(0, length - (count - 1) * abs(step)))
        stop = start + (count - 1) * abs(step)
        return (
            slice(start, stop + 1, step)
            if step > 0
            else slice(stop, start - 1 if start else None, -1)
        )

    for _ in range(40):
        a, b = (pool[i] for i in random.integers(len(pool), size=2))
        counts = [
            int(random.integers(1, 1 + min(pair))) for pair in zip(a.shape, b.shape, strict=True)
        ]
        own, other = (tuple(map(span, x.shape, counts)) for x in (a, b))
        match random.integers(9):
            case 0:
                pool.append(a[own])
            case 1:
                pool.append(a.copy().reshape(a.shape[::-1]) if random.integers(2) else a.copy())
            case 2:
                pool.append(a[own] - b[other])
            case 3 | 4:
                a[own] = b[other]
            case 5:
                a[own] += b[other] % 3
            case 6:
                a[module.asarray(random.permutation(a.shape[0])[:2], **place) + 0] = 7
            case 7 if len(pool) > 2:
                pool.pop(random.integers(len(pool)))
            case _:
                np.asarray(a[0])
        del a, b
    gc.collect(0)
    return [np.asarray(x) for x in pool]


@pytest.mark.parametrize("seeds", first(1, [range(n, n + 3) for n in range(0, 18, 3)]), ids=str)
def test_random_programs_in_threads_equal_numpy(device, seeds):
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda seed: random_program(seed, xp, device), seeds)
    for seed, found in zip(seeds, results, strict=True):
        for pair in zip(found, random_program(seed, np, None), strict=True):
            np.testing.assert_array_equal(*pair)


def test_a_thread_that_reads_sees_only_whole_steps(gpu):
    a = xp.zeros(5000, xp.int32, device=gpu).compute()

    @pumice.jit
    def step():
        a[...] += 1

    def read(_):
        snapshot = a.copy()
        seen = np.asarray(snapshot + 0)
        return len(set(seen.tolist())), np.array_equal(seen, np.asarray(snapshot))

    with ThreadPoolExecutor(2) as pool:
        reads = pool.map(read, range(100))
        for _ in range(100):
            step()
    assert set(reads) == {(1, True)} and a[0] == 100
