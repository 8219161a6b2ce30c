"""Faults at the driver's boundary."""

import copy
import itertools
import signal
import threading
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import wgpu

import pumice
import pumice.array as xp
from pumice import ops
from pumice.array.lazy import compiling
from pumice.runtime import discovery, submits, vulkan, webgpu
from pumice.runtime.allocator import Pool
from pumice.runtime.architectures import FAMILIES
from pumice.runtime.device import Place
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import ffi
from pumice.runtime.vulkan.device import VulkanDevice
from tests.support import devices
from tests.support.running import Compiled, assert_close, collect_garbage, model, normal, reference


@devices.vulkan_only
@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_call_leaves_the_next_one_right(monkeypatch, interruption):
    def interrupt(*_):
        raise interruption

    compiled, x = Compiled(lambda v: ops.relu(v) + 1, "subgroup"), normal(1000, 1000)
    compiled(x)
    with monkeypatch.context() as patched, pytest.raises(interruption):
        patched.setattr(devices.real()._queue.api, "vkGetFenceStatus", interrupt)
        compiled(x)
    assert_close(compiled(-x), np.maximum(-x, 0) + 1)


def test_room_to_grow_is_given_up_when_memory_is_short():
    def allocate(size, place):
        if size > 45_000:
            raise pumice.OutOfMemoryError("full")
        return devices.real().allocate(size, place)

    compiled = Compiled(ops.relu, "gpu", symbolic=True)
    compiled.device.allocate = allocate
    for size in (5000, 5500):
        assert_close(compiled(normal(size)), np.maximum(normal(size), 0))
    with pytest.raises(MemoryError):
        compiled(normal(20_000))
    assert_close(compiled(normal(9)), np.maximum(normal(9), 0))


TEXT = "(float[n,96] x) => (float[n,96] y) { a = MatMul(x, w)  b = Softmax(a)  y = MatMul(b, v) }"
MODEL, FEEDS = model(TEXT, w=normal(96, 96), v=normal(96, 96, seed=1)), {"x": normal(9, 96)}


@pytest.fixture
def fresh(monkeypatch):
    """A Vulkan device of the test's own, which has allocated and compiled nothing."""
    monkeypatch.setattr(vulkan.survey(), "opened", {})
    monkeypatch.setattr(compiling, "_executors", {})
    return vulkan.survey().open(devices.id_of("vulkan"))


def is_right(session):
    assert_close(*session.run(None, FEEDS), *reference(MODEL, FEEDS), 1e-5)
    return True


@pytest.mark.parametrize(
    ("name", "result", "error"),
    [
        *(
            (name, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, pumice.OutOfMemoryError)
            for name in (
                *("vkCreateBuffer", "vkAllocateMemory", "vkBindBufferMemory", "vkMapMemory"),
                *("vkAllocateCommandBuffers", "vkBeginCommandBuffer", "vkCreateFence"),
                *("vkQueueSubmit", "vkCreateShaderModule", "vkCreatePipelineCache"),
            )
        ),
        ("vkCreateComputePipelines", -13, pumice.CompileError),  # an unknown error
    ],
)
def test_a_failure_at_each_call_of_the_driver(name, result, error, monkeypatch):
    """From its n-th call on, for each n. The session works once the driver does."""
    for allowed in itertools.count():
        monkeypatch.setattr(vulkan.survey(), "opened", {})
        collect_garbage()
        before = pumice.stats()["device_bytes"]
        api, calls = vulkan.survey().open(devices.id_of("vulkan"))._queue.api, itertools.count()
        real = getattr(api, name)

        def failing(*arguments, real=real, calls=calls, allowed=allowed):
            return real(*arguments) if next(calls) < allowed else result

        with pumice.InferenceSession(MODEL, device=devices.id_of("vulkan")) as session:
            try:
                with mock.patch.object(api, name, failing):
                    assert is_right(session) and allowed > 0
                    return
            except error:
                assert is_right(session)
        collect_garbage()
        assert pumice.stats()["device_bytes"] == before


@pytest.mark.parametrize("name", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_after_a_lost_device_a_new_session_works(name, fresh):
    gpu = fresh.info.id
    session, old = pumice.InferenceSession(MODEL, device=gpu), xp.arange(999, device=gpu).compute()
    kept = session.run_on_device(None, FEEDS)[0]
    with (
        mock.patch.object(fresh._queue.api, name, lambda *_: vk.VK_ERROR_DEVICE_LOST),
        pytest.raises(pumice.DeviceLostError, match="reset or removed"),
    ):
        session.run(None, FEEDS)
    again = pumice.InferenceSession(MODEL, device=gpu)
    assert is_right(again) and xp.sum(xp.arange(999, device=gpu)) == 999 * 499
    gone = [
        kept.numpy,
        (old + 1).compute,
        lambda: is_right(session),
        lambda: again.run(None, {"x": kept}),
    ]
    for use in gone:
        with pytest.raises(pumice.DeviceLostError):
            use()


def test_a_lost_webgpu_device_is_opened_again(monkeypatch):
    monkeypatch.setattr(webgpu.survey(), "opened", {})
    session = pumice.InferenceSession(MODEL, device=(name := devices.id_of("webgpu")))
    assert is_right(session)
    lost = mock.Mock(side_effect=wgpu.GPUValidationError("Parent device is lost"))
    with (
        mock.patch.object(webgpu.survey().open(name)._device.queue, "submit", lost),
        pytest.raises(pumice.DeviceLostError),
    ):
        is_right(session)
    with pytest.raises(pumice.DeviceLostError):
        is_right(session)
    assert is_right(pumice.InferenceSession(MODEL, device=name))


@pytest.mark.parametrize("profile", ["registers", "small", "webgpu", "cuda"])
def test_a_long_kernel_is_cut_into_short_submits(profile, monkeypatch):
    a, b, model = normal(300, 64), normal(64, 500), replace(FAMILIES["software"], bandwidth=1e12)
    monkeypatch.setattr(submits, "_SUBMIT_SECONDS", most := 10**6 / model.rate())
    compiled = Compiled(
        lambda x, y: ops.softmax(ops.matmul(x, y), [1]),
        profile,
        precision="exact",
        features={"performance": model},
    )
    weights = np.exp(product := a.astype(float) @ b)
    assert_close(compiled(a, b), weights / weights.sum(1, keepdims=True), 1e-5)
    parts = submits.short_parts(compiled.device.levels, model)
    times = [sum(getattr(x, "seconds", 0) for level in part for x in level) for part in parts]
    assert sum(times) * model.rate() >= product.size * 64 and max(times) <= 2 * most


@devices.vulkan_only
@pytest.mark.parametrize("is_unified", [False, True])
def test_memory_that_is_cached_but_not_coherent_is_flushed_and_invalidated(is_unified):
    """As on Meteor Lake. Here the host has a copy of its own, which only those two calls touch."""
    physical = copy.copy(devices.real()._physical)
    physical.features = replace(physical.features, unified_memory=is_unified, argument_bytes=8)
    physical.memory = ffi.new("VkPhysicalDeviceMemoryProperties*", physical.memory[0])
    for kind in physical.memory.memoryTypes:
        if kind.propertyFlags & vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT:
            kind.propertyFlags &= ~vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
    device, copies = VulkanDevice(physical), {}
    api, heap = device._queue.api, device._heaps[Place.HOST]

    def create(size):
        slab = heap._create(size)
        copies[slab.memories[0]] = own, _ = np.zeros_like(slab.host), slab.host
        return replace(slab, host=own)

    def move(direction, _, count, ranges):
        for span in ranges[0:count]:
            source, target = copies[span.memory][::direction]
            target[span.offset :][: span.size] = source[span.offset :][: span.size]
        return 0

    heap.pool = Pool(Place.HOST, device.timeline, create, heap._destroy, heap._carve, 1 << 20)
    api.vkFlushMappedMemoryRanges = partial(move, 1)
    api.vkInvalidateMappedMemoryRanges = partial(move, -1)
    with mock.patch.object(discovery, "open_device", return_value=device):
        session = pumice.InferenceSession(MODEL, device=device.info.id)
    assert is_right(session) and is_right(session) and copies


def test_waiting_lets_other_threads_run_and_ctrl_c_through(monkeypatch):
    """The signal comes from a thread that can run only while the first waits for the device."""
    monkeypatch.setattr(
        submits, "_SUBMIT_SECONDS", 2e5 / devices.real().features.performance.rate()
    )
    session = pumice.InferenceSession(MODEL, device=devices.id_of("vulkan"))
    feeds, queue = {"x": normal(4000, 96)}, vulkan.survey().open(devices.id_of("vulkan"))._queue
    session.run(None, feeds)
    run, started, count = queue.submit, threading.Event(), itertools.count(1)

    def interrupt():
        started.wait()
        signal.raise_signal(signal.SIGINT)

    def counted(*arguments):
        started.set()
        next(count)
        return run(*arguments)

    (thread := threading.Thread(target=interrupt)).start()
    with mock.patch.object(queue, "submit", counted), pytest.raises(KeyboardInterrupt):
        session.run(None, feeds)
    thread.join()
    assert next(count) < 100 and is_right(session)
