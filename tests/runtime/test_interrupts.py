"""Real interrupts at random moments all arrive, and leave a working device and whole state.

PUMICE_TEST_INTERRUPTS=5000 sends more.
"""

import _signal
import _thread
import inspect
import itertools
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.core import interrupts
from pumice.graph import overwriting
from tests.support import arrays, devices
from tests.support.running import assert_close, collect_garbage, model, normal

COUNT = int(os.environ.get("PUMICE_TEST_INTERRUPTS", 100))
PATIENCE = 20  # seconds; only a lost interrupt takes so long


def interrupted(action, seconds):
    """Repeats `action` until the signal takes effect."""
    sender = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    deadline = time.monotonic() + PATIENCE
    try:
        with interrupts.deferred():
            sender.start()
        while time.monotonic() < deadline:
            action()
    except KeyboardInterrupt:
        sender.join()
        return True
    return False


@contextmanager
def timing_out(*numbers):
    def handler(number, _):
        raise TimeoutError(number)

    olds = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield handler
    finally:
        for number, old in olds.items():
            signal.signal(number, old)


def a_session(device):
    weights, sizes = normal(32, 32), random.Random(0)
    source = model("(float[n,32] x) => (float[n,32] y) { a = MatMul(x, w) y = Relu(a) }", w=weights)
    session = pumice.InferenceSession(source, device=device)

    def work():
        x = np.ones((sizes.randrange(2, 60), 32), "f4")
        return x, session.run_on_device(None, {"x": x})[0].numpy()

    def check():
        x, y = work()
        assert_close(y, np.maximum(x @ weights.astype("f8"), 0))

    return work, check


def some_arrays(device):
    x = xp.asarray(values := normal(3000), device=device)

    def work():
        return np.asarray(xp.sum((x * 2).compute()[5:] + 1))

    return work, lambda: assert_close(work(), np.sum(values[5:].astype("f8") * 2 + 1), 1e-5)


def steps(device):
    state = [xp.zeros(300, xp.float32, device=device).compute() for _ in range(8)]

    @pumice.jit
    def step():
        for x in state:
            x += 1

    def check():
        before = float(state[0][0])
        step()
        assert {*np.concatenate([np.asarray(x) for x in state]).tolist()} == {before + 1}

    return step, check


def checked_steps(device):
    state = [xp.zeros(300, xp.int32, device=device).compute() for _ in range(4)]
    table = xp.asarray(np.ones(99, "i4"), device=device)

    @pumice.jit
    def step(rows):
        for x in state:
            x += table[rows].sum()

    def check():
        assert len({*np.concatenate([np.asarray(x) for x in state]).tolist()}) == 1

    return lambda: step(np.array([5])), check


def assignments(device):
    x = xp.zeros((40, 40), xp.int32, device=device).compute()

    def work():
        x[3:5] = x[3:5] + 1
        x.compute()

    def check():
        found = np.asarray(x)
        assert len({*found[3:5].flat}) == 1 and found.sum() == found[3:5].sum() > 0

    return work, check


def settled_bytes():
    arrays.forget_compiled()
    pumice.synchronize()
    collect_garbage()
    return pumice.stats()["device_bytes"]


@pytest.mark.parametrize("scene", [a_session, some_arrays, steps, checked_steps, assignments])
@pytest.mark.parametrize("back_end", ["vulkan", "webgpu", "cuda"])
def test_interrupts_at_random_moments(back_end, scene):
    with arrays.on("unchecked"), pytest.MonkeyPatch.context() as patch:
        opened = devices.real(back_end)
        patch.setattr("pumice.runtime.discovery.open_device", lambda _: opened)
        held, moments = settled_bytes(), random.Random(0)
        work, check = scene(opened.info.id)
        for _ in range(200):
            work()
        check()
        for _ in range(COUNT):
            assert interrupted(work, moments.uniform(0, 0.003))
            check()
        del work, check
        assert settled_bytes() <= held


def test_one_that_falls_into_a_finaliser_is_not_swallowed():
    def work():
        weakref.finalize(threading.Event(), signal.raise_signal, signal.SIGINT)
        for _ in range(100 * PATIENCE):
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        work()


def test_a_deferred_block_ends_first():
    done = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        with interrupts.deferred():
            signal.raise_signal(signal.SIGINT)
        done.append(True)
    assert done and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGTERM, signal.SIGUSR2])
def test_any_handler_waits_for_a_deferred_block(number):
    done = []
    with timing_out(number) as handler:
        with pytest.raises(TimeoutError), interrupts.deferred():
            signal.raise_signal(number)
            done.append(True)
        assert done and signal.getsignal(number) is handler


def test_every_deferred_handler_runs_although_one_raises():
    numbers = [signal.SIGALRM, signal.SIGTERM]
    with timing_out(*numbers), pytest.raises(TimeoutError) as caught, interrupts.deferred():
        for number in numbers:
            signal.raise_signal(number)
    assert [*caught.value.__context__.args, *caught.value.args] == numbers


@pytest.mark.parametrize("turn", range(6))
def test_a_signal_while_the_handlers_are_exchanged_leaves_them_as_they_were(monkeypatch, turn):
    numbers, exchange = [signal.SIGINT, signal.SIGALRM, signal.SIGTERM], _signal.signal
    turns = itertools.count()

    def signalled(number, handler):
        if next(turns) == turn:
            for pending in numbers:
                signal.raise_signal(pending)
        return exchange(number, handler)

    with timing_out(*numbers) as handler, monkeypatch.context() as patch:
        patch.setattr(_signal, "signal", signalled)
        with pytest.raises(TimeoutError), interrupts.deferred():
            pass
        assert {*map(signal.getsignal, numbers)} == {handler}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_another_thread_forks_within_a_block_handles_its_signals():
    def fork():
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            os._exit(7 if isinstance(sys.exception(), TimeoutError) else 0)

    with timing_out(signal.SIGTERM), ThreadPoolExecutor(1) as pool, interrupts.deferred():
        assert pool.submit(fork).result() == 7


def test_a_timeout_at_any_call_applies_an_assignment_on_cpu_once():
    def compute(x, turn):
        """Whether it has ended before the signal was due."""
        turns = itertools.count()

        def count(frame, event, _):
            is_plain = not frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one drops errors
            if event == "call" and is_plain and next(turns) == turn:
                _thread.interrupt_main(signal.SIGALRM)

        with suppress(TimeoutError):
            try:
                sys.setprofile(count)
                x.compute()
            finally:
                sys.setprofile(None)
        return next(turns) <= turn

    with timing_out(signal.SIGALRM):
        for turn in itertools.count(-1):
            x = xp.asarray(np.zeros(99), device="cpu")
            x[3:5] += 1
            if turn >= 0 and compute(x, turn):
                break
            assert np.asarray(x).sum() == 2, turn


def test_a_timeout_does_not_stop_a_failed_assignment_on_cpu_from_being_undone():
    def time_out(frame, event, _):
        if event == "call" and frame.f_globals is vars(overwriting):
            signal.raise_signal(signal.SIGALRM)

    def poll():
        if held().any():
            sys.setprofile(time_out)
            raise KeyboardInterrupt

    x = xp.asarray(np.zeros(99), device="cpu")
    held = weakref.ref(x.node.data)
    x[3:5] += 1
    x[7] = x[3] * 2
    with timing_out(signal.SIGALRM), mock.patch("pumice.core.stopping.poll", poll):
        try:
            with pytest.raises((KeyboardInterrupt, TimeoutError)):
                x.compute()
        finally:
            sys.setprofile(None)
    assert np.asarray(x).sum() == 4
