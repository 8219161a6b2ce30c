"""Evenly spaced points, and grids of them."""

from numbers import Real
from typing import Any

import numpy as np

from pumice.array.core.arguments import size_of
from pumice.array.core.conversion import WEAK, astype
from pumice.array.core.defaults import as_numpy, is_narrow, keeps_float64, narrowed
from pumice.array.core.dtypes import COMPLEX128, checked, result_type
from pumice.array.core.ndarray import Array
from pumice.array.functions.creation import asarray, copy, positions
from pumice.array.functions.elementwise import floor
from pumice.array.functions.info import size
from pumice.array.functions.manipulation import broadcast_arrays, reshape
from pumice.array.functions.searching import where
from pumice.array.lazy import offload
from pumice.core.dtypes import FLOAT64, INT32, DType
from pumice.core.errors import InputError


@keeps_float64
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    """It is computed in the default float."""
    num, device = size_of("linspace", num), offload.label(device)
    if is_narrow() and dtype is not None and checked(dtype).kind in "iu":
        return _whole_points(start, stop, num, endpoint, checked(dtype), device)
    own = result_type(*(x if type(x) in WEAK else asarray(x) for x in (start, stop)), 1.0)
    start, stop = asarray(start), asarray(stop)
    work = narrowed(COMPLEX128 if "c" in (start.dtype.kind, stop.dtype.kind) else FLOAT64)
    dtype = own if dtype is None else checked(dtype)
    start, stop = broadcast_arrays(*(_on_host_as(x, work) for x in (start, stop)))
    places = reshape(positions(num, INT32, device), (num, *[1] * start.ndim))
    step = (stop - start) / max(num - bool(endpoint), 1)
    result = start + astype(places, work) * step
    if endpoint and num > 1:
        result = where(places == num - 1, stop, result)
    return astype(floor(result) if dtype.kind in "iu" else result, dtype, copy=False)


def _whole_points(
    start: Any, stop: Any, num: int, endpoint: bool, dtype: DType, device: str
) -> Array:
    """In float32 some would round to their neighbours. Of numbers, the host can find them all."""
    if not (isinstance(start, Real) and isinstance(stop, Real)) or num < 0:
        return as_numpy(linspace, start, stop, num, endpoint, dtype=dtype, device=device)
    return asarray(
        np.linspace(float(start), float(stop), num, endpoint, dtype=dtype), device=device
    )


def _on_host_as(x: Array, dtype: DType) -> Array:
    """No kernel then sees the dtype that it had."""
    data = x.node.data
    return asarray(np.asarray(x), dtype) if isinstance(data, np.ndarray) else astype(x, dtype)


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise InputError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
    lines = [
        reshape(x, [size(x) if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(map(asarray, arrays), axes, strict=True)
    ]
    return tuple(map(copy, lines if sparse else broadcast_arrays(*lines)))
