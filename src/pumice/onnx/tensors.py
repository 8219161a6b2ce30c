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
    def __init__(self, path: Path, location: str) -> None:
        super().__init__(f"the model's weights are in {str(path)!r}, which does not exist")
        self.location = location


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
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if uses_external_data(tensor):
            return _read_external(tensor, dtype, folder)
        return numpy_helper.to_array(tensor)
    except (ValueError, OverflowError, OSError) as error:
        if isinstance(error, ModelError | MissingFileError):
            raise
        shape = f"{dtype}{list(tensor.dims)}"
        raise ModelError(f"the data of tensor {tensor.name!r} is not a {shape}: {error}") from None


def _read_external(tensor: onnx.TensorProto, dtype: DType, folder: Path | None) -> NDArray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise ModelError(
            f"the weights are in another file, {location!r}: load the model by its path"
        )
    # The name is judged, not where it leads: a hub's cache links each file to a store elsewhere.
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        raise ModelError(f"the weights' file {location!r} lies outside the model's folder")
    path = folder / relative
    if not path.is_file():
        raise MissingWeightsError(path, relative.as_posix())
    count, offset = math.prod(tensor.dims), int(entries.get("offset", 0))
    if offset < 0 or offset + count * dtype.itemsize > path.stat().st_size:
        raise ValueError(f"{location!r} is too short")
    return np.fromfile(path, dtype, count, offset=offset).reshape(tensor.dims)
