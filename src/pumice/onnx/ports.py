"""A model's inputs and outputs: what it declares of them, and what a caller may give."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.caching import cached_property
from pumice.core.dtypes import DType
from pumice.core.errors import InputError
from pumice.execution import Parameter
from pumice.onnx.descriptions import NodeArg, type_name
from pumice.onnx.feeds import NOTHING, TENSOR, Count
from pumice.runtime.arrays import Data, DeviceArray, Lazy


@dataclass(frozen=True)
class Port(Parameter):
    """Its dtype and shape are those of each tensor in it."""

    is_sequence: bool = False
    is_optional: bool = False

    @property
    def is_tensor(self) -> bool:
        return not self.is_sequence and not self.is_optional

    def describe(self) -> NodeArg:
        kind = f"seq({type_name(self.dtype)})" if self.is_sequence else type_name(self.dtype)
        shape = [] if self.is_sequence else list(self.shape or ())
        return NodeArg(self.name, f"optional({kind})" if self.is_optional else kind, shape)

    def take(self, given: Any, arrays: list[Data]) -> Count:
        """Check `given`, and add its tensors to `arrays`."""
        if given is None and self.is_optional:
            return NOTHING
        if not self.is_sequence:
            arrays.append(self._checked(given))
            return TENSOR
        if not isinstance(given, list | tuple):
            raise InputError(f"input {self.name!r} must be a list of {self}")
        arrays += map(self._checked, given)
        return len(given)

    def _checked(self, given: Any) -> Data:
        is_data = type(given) is np.ndarray or isinstance(given, DeviceArray)
        array: Data = given if is_data else self._as_array(given)
        if (dtype := array.dtype) is not self.dtype and not dtype.isnative:
            dtype = (array := np.asarray(array, dtype.newbyteorder("="))).dtype
        self._require_fit(array.shape, dtype)
        return array

    def traced(self, given: Any) -> Any:
        """As `take`, of one tensor, but what is lazy stays so."""
        if not isinstance(given, Lazy):
            return self._checked(given)
        self._require_fit(given.shape, given.dtype)  # type: ignore[attr-defined]
        return given

    @cached_property
    def _fixed_sizes(self) -> Callable[[Any], object]:
        axes = [axis for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]
        return itemgetter(*axes) if axes else len

    def _require_fit(self, shape: tuple[int, ...], dtype: DType) -> None:
        declared, fixed = self.shape, self._fixed_sizes
        fits = declared is None or (len(shape) == len(declared) and fixed(shape) == fixed(declared))
        if not fits or (dtype is not self.dtype and dtype != self.dtype):
            raise InputError(f"input {self.name!r} must be {self}, got {dtype} {list(shape)}")

    def _as_array(self, given: Any) -> Data:
        """Python's own numbers have no dtype, so they take the input's where it holds them."""
        if isinstance(given, Lazy):
            return given._data()
        try:
            array = np.asarray(given)
            if isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
                kinds = "biuf" if dtypes.is_float(self.dtype) else "biu"
                if not array.size or array.dtype.kind in kinds:
                    converted = array.astype(self.dtype)
                    if dtypes.is_float(self.dtype) or np.array_equal(converted, array):
                        return converted
            return array
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"input {self.name!r} is not an array: {error}") from None
