"""ONNX's element types and stored tensors."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from pumice.core import dtypes
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import MissingFileError, ModelError, UnsupportedError

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in dtypes.ALL
}


class MissingWeightsError(MissingFileError):
    location = ""
    """Relative to the model's folder."""


def dtype_of(element_type: int) -> DType:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type and element_type in onnx.TensorProto.DataType.values():
        raise UnsupportedError(f"tensors of {_name(element_type)} are not supported")
    raise ModelError(f"{element_type} is not an element type")


def _name(element_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(element_type)).lower()


def type_name(dtype: DType) -> str:
    """As onnxruntime spells it: "tensor(float)"."""
    return f"tensor({_name(onnx.helper.np_dtype_to_tensor_dtype(dtype))})"


def read_tensor(tensor: onnx.TensorProto, folder: Path | None) -> NDArray:
    dtype = dtype_of(tensor.data_type)
    problem = f"the data of tensor {tensor.name!r} is not a {dtype}{list(tensor.dims)}"
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"{problem}: a size is negative")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _locate(entries.get("location", ""), folder) if uses_external_data(tensor) else None
    try:
        if path is None:
            return numpy_helper.to_array(tensor)
        return _read_external(path, entries, dtype, math.prod(tensor.dims)).reshape(tensor.dims)
    except (ValueError, OverflowError, OSError) as error:
        raise ModelError(f"{problem}: {error}") from None


def _locate(location: str, folder: Path | None) -> Path:
    if folder is None:
        raise ModelError(
            f"the weights are in another file, {location!r}: load the model by its path"
        )
    # The name is judged, not where it leads: a hub's cache links each file to a store elsewhere.
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        raise ModelError(f"the weights' file {location!r} lies outside the model's folder")
    path = folder / relative
    if not os.path.isfile(path):
        error = MissingWeightsError(f"the model's weights are in {str(path)!r}, which is missing")
        error.location = relative.as_posix()
        raise error
    return path


def _read_external(path: Path, entries: dict[str, str], dtype: DType, count: int) -> NDArray:
    offset, length = int(entries.get("offset", 0)), count * dtype.itemsize
    if int(entries.get("length", length)) != length:
        raise ValueError(f"the model gives it {entries['length']} bytes")
    if offset < 0 or offset + length > path.stat().st_size:
        raise ValueError(
            f"{path.name!r} is too short: an unfinished download, or a Git LFS pointer"
        )
    return np.fromfile(path, dtype, count, offset=offset)
