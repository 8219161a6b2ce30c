"""One recording serves a bucket of sizes, wherever the data lies."""

from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import ops
from pumice.compiler.plan.schedule import Schedule
from pumice.core import algebra, pacing
from pumice.core.algebra import Symbol
from pumice.execution.executor import replays
from pumice.execution.executor.gpu import GpuExecutor
from pumice.ops.sorting import argsort
from pumice.runtime import background, indirection, submits
from tests.support import arrays, devices
from tests.support.running import Compiled, assert_close, counted, model, normal, reference

BACK_ENDS = ["gpu", "subgroup", "small", "webgpu", "cuda"]


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def warm_up(call, sizes):
    """Until the kernels that read a parameter block are compiled."""
    for size in sizes:
        call(size)
        background._jobs = type(background._jobs)(
            job for job in background._jobs if job.func is indirection.prepare
        )
        background.settle()


@pytest.mark.parametrize("profile", BACK_ENDS)
def test_new_lengths_are_not_recorded(profile):
    weights, table = normal(16, 24), normal(50, 16)

    def layer(ids):
        x = ops.matmul(ops.take(ops.constant(table), ids, 0), ops.constant(weights))
        scores = ops.softmax(ops.matmul(x, ops.transpose(x)) / 64, [1])
        return ops.matmul(scores, x), argsort(ids, 0), ops.constant(ids.shape[0], x.dtype) + 1

    compiled, expected = (Compiled(layer, x, symbolic=True) for x in (profile, "cpu"))

    def call(length):
        ids = np.random.default_rng(length).integers(0, 50, length)
        for result, right in zip(compiled(ids), expected(ids), strict=True):
            assert_close(result, right, 1e-5)

    warm_up(call, [40, 33, 39, 34, 38, 33, 39])
    with spying(Schedule, "commands") as recorded:
        for length in (35, 37, 36, 33):
            call(length)
        with pytest.raises(IndexError, match="out of range"):
            compiled(np.full(37, 50))
        call(36)
    assert recorded.call_count == 0


@pytest.mark.parametrize("profile", BACK_ENDS)
def test_results_that_are_all_kept_need_no_recording_each(profile):
    with arrays.on(profile) as device:
        x, kept = xp.asarray(normal(300), device=device), []

        def call(gain):
            kept.append(xp.cumsum(x * float(gain)).compute())

        warm_up(call, range(8))
        with spying(Schedule, "commands") as recorded:
            for gain in range(8, 20):
                call(gain)
        assert recorded.call_count == 0
        for gain, result in enumerate(kept):
            assert_close(np.asarray(result), np.cumsum(normal(300).astype(float) * gain), 1e-5)


@pytest.mark.parametrize("back_end", ["vulkan", "webgpu", "cuda"])
def test_a_shape_has_the_same_bits_through_every_kind_of_recording(back_end):
    text = "(float[n,300] x) => (float[n,8] y) { a = MatMul(x, w)  y = Softmax<axis=0>(a) }"
    source, feed = model(text, w=normal(300, 8) / 16), {"x": normal(75, 300)}
    session = pumice.InferenceSession(source, device=devices.id_of(back_end))
    (first,) = session.run(None, feed)
    assert_close(first, *reference(source, feed), 1e-5)
    session.close()

    session = pumice.InferenceSession(source, device=devices.id_of(back_end))
    warm_up(lambda n: session.run(None, {"x": normal(n, 300)}), [80, 66, 79, 67, 78, 68, 77])
    with spying(Schedule, "commands") as recorded:
        for _ in range(2 * replays._REPEATS):
            np.testing.assert_array_equal(*session.run(None, feed), first)
    assert recorded.call_count == 1  # once it has kept coming


def test_a_fixed_shape_compiles_nothing_more():
    compiled = Compiled(lambda x: ops.softmax(x * 1.75, [0]), "gpu", symbolic=True)
    compiled(x := normal(11, 13))
    added = counted(lambda: ([compiled(x) for _ in range(40)], background.settle()))
    assert added["kernels_compiled"] == added["kernels_compiled_ahead"] == 0


def test_a_small_call_does_not_take_the_memory_of_a_large_one(gpu):
    def peak(length):
        x, most = xp.ones(length, xp.float32, device=gpu).compute(), [0]
        allocate = devices.CheckedDevice.allocate

        def noted(self, size, place):
            most[0] = max(most[0], size)
            return allocate(self, size, place)

        with mock.patch.object(devices.CheckedDevice, "allocate", noted):
            assert xp.sum(xp.cumsum(x)[-1:]) == length
        return most[0]

    assert peak(5_000_000) >= 20_000_000 and peak(5_100_000) and peak(1000) < 100_000


def test_compiled_terms_equal_the_interpreted():
    random, symbols = np.random.default_rng(0), [algebra.of(Symbol(x)) for x in ("a", "b')\n")]
    for _ in range(200):
        terms = list(symbols)
        for _ in range(6):
            a, b = (terms[i] for i in random.integers(len(terms), size=2))
            made = [
                a + b,
                a - 3 * b,
                a * symbols[0],
                *algebra.divide(a, int(random.integers(1, 9))),
            ]
            terms.append(made[random.integers(len(made))])
        values = dict(zip(("a", "b')\n"), random.integers(0, 99, 2).tolist(), strict=True))
        assert algebra.compiled(terms[-1])(values) == algebra.evaluate(terms[-1], values)


def deep(x):
    weights = ops.constant(normal(16, 16) / 4)
    for _ in range(5):
        x = ops.softmax(ops.matmul(x, weights), [1]) + x
    return x


@pytest.mark.parametrize("profile", ["gpu", "webgpu"])
def test_the_next_buckets_are_prepared_ahead(profile):
    compiled, expected = (Compiled(deep, x, symbolic=True) for x in (profile, "cpu"))
    for length in (9, 14):
        compiled(normal(length, 16))
    background.settle()
    with spying(Schedule, "__init__") as made, spying(Schedule, "commands") as recorded:
        for length in (7, 300, 21, 130, 64, 65):
            assert_close(compiled(x := normal(length, 16))[0], expected(x)[0], 1e-5)
    assert made.call_count == recorded.call_count == 0


def test_a_bucket_that_was_prepared_ahead_gives_the_same_bits():
    ahead, plain = (Compiled(deep, "gpu", symbolic=True) for _ in range(2))
    for length in (9, 14):
        ahead(normal(length, 16))
    background.settle()
    x = normal(200, 16)
    np.testing.assert_array_equal(ahead(x)[0], plain(x)[0])


def test_an_urgent_job_waits_for_one_bucket_at_most():
    compiled, turns, prepare = Compiled(deep, "gpu", symbolic=True), [], GpuExecutor.prepare_bucket

    def noted(*arguments):
        turns.append("bucket")
        background.add(lambda: turns.append("urgent"), urgent=True)
        return prepare(*arguments)

    background.settle()
    with mock.patch.object(GpuExecutor, "prepare_bucket", noted):
        for length in (9, 14):
            compiled(normal(length, 16))
        background.settle()
    assert turns[:4] == ["bucket", "urgent"] * 2


def test_no_bucket_is_prepared_after_one_whose_work_is_long():
    compiled = Compiled(deep, "gpu", symbolic=True)
    background.settle()
    with (
        mock.patch.object(submits, "is_short", lambda _: not pacing.in_background()),
        spying(Schedule, "__init__") as made,
    ):
        for length in (9, 14):
            compiled(normal(length, 16))
        background.settle()
    assert made.call_count == 3
