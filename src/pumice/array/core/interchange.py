"""DLPack. CUDA's memory is shared. No other library can reach the rest, which is copied."""

import math
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pumice.array.core import orders, views
from pumice.array.core.conversion import to_array
from pumice.array.core.ndarray import Array
from pumice.array.lazy import execution, offload
from pumice.array.lazy.tape import Node
from pumice.ir.types import VECTOR_BYTES
from pumice.ops.complex.tensor import part_dtype
from pumice.runtime import cuda, ownership
from pumice.runtime.arrays import DeviceArray, copied, memory_of, on_device, require_valid
from pumice.runtime.device import Buffer

if TYPE_CHECKING:
    from pumice.runtime.cuda.device import CudaDevice

DLDevice = tuple[int, int]
"""DLPack's number for a kind of device, and which one of those."""

_HOST, _CUDA = (1, 0), 2


def dlpack_device(x: Array) -> DLDevice:
    back_end, _, number = x.device.partition(":")
    return (_CUDA, int(number)) if back_end == "cuda" else _HOST


def to_dlpack(
    x: Array,
    /,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: DLDevice | None = None,
    copy: bool | None = None,
) -> Any:
    """Our work is done when this returns, so the borrower's stream needs to wait for nothing."""
    if (place := dlpack_device(x)) == _HOST or (
        dl_device is not None and tuple(dl_device) != place
    ):
        if copy is False:
            raise BufferError(f"an array on {x.device} reaches the host only as a copy")
        export: Any = np.asarray(x).__dlpack__
        return export(stream=stream, max_version=max_version, dl_device=dl_device)
    from pumice.runtime.cuda import dlpack

    device, is_used = cuda.survey().open(x.device), ownership.others([x.node]) != [1]
    data = on_device(stored := execution.value_of(x.node), device)
    buffer = cast(Buffer, memory_of(data, device))
    require_valid(data)
    # A borrower's writes must not reach a copy of `x`, or what was recorded from it before.
    is_seen = data is stored and not buffer.is_shared and (is_used or buffer.nodes > 1)
    if copy or (is_seen and copy is None) or (buffer.reserve and copy is None):
        data = DeviceArray(buffer := copied(buffer, device), data.shape, data.dtype, device)
    if not copy and data is not stored:
        x._own(Node(x.shape, x.dtype, x.device).settle(data))
    device.timeline.wait()
    return dlpack.lend(device, buffer, x.shape, x.dtype, place, max_version)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    if isinstance(x, Array):
        return to_array(x, device=device, copy=copy)
    kind, number = x.__dlpack_device__()
    own = f"cuda:{number}"
    if kind == _CUDA and own in cuda.survey().identities and offload.label(device or own) == own:
        return _borrowed(x, cuda.survey().open(own), copy)
    if copy is False:
        raise BufferError("from_dlpack: only a CUDA device shares its memory, but copy=False")
    return to_array(np.from_dlpack(x, device="cpu"), device=device)


def _borrowed(x: Any, device: "CudaDevice", copy: bool | None) -> Array:
    from pumice.runtime.cuda import dlpack

    buffer, dtype, shape, offset, strides = dlpack.borrow(device, x)
    if not math.prod(shape):
        return to_array(np.empty(shape, dtype), device=device.info.id)
    usual = orders.strides_of(shape, None)
    steps = zip(shape, strides or usual, usual, strict=True)
    is_in_order = all(size == 1 or own == other for size, own, other in steps)
    is_usable = is_in_order and buffer.handle.address % VECTOR_BYTES == 0
    if copy is False and not is_usable:
        raise BufferError(
            f"from_dlpack: only memory in row-major order that starts at a multiple of "
            f"{VECTOR_BYTES} bytes is shared, but copy=False"
        )
    if copy or not is_usable:
        buffer = copied(buffer, device)
    held = shape if is_in_order else (buffer.size // dtype.itemsize,)
    data = DeviceArray(buffer, held + (2,) * (dtype.kind == "c"), part_dtype(dtype), device)
    whole = Array(Node(held, dtype, device.info.id).settle(data))._as_array()
    return whole if is_in_order else views.strided(whole, shape, offset, strides or usual)
