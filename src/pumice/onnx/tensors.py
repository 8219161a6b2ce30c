"""ONNX's element types and stored tensors."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from pumice.core import dtypes
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import Error, MissingFileError, ModelError, UnsupportedError
from pumice.graph.value import check_rank
from pumice.onnx.contents import Checksums, MappedFile, WeightFile, open_weights
from pumice.onnx.names import text

_DTYPES: dict[int, DType] = {
    onnx.helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in (*dtypes.ALL, *dtypes.NARROW)
}
_MOST_SPARSE = 2**31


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


class WeightFiles:
    """The files beside a model."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[str, WeightFile] = {}
        self._mapped: dict[str, MappedFile] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._files)

    def checksums(self) -> dict[str, Checksums]:
        return {location: file.checksums() for location, file in self._files.items()}

    def verify(self) -> None:
        """Raise unless the mapped files hold what they did at the first call of this."""
        for file in self._mapped.values():
            file.verify()

    def verifier(self, tensor: onnx.TensorProto) -> Callable[[], None] | None:
        """Like `verify`, for the one file from which `tensor` was read."""
        file = self._mapped.get(_entries(tensor).get("location", ""))
        return file.verify if file else None

    def read(self, entries: dict[str, str], length: int) -> NDArray:
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        if (file := self._files.get(location)) is None:
            file = self._files[location] = open_weights(_locate(location, self._folder))
            if isinstance(file, MappedFile):
                self._mapped[location] = file
        if int(entries.get("length", length)) != length:
            raise ValueError(f"the model gives it {entries['length']} bytes")
        if offset < 0 or offset + length > file.data.size:
            raise ValueError(
                f"{location!r} is too short: an unfinished download, or a Git LFS pointer"
            )
        file.use(offset, offset + length)
        return file.data[offset : offset + length]


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in tensor.external_data}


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
        data = files.read(_entries(tensor), -(-math.prod(tensor.dims) * bits // 8))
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
