"""Calls return once their work is queued, and no error that a kernel finds later is lost."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import lang as pl
from pumice import nn
from pumice.runtime.timeline import DEPTH, Timeline
from tests.support import arrays, devices
from tests.support.running import model, normal, session

BACK_ENDS = ["gpu", "webgpu", "cuda"]
LOOKUP = model(
    "(int64[n] i, float[m] x) => (float[n] y, float[m] z) { y = Gather(x, i)  z = Neg(x) }"
)


@pytest.fixture(params=BACK_ENDS)
def late(request):
    """A device whose work counts as in flight until the host waits for it."""
    with (
        arrays.on(request.param) as name,
        mock.patch.object(Timeline, "_try_to_end", lambda *_: False),
    ):
        yield name


def on(device, values):
    return xp.asarray(np.array(values), device=device)


def test_calls_do_not_wait_and_the_work_in_flight_is_bounded(late):
    timeline = devices.real(late.partition(":")[0].replace("vulkan", "gpu")).timeline
    x, double = on(late, normal(999)), pumice.jit(lambda x: x + x)
    for _ in range(3 * DEPTH):
        x = (-double(x).compute()).compute()
        assert not timeline.has_passed(timeline.submitted)
        assert timeline.has_passed(timeline.submitted - DEPTH)
    pumice.synchronize()
    assert timeline.has_passed(timeline.submitted)
    np.testing.assert_array_equal(np.asarray(x), normal(999) * 2.0 ** (3 * DEPTH))


@pytest.mark.parametrize("profile", BACK_ENDS)
def test_a_host_input_is_consumed_before_its_call_returns(profile):
    loaded, x, results = session(LOOKUP, profile), np.zeros(500, "f4"), []
    for turn in range(12):
        x[:] = turn
        results.append(loaded.run_on_device(None, {"i": np.array([0, 499]), "x": x}))
    for turn, (y, z) in enumerate(results):
        assert {*y.numpy(), *-z.numpy()} == {turn}


@pytest.mark.parametrize("profile", BACK_ENDS)
def test_only_what_depends_on_an_error_raises_it(profile):
    loaded, x = session(LOOKUP, profile), normal(500)
    y, z = loaded.run_on_device(None, {"i": np.array([0, 500]), "x": x})
    np.testing.assert_array_equal(z.numpy(), -x)
    for read in (y.numpy, y.numpy, lambda: loaded.run(None, {"i": np.array([0, 1]), "x": y})):
        with pytest.raises(IndexError, match=r"Gather.*out of range.*queued at .*test_outcomes.py"):
            read()


def test_an_error_passes_through_the_work_behind_it(late):
    x = on(late, normal(500))
    bad = x[on(late, [0, 500]) + 0].compute()
    later, apart = (bad * 2).compute(), (x * 2).compute()
    np.testing.assert_array_equal(np.asarray(apart), normal(500) * 2)
    with pytest.raises(IndexError, match="out of range"):
        float(later.sum())


def test_an_error_that_nothing_reads_is_raised_once_by_a_wait_or_a_save(late, tmp_path):
    x = on(late, normal(500))
    for wait in (pumice.synchronize, lambda: nn.save(tmp_path / "x", {"x": x})):
        x[on(late, [0, 500]) + 0].compute()
        with pytest.raises(IndexError, match="out of range"):
            wait()
        assert not (tmp_path / "x").exists()
        wait()


def test_a_wait_raises_the_error_of_another_thread_but_a_step_does_not(gpu):
    x, (step, state) = on(gpu, normal(500)), counting(gpu)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x[on(gpu, [0, 500]) + 0].compute()).result()
        assert step(3) == 3 and state() == 3
        with pytest.raises(IndexError, match="out of range"):
            pumice.synchronize()


def test_each_independent_error_is_raised(late):
    x, y, bad = on(late, normal(500)), on(late, normal(400)), on(late, [0, 500]) + 0
    first = x[bad].compute()
    pumice.jit(lambda first: (first + 1, y[bad]))(first)[1].compute()
    with pytest.raises(IndexError, match=r"\[500\]") as caught:
        pumice.synchronize()
    assert len(caught.value.__notes__) == 1 and "[400]" in caught.value.__notes__[0]


def test_a_forked_child_has_none_of_its_parents_errors():
    source = f"""if True:
        import os, pumice, pumice.array as xp
        x = xp.arange(5, device={devices.id_of("vulkan")!r})
        x[x + 1].compute(), x.tolist()
        if not (child := os.fork()):
            pumice.synchronize()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout.split()[-1] == "0" and "never read has failed" in done.stderr


def test_an_error_that_is_left_at_exit_is_printed():
    place = f"device={devices.id_of('vulkan')!r}"
    source = (
        f"import pumice.array as xp; xp.arange(5, {place})[xp.asarray([4], {place}) + 1].compute()"
    )
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert "never read has failed" in done.stderr and "out of range" in done.stderr


def counting(device):
    """A step that adds an entry of a table to two arrays, of which it writes one in part."""
    table = on(device, np.arange(100, dtype="f4"))
    whole, part = (xp.zeros(200, xp.float32, device=device).compute() for _ in range(2))

    @pumice.jit
    def step(index):
        whole[...] += table[index].sum()
        part[3:5] += table[index].sum()
        return table[index].sum()

    def state():
        (total,) = {*np.asarray(whole), *np.asarray(part)[3:5]}
        return total

    return lambda index: step(np.array([index])), state


@pytest.mark.parametrize("noticed_by", ["its result", "a parameter", "a wait"])
def test_a_failed_step_and_those_behind_it_change_nothing(late, noticed_by):
    step, state = counting(late)
    step(1)
    failed, _ = step(100), step(2)
    notice = {"its result": failed.item, "a parameter": state, "a wait": pumice.synchronize}
    with pytest.raises(IndexError, match=r"out of range.*\[100\]"):
        notice[noticed_by]()
    assert state() == 1
    assert step(4) == 4 and state() == 5
    with pytest.raises(IndexError):
        failed.item()


def test_a_step_that_did_nothing_has_no_results(late):
    table, (x, total) = (
        on(late, normal(99)),
        (xp.zeros(99, device=late).compute() for _ in range(2)),
    )

    @pumice.jit
    def step(value, index):
        x[...] = doubled = value * 2
        total[...] += table[index].sum()
        return doubled.sum(), doubled

    results = [step(np.ones(99), np.array([index])) for index in (0, 99, 0)]
    assert results[0][0] == 198
    for result in (*results[1], *results[2]):
        with pytest.raises(IndexError, match="out of range"):
            np.asarray(result)


def test_a_step_on_a_view_or_on_the_host_does_not_pass_a_failed_one(late):
    (step, _), add_one = counting(late), pumice.jit(lambda x: x.__iadd__(1))
    for x in (xp.zeros(200, device=late).compute()[:50], xp.zeros(9, device="cpu")):
        step(100)
        with pytest.raises(IndexError, match="out of range"):
            add_one(x)
        assert not np.asarray(x).any()


def test_a_failed_step_is_raised_by_a_later_one(late):
    step, state = counting(late)
    step(1), step(100)
    with pytest.raises(IndexError, match="out of range"):
        for _ in range(DEPTH):
            step(2)
    step(4)
    assert state() == 5


def test_a_step_without_checks_does_not_take_a_failed_input(late):
    x, total = on(late, normal(500)), xp.zeros(200, xp.float32, device=late).compute()

    @pumice.jit
    def step(batch):
        total[...] += batch.sum()

    with pytest.raises(IndexError, match="out of range"):
        step(x[on(late, [0, 500]) + 0])
    assert not np.asarray(total).any()


def test_a_step_whose_kernel_fails_changes_nothing(gpu):
    @pumice.kernel
    def mark(out: pl.Output, at: int):
        out[at] = 1

    total = xp.zeros(200, xp.float32, device=gpu).compute()

    @pumice.jit
    def step(at):
        total[...] += 1
        mark.launch(total, at, threads=1)

    step(on(gpu, 200))
    with pytest.raises(IndexError):
        pumice.synchronize()
    assert not np.asarray(total).any()


@pumice.kernel
def increment(places: pl.Tensor, out: pl.Output):
    i = pl.global_id(0)
    if i < places.shape[0]:
        out[places[i]] += 1


@pytest.mark.parametrize("under_jit", [False, True])
def test_a_checked_launch_does_not_wait_and_a_failed_one_changes_nothing(late, under_jit):
    timeline = devices.real(late.partition(":")[0].replace("vulkan", "gpu")).timeline
    out = on(late, np.arange(100, dtype=np.int32))

    def launch(places):
        increment.launch(places, out, threads=2)

    launch = pumice.jit(launch) if under_jit else launch
    good, bad = np.int32([1, 2]), np.int32([3, 100])
    for places in (good, good, bad):
        launch(places)
        assert not timeline.has_passed(timeline.submitted)
    launch(good)
    with pytest.raises(IndexError, match=r"out of bounds for `out`(.|\n)*out\[places\[i\]\] \+= 1"):
        np.asarray(out)
    assert np.asarray(out)[:5].tolist() == [0, 3, 4, 3, 4]
    launch(good)
    assert np.asarray(out)[:5].tolist() == [0, 4, 5, 3, 4]


def test_a_launch_into_new_zeros_raises_when_they_are_read(late):
    out = xp.zeros(9, xp.int32, device=late)
    increment.launch(np.int32([9]), out, threads=1)
    with pytest.raises(IndexError, match="out of bounds for `out`"):
        np.asarray(out)
