"""Lends a card's memory to other libraries, and borrows theirs, through DLPack's capsules."""

import ctypes
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from pumice.core import dtypes
from pumice.core.dtypes import BFLOAT16, DType
from pumice.core.interrupts import deferred, when_dead
from pumice.runtime.cuda.device import CudaDevice
from pumice.runtime.cuda.memory import location
from pumice.runtime.device import Buffer, Place

_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_BFLOAT = 4
_HEADERS = {b"dltensor": 0, b"dltensor_versioned": 32}  # the bytes before the tensor


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def tensor_in(capsule: Any) -> _Tensor:
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    label = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    start = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, label)
    return _Tensor.from_address(start + _HEADERS[label])


def _code(dtype: DType) -> int:
    return _BFLOAT if dtype == BFLOAT16 else _CODES[dtype.kind]


_DTYPES = {(_code(x), 8 * x.itemsize): x for x in (*dtypes.ALL, np.dtype("c8"), np.dtype("c16"))}


class _Loan:
    """NumPy takes it for memory of the host, which it never reads."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: DType) -> None:
        typestr = "<u2" if dtype == BFLOAT16 else dtype.str
        self.__array_interface__ = {"data": (address, False), "shape": shape, "typestr": typestr}


def lend(
    device: CudaDevice,
    buffer: Buffer,
    shape: tuple[int, ...],
    dtype: DType,
    place: tuple[int, int],
    max_version: tuple[int, int] | None,
) -> Any:
    """NumPy makes the capsule, since its deleter may be called from any thread, and at exit."""
    buffer.is_shared = True
    loan = _Loan(buffer.handle.address, shape, dtype)
    when_dead(loan, _take_back, device, buffer)
    capsule = np.asarray(loan).__dlpack__(max_version=max_version)
    tensor = tensor_in(capsule)
    tensor.device, tensor.code = place, _code(dtype)
    return capsule


def _take_back(device: CudaDevice, buffer: Buffer) -> None:
    """The borrower's kernels may still be running, and the pool would give the buffer out again."""
    device.context.destroy(driver.cuCtxSynchronize)


class Borrowed(NamedTuple):
    buffer: Buffer
    """From its lowest element to its highest."""
    dtype: DType
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None
    """In elements, as is `offset`. None stands for row-major order."""


def borrow(device: CudaDevice, source: Any) -> Borrowed:
    """When it returns, the owner's work on the memory is done."""
    with deferred(), device.context:
        capsule = source.__dlpack__(stream=int(device.context.stream))
    device.timeline.wait(device.context.submit(lambda _: None))
    tensor = tensor_in(capsule)
    if (dtype := _DTYPES.get((tensor.code, tensor.bits))) is None or tensor.lanes != 1:
        raise BufferError(
            f"from_dlpack: an array cannot hold DLPack's type {tensor.code} of {tensor.bits} bits "
            f"and {tensor.lanes} lanes"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides and all(shape) else None
    if strides is None:
        offset, length = 0, math.prod(shape)
    else:
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        offset, length = -sum(x for x in reaches if x < 0), 1 + sum(map(abs, reaches))
    start = tensor.data + tensor.byte_offset - offset * dtype.itemsize
    buffer = Buffer(length * dtype.itemsize, Place.DEVICE, location(start), None, is_shared=True)
    # A capsule that nobody has marked as used tells the owner when it dies.
    when_dead(buffer, device.timeline.after, partial(id, capsule))
    return Borrowed(buffer, dtype, shape, offset, strides)
