"""`OrtValue`: a tensor on the host, or on a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice.core.dtypes import DType, NDArray
from pumice.onnx.descriptions import type_name
from pumice.onnxruntime import errors
from pumice.onnxruntime.routing import device_for
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, DeviceArray, held

HOST = "cpu"
"""Any other type of device that a program names means a GPU, which `device_id` picks."""


class Handle(int):
    """What `data_ptr` gives for a value on a device: a null pointer that a binding can follow."""

    value: OrtValue


class OrtValue:
    """On the host it shares its array's memory."""

    def __init__(self, data: Data, device_type: str = HOST) -> None:
        self._data, self._device_type = data, device_type.lower()

    @classmethod
    def ortvalue_from_numpy(
        cls,
        array: NDArray,
        /,
        device_type: str = HOST,
        device_id: int | None = None,
        vendor_id: int = -1,
    ) -> OrtValue:
        if not isinstance(array, np.ndarray):
            raise errors.InvalidArgument(f"an OrtValue needs an array, got {type(array).__name__}")
        array = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        if device_type.lower() == HOST:
            return cls(array)
        return cls(_upload(array, device_for(device_id)), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, array: NDArray, /, onnx_element_type: int
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(array.view(as_dtype(int(onnx_element_type))))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = HOST,
        device_id: int | None = None,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(
            np.zeros(shape, as_dtype(element_type)), device_type, device_id
        )

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        try:
            return cls.ortvalue_from_numpy(np.from_dlpack(data))
        except (AttributeError, BufferError, RuntimeError) as error:
            message = f"from_dlpack takes only tensors on the host that NumPy reads: {error}"
            raise errors.NotImplemented(message) from None

    def numpy(self) -> NDArray:
        return np.asarray(self._data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.array(self._data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._on_host().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._on_host().__dlpack_device__()

    def _on_host(self) -> NDArray:
        if isinstance(self._data, DeviceArray):
            raise errors.NotImplemented("DLPack cannot share a value on a device: use numpy()")
        return self._data

    def data_ptr(self) -> int:
        if isinstance(self._data, DeviceArray):
            handle = Handle()
            handle.value = self
            return handle
        return int(self._data.ctypes.data)

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def data_type(self) -> str:
        return type_name(self._data.dtype)

    def element_type(self) -> int:
        import onnx

        return int(onnx.helper.np_dtype_to_tensor_dtype(self._data.dtype))

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._data.shape) * self._data.dtype.itemsize

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: NDArray | OrtValue) -> None:
        source = data._data if isinstance(data, OrtValue) else np.asarray(data)
        require_fit(self, source.shape, source.dtype, "the OrtValue")
        if not isinstance(self._data, DeviceArray):
            self._data[...] = source
        elif isinstance(source, DeviceArray) and source.device == self._data.device:
            self._data = source  # a DeviceArray never changes, so values may share one
        else:
            self._data = _upload(np.asarray(source), self._data.device)


def as_dtype(element_type: Any) -> DType:
    """From NumPy's name for it, or ONNX's number."""
    if not isinstance(element_type, int):
        dtype: DType = np.dtype(element_type)
        return dtype
    from pumice.onnx.tensors import dtype_of  # with `onnx`, which a warm start does without

    return dtype_of(element_type)


def require_fit(value: OrtValue, shape: Sequence[int], dtype: DType, what: str) -> None:
    if (value._data.dtype, value.shape()) != (dtype, list(shape)):
        found = f"{value._data.dtype} {value.shape()}"
        raise errors.InvalidArgument(f"{what} holds {found}, and cannot take {dtype} {list(shape)}")


def _upload(array: NDArray, name: str) -> DeviceArray:
    device = discovery.open_device(discovery.resolve(name))
    if device is None or not array.size:
        return held(array.copy(), device)
    return DeviceArray(device.upload(array), array.shape, array.dtype, device)
