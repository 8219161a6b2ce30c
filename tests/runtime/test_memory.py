import time
from unittest import mock

import numpy as np
import pytest

import pumice
from pumice.runtime import allocator, workers
from pumice.runtime.allocator import Pool
from pumice.runtime.device import Buffer, Copy, Place
from pumice.runtime.health import Health
from pumice.runtime.timeline import Timeline
from tests.support import devices
from tests.support.running import Compiled


class Driver:
    def __init__(self, capacity):
        self.capacity, self.slabs = capacity, []
        timeline = Timeline(Health(), drain=lambda: None)
        self.pool = Pool(Place.DEVICE, timeline, self.create, self.slabs.remove, self.carve, 4096)

    def create(self, size):
        if size + sum(slab["size"] for slab in self.slabs) > self.capacity:
            raise pumice.OutOfMemoryError("full")
        self.slabs.append({"size": size, "identity": object()})
        return self.slabs[-1]

    def carve(self, slab, offset, size):
        return Buffer(size, Place.DEVICE, (slab["identity"], offset), None)


def test_small_buffers_share_a_slab_and_one_empty_slab_is_kept():
    driver = Driver(capacity=100_000)
    buffers = [driver.pool.allocate(size) for size in [1000] * 9 + [20_000]]
    assert len({buffer.handle for buffer in buffers}) == 10
    assert len(driver.slabs) == 4
    buffers.clear()
    for _ in range(600):
        time.sleep(0.1 * (len(driver.slabs) > 1))
    assert [slab["size"] for slab in driver.slabs] == [4096]


def test_a_large_slab_serves_again_at_once_but_no_small_buffer(monkeypatch):
    monkeypatch.setattr(allocator, "_LINGER_SECONDS", 1000)
    driver = Driver(capacity=100_000)
    first = driver.pool.allocate(20_000).handle
    assert driver.pool.allocate(19_000).handle == first != driver.pool.allocate(100).handle


def test_spare_memory_is_given_up_before_failing():
    driver = Driver(capacity=10_000)
    driver.pool.allocate(10)
    large, small = driver.pool.allocate(8000), driver.pool.allocate(1000)
    with pytest.raises(MemoryError):
        driver.pool.allocate(2000)
    del large, small
    assert driver.pool.allocate(2000).size == 2000


def test_an_allocation_past_the_drivers_cap_is_refused_by_name():
    with pytest.raises(pumice.OutOfMemoryError, match="cannot allocate"):
        devices.real().allocate(devices.real().features.max_allocation + 1, Place.DEVICE)


@pytest.mark.parametrize("staged", [False, True])
def test_an_upload_larger_than_the_staging_buffer(monkeypatch, staged):
    device, data = devices.real(), np.random.default_rng(0).integers(0, 256, 20_000_001, np.uint8)
    if staged:
        allocate = device.allocate

        def unmapped(size, place):
            buffer = allocate(size, place)
            buffer.host = buffer.host if place is Place.HOST else None
            return buffer

        monkeypatch.setattr(device, "allocate", unmapped)
    source, target = device.upload(data), device.allocate(data.size, Place.HOST)
    device.timeline.wait(device.submit([[Copy(source.region(), target.region())]]))
    np.testing.assert_array_equal(target.host, data)


def test_a_large_copy_from_any_layout():
    source = np.arange(3_000_003, dtype=np.int32).reshape(3, -1)
    for array in (source, source.T):
        workers.copy(target := np.zeros(array.shape, array.dtype), array)
        np.testing.assert_array_equal(target, array)


def test_a_large_input_of_any_kind_is_read_as_it_is_now(tmp_path):
    double = Compiled(lambda x: x + x, "subgroup", symbolic=True)
    data = np.arange(2**20 + 7, dtype=np.int32)
    data.tofile(tmp_path / "data")
    frozen = data.copy()
    frozen.flags.writeable = False
    mapped, raw = (
        np.memmap(tmp_path / "data", np.int32, "r"),
        np.frombuffer(data.tobytes(), np.int32),
    )
    for array in (data, data[3:-2], data[::-1], frozen, np.asarray(mapped), raw, data):
        np.testing.assert_array_equal(double(array), array * 2)
        data += 1
    assert devices.real().pin(np.asarray(mapped)) is None


@devices.vulkan_only
def test_a_buffer_lies_over_several_allocations(monkeypatch):
    real = devices.real()
    if not real._physical.joins_allocations:
        pytest.skip("this driver has no sparse buffers")
    monkeypatch.setattr(real._physical, "largest_allocation", 24 << 20)
    monkeypatch.setattr(real._heaps[Place.DEVICE], "_mapped", False)
    data = np.arange(333 << 17, dtype=np.uint32)
    with mock.patch.object(real._queue, "bind", wraps=real._queue.bind) as bind:
        real._heaps[Place.DEVICE].pool._trim(spare=1, linger=0)
        buffer = real.pin(data)
    assert bind.call_count == 7
    with pytest.raises(pumice.OutOfMemoryError, match="to the host at once, only 24"):
        real.allocate(data.nbytes, Place.HOST)
    np.testing.assert_array_equal(real.download(buffer).view(np.uint32), data)
    del buffer
    real._heaps[Place.DEVICE].pool._trim(spare=1, linger=0)
