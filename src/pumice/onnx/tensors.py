"""ONNX's element types and stored tensors."""

import math

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from pumice.core import dtypes
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import Error, ModelError, UnsupportedError
from pumice.graph.value import check_rank
from pumice.onnx.contents import WeightFiles
from pumice.onnx.names import text

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in (*dtypes.ALL, *dtypes.NARROW)
}
_MOST_SPARSE = 2**31


def dtype_of(element_type: int) -> DType:
    if element_type in _DTYPES:
        return _DTYPES[element_type]
    if element_type and element_type in onnx.TensorProto.DataType.values():
        name = onnx.TensorProto.DataType.Name(element_type).lower()
        raise UnsupportedError(f"tensors of {name} are not supported")
    raise ModelError(f"{element_type} is not an element type")


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in tensor.external_data}


def location_of(tensor: onnx.TensorProto) -> str:
    """The name of the file that holds its data, or "" if the model itself does."""
    return _entries(tensor).get("location", "")


def _external(tensor: onnx.TensorProto, length: int, files: WeightFiles) -> NDArray:
    entries = _entries(tensor)
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    files.open(location)  # a missing file is the first thing to report
    if int(entries.get("length", length)) != length:
        raise ValueError(f"the model gives it {entries['length']} bytes")
    return files.read(location, offset, length)


def read_tensor(tensor: onnx.TensorProto, files: WeightFiles) -> NDArray:
    dtype = dtype_of(tensor.data_type)
    check_rank(len(tensor.dims))
    problem = f"the data of tensor {tensor.name!r} is not a {dtype}{list(tensor.dims)}"
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"{problem}: a size is negative")
    try:
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        bits = dtypes.bits(dtype)
        data = _external(tensor, -(-math.prod(tensor.dims) * bits // 8), files)
        if bits >= 8:
            return data.view(dtype).reshape(tensor.dims)
        packed = onnx.TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(data)
        )
        return numpy_helper.to_array(packed)
    except Error:
        raise
    except (ValueError, OverflowError, OSError) as error:
        raise ModelError(f"{problem}: {error}") from None


def read_sparse(tensor: onnx.SparseTensorProto, files: WeightFiles) -> NDArray:
    values, indices = read_tensor(tensor.values, files), read_tensor(tensor.indices, files)
    check_rank(len(tensor.dims))
    if math.prod(tensor.dims) > _MOST_SPARSE:
        raise UnsupportedError(f"a sparse tensor may have {_MOST_SPARSE:,} elements")
    try:
        dense = np.zeros(tensor.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError) as error:
        raise ModelError(f"the sparse tensor {tensor.values.name!r} is damaged: {error}") from None
    return dense
