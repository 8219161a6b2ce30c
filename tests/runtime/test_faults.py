"""Faults at the driver's boundary."""

import numpy as np
import pytest

import pumice
from pumice import ops
from pumice.runtime.vulkan import declarations as vk
from tests.support import devices
from tests.support.running import Compiled, assert_close, normal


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


def test_a_lost_device_raises_and_returns_nothing(monkeypatch):
    compiled, api = Compiled(ops.relu, "gpu"), devices.real()._queue.api
    compiled(normal(4))
    monkeypatch.setattr(api, "vkGetFenceStatus", lambda *_: vk.VK_ERROR_DEVICE_LOST)
    with pytest.raises(pumice.DeviceError, match="reset or removed"):
        compiled(normal(4))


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
