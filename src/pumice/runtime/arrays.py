"""Tensors that stay on a device between calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from pumice.core.counters import count
from pumice.core.dtypes import DType, NDArray
from pumice.runtime.device import LEAST_PINNED, Buffer, Copy, Device, Place, Region
from pumice.runtime.outcomes import Outcome


class DeviceArray:
    """A result that stays on its device. It never changes, and is fed to a call like an array.

    Its memory is given back when it is collected. `np.asarray` copies it to the host,
    and waits for it if it is still being computed.
    """

    __slots__ = ("_check", "_device", "_dtype", "_memory", "_shape")

    def __init__(
        self, memory: Buffer | NDArray, shape: tuple[int, ...], dtype: DType, device: Device | None
    ) -> None:
        self._memory, self._shape, self._dtype, self._device = memory, shape, dtype, device
        self._check: tuple[Outcome, int] | None = None
        """The run that may yet find it wrong, and its position among the outputs of that."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def device(self) -> str:
        """An id from `pumice.devices()`."""
        return "cpu" if self._device is None else self._device.info.id

    def numpy(self) -> NDArray:
        """A new array on the host."""
        if not isinstance(self._memory, Buffer):
            return self._memory.copy()
        assert self._device is not None
        data = self._device.download(self._memory)  # first, so that one wait serves both
        require_valid(self)
        return data.view(self._dtype).reshape(self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise ValueError("a DeviceArray reaches the host only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.numpy(),)

    def __repr__(self) -> str:
        return f"DeviceArray({self._dtype}{list(self._shape)} on {self.device})"


Data: TypeAlias = NDArray | DeviceArray


class Lazy:
    """The base of `pumice.array.Array`, by which a session knows one without importing that."""

    __slots__ = ()

    def _data(self) -> Data:
        """Its elements, computed if need be, where they lie. They must not be changed."""
        raise NotImplementedError

    def _is_traced(self) -> bool:
        """Whether `jit` or its like is recording."""
        raise NotImplementedError


def require_valid(data: Data | None) -> None:
    """Wait for the checks that `data` depends on, and raise if one has failed."""
    if isinstance(data, DeviceArray) and (check := data._check):
        check[0].require(check[1])


def wait_for(results: Sequence[Data]) -> None:
    """Until they are computed. It raises an error that they depend on."""
    for data in results:
        if isinstance(data, DeviceArray) and data._device:
            data._device.timeline.wait()
            require_valid(data)


def downloading(data: Data) -> Callable[[], NDArray]:
    """Queue a copy to the host. What it gives waits for that copy, and for no later work."""
    if not isinstance(data, DeviceArray) or not isinstance(buffer := data._memory, Buffer):
        return partial(np.asarray, data)
    device = cast(Device, data._device)
    staging = device.allocate(buffer.size, Place.HOST)
    ticket = device.submit([[Copy(buffer.region(tensor=-1), staging.region(tensor=-2))]])

    def finish() -> NDArray:
        device.timeline.wait(ticket)
        require_valid(data)
        count(bytes_downloaded=buffer.size)
        return np.array(staging.host).view(data.dtype).reshape(data.shape)

    return finish


def held(data: Data, device: Device | None) -> DeviceArray:
    """What needed no kernel stays in host memory until one reads it. `data` must not change."""
    if isinstance(data, DeviceArray):
        return data
    return DeviceArray(data, data.shape, data.dtype, device)


def memory_of(data: Data, device: Device | None) -> Buffer | NDArray:
    """Its buffer if it lies on `device`, and otherwise its elements."""
    if not isinstance(data, DeviceArray):
        return data
    if data._device is device or not isinstance(data._memory, Buffer):
        return data._memory
    assert data._device is not None
    data._device.health.require()  # one that was lost has the id of the one that took its place
    return data._memory if device and data.device == device.info.id else data.numpy()


def on_device(data: Data, device: Device | None) -> Data:
    """`data` in the memory of `device`, which for None is the host's."""
    memory = memory_of(data, device)
    if isinstance(memory, Buffer):
        return data
    if device is None:
        return memory
    pinned = device.pin(memory) if memory.nbytes >= LEAST_PINNED else None
    return DeviceArray(pinned or device.upload(memory), data.shape, data.dtype, device)


def copied(buffer: Buffer, device: Device) -> Buffer:
    clone = device.allocate(buffer.size, Place.DEVICE)
    ticket = device.submit([[Copy(buffer.region(tensor=-1), clone.region(tensor=-2))]])
    if buffer.is_shared:
        device.timeline.wait(ticket)
    return clone


def unshared(data: Data) -> Data:
    """`data` itself, unless another library may change it."""
    if not isinstance(data, DeviceArray) or not isinstance(memory := data._memory, Buffer):
        return data
    if not memory.is_shared or (device := data._device) is None:
        return data
    require_valid(data)
    return DeviceArray(copied(memory, device), data.shape, data.dtype, device)


def stack(parts: Sequence[Data], device: Device | None) -> Data:
    """Along a new first axis. The parts have one shape and dtype."""
    return _joined(parts, (len(parts), *parts[0].shape), device)


def concatenate(parts: Sequence[Data], device: Device | None) -> Data:
    """Along the first axis."""
    return _joined(parts, (sum(x.shape[0] for x in parts), *parts[0].shape[1:]), device)


def _joined(parts: Sequence[Data], shape: tuple[int, ...], device: Device | None) -> Data:
    memories, dtype = [memory_of(part, device) for part in parts], parts[0].dtype
    if device is None or not any(isinstance(memory, Buffer) for memory in memories):
        return np.concatenate([np.ravel(cast(NDArray, x)) for x in memories]).reshape(shape)
    for part in parts:
        require_valid(part)
    whole = device.allocate(math.prod(shape) * dtype.itemsize, Place.DEVICE)
    copies, start = [], 0
    for number, (part, memory) in enumerate(zip(parts, memories, strict=True)):
        if size := math.prod(part.shape) * dtype.itemsize:
            buffer = memory if isinstance(memory, Buffer) else device.upload(memory)
            copies.append(
                Copy(Region(buffer, 0, size, -1), Region(whole, start, size, -2 - number))
            )
        start += size
    ticket = device.submit([copies])
    if any(copy.source.buffer.is_shared for copy in copies):
        device.timeline.wait(ticket)
    return DeviceArray(whole, shape, dtype, device)
