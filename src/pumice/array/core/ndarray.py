"""The `Array` class. Its methods are the functions of `pumice.array`."""

from __future__ import annotations

import builtins
import operator
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pumice import array as xp
from pumice.array.core.dtypes import kind
from pumice.array.lazy import execution, tracing
from pumice.array.lazy.tape import Dims, Node
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import ArgumentError, InputError, TracingError
from pumice.runtime.arrays import Data, Lazy

if TYPE_CHECKING:
    from pumice.array.core.orders import Order
    from pumice.array.core.views import View

_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_Binary = Callable[["Array", Any], "Array"]


def _is_operand(x: Any) -> bool:
    return isinstance(x, xp.conversion.OPERANDS)


def _operator(name: str) -> _Binary:
    def method(self: Array, other: Any, /) -> Any:
        return getattr(xp, name)(self, other) if _is_operand(other) else NotImplemented

    return method


def _operators(name: str) -> tuple[_Binary, _Binary, _Binary]:
    """Plain, reflected and in place."""

    def reflected(self: Array, other: Any, /) -> Any:
        return getattr(xp, name)(other, self) if _is_operand(other) else NotImplemented

    def in_place(self: Array, other: Any, /) -> Any:
        if not _is_operand(other):
            return NotImplemented
        result = getattr(xp, name)(self, other)
        return result if self._is_scalar else xp.views.store(name, self, result)

    return _operator(name), reflected, in_place


def _method(name: str) -> Callable[..., Array]:
    def method(self: Array, /, *args: Any, **kwargs: Any) -> Any:
        return xp.protocols.call(name, getattr(xp, name), (self, *args), kwargs)

    method.__doc__ = f"As `pumice.array.{name}`."
    return method


_reshape = _method("reshape")


class Array(Lazy):
    """An n-dimensional array whose work is recorded, and then fused and run when it is read.

    `pumice.array.asarray` makes one, and `numpy.asarray` copies one to the host.
    """

    __slots__ = ("__weakref__", "_is_scalar", "_node", "_order", "_view")
    __array_priority__ = 1.0  # above NumPy's: Dask picks the library for a product by it

    def __init__(self, node: Node) -> None:
        self._node, node.owner = node, weakref.ref(self)
        self._view: View | None = None
        self._is_scalar = not node.shape
        """Whether NumPy would have a scalar here. Then `+=` rebinds, and it has no views."""
        self._order: Order = None

    def _in_order(self, order: Order) -> Array:
        """For a new array, of which there is no view yet."""
        self._order = order
        return self

    def _like(self, other: Array) -> Array:
        """Makes this new array a scalar only if `other` is one."""
        self._is_scalar &= other._is_scalar
        return self

    def _as_array(self) -> Array:
        """Makes this new array one that changes in place, even if it has no axes."""
        self._is_scalar = False
        return self

    def _own(self, node: Node) -> None:
        self._node.owner = None
        self._node, node.owner = node, weakref.ref(self)

    @property
    def node(self) -> Node:
        """Internal: what it holds now. A view follows the array that it is a view of."""
        node, view = self._node, self._view
        node.is_private = False
        return node if view is None or view.seen is view.base._node else view.follow(self)

    @property
    def shape(self) -> Dims:
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return self._node.count

    @property
    def itemsize(self) -> int:
        return self._node.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    @property
    def device(self) -> str:
        """An id from `pumice.devices()`, or "auto" where Pumice chooses for each piece of work."""
        return (self._node if self._view is None else self.node).device

    @property
    def T(self) -> Array:
        return xp.permute_dims(self)

    @property
    def mT(self) -> Array:
        return xp.matrix_transpose(self)

    @property
    def real(self) -> Array:
        return xp.real(self)

    @real.setter
    def real(self, value: Any) -> None:
        xp.real(self)[...] = value

    @property
    def imag(self) -> Array:
        return xp.imag(self)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise ArgumentError(f"an array of {self.dtype} has no imaginary part to assign to")
        xp.imag(self)[...] = value

    def to_device(self, device: Any, /, *, stream: None = None) -> Array:
        if stream is not None:
            raise InputError("to_device: there are no streams")
        return xp.conversion.asarray(self, device="auto" if device is None else device)

    def compute(self) -> Array:
        """Run its work now, and leave the result where it is."""
        if tracing.active.get() is None:
            execution.compute([self.node])
        return self

    def _data(self) -> Data:
        if self.dtype.kind == "c":
            raise InputError(f"a model takes no {self.dtype}")
        return execution.value_of(self.node)

    def _is_traced(self) -> bool:
        return tracing.active.get() is not None

    # The host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise InputError("an array on a device reaches NumPy only as a copy")
        return np.asarray(execution.read(self.node), dtype)

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        from pumice.array.core.interchange import exported

        return exported(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from pumice.array.core.interchange import place_of

        return place_of(self)

    def item(self, *index: Any) -> Any:
        if index:
            return (self[index] if len(index) > 1 else xp.reshape(self, -1)[index[0]]).item()
        if self.size != 1:
            raise InputError(f"an array of shape {self.shape} is not one number")
        return np.asarray(self).item()

    def tolist(self) -> Any:
        return np.asarray(self).tolist()

    def _number(self, name: str, kinds: str) -> Any:
        if self.shape or kind(self.dtype) not in kinds:
            raise ArgumentError(f"an array of {self.dtype} {self.shape} cannot become {name}")
        return self.item()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise InputError(
                f"the truth of an array of shape {self.shape} is ambiguous: use any() or all()"
            )
        return bool(self.item())

    def __int__(self) -> int:
        return int(self._number("an int", "biuf"))

    def __float__(self) -> float:
        return float(self._number("a float", "biuf"))

    def __complex__(self) -> complex:
        return complex(self._number("a complex number", "biufc"))

    def __index__(self) -> int:
        return int(self._number("an index", "iu"))

    def _text(self, show: Callable[[NDArray], str]) -> str:
        try:
            return show(execution.read(self.node, is_shown=True))
        except TracingError:
            return f"Array({self.dtype}{list(self.shape)}, being traced)"

    def __repr__(self) -> str:
        tail = f", shape={self.shape}" * (not self.size) + f", dtype={self.dtype}"
        tail += f", device={self.device!r})"
        show = partial(np.array2string, separator=", ", prefix="Array(")
        return self._text(lambda x: f"Array({show(x)}{tail}")

    def __str__(self) -> str:
        return self._text(str)

    def __format__(self, spec: str) -> str:
        return self._text(lambda x: format(x, spec))

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_scalar:
            return operator.getitem, (xp.copy(self), ())
        return xp.asarray, (np.asarray(self),)

    def __copy__(self) -> Array:
        return xp.conversion.copy(self)

    def __deepcopy__(self, memo: Any) -> Array:
        return xp.conversion.copy(self)

    # Protocols

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _VERSIONS:
            raise InputError(f"the array API has no version {api_version!r} that Pumice follows")
        return xp

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return xp.protocols.call_ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return xp.protocols.call_function(function, types, args, kwargs)

    # Elements

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(xp.any(self == value))

    def __getitem__(self, key: Any, /) -> Array:
        return xp.indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        xp.indexing.put(self, key, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def reshape(self, *shape: Any, **kwargs: Any) -> Array:
        return _reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Array:
        return xp.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self, order: str = "C") -> Array:
        return cast(Array, xp.protocols.call("copy", xp.conversion.copy, [self], {"order": order}))

    def flatten(self) -> Array:
        return xp.reshape(self, -1, copy=True)

    def sort(self, axis: int = -1) -> None:
        self[...] = xp.sort(self, axis)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __divmod__, __rdivmod__, _ = _operators("divmod")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]
    del _

    def __neg__(self) -> Array:
        return xp.negative(self)

    def __pos__(self) -> Array:
        return xp.positive(self)

    def __abs__(self) -> Array:
        return xp.abs(self)

    def __round__(self, digits: int | None = None) -> Any:
        return builtins.round(self._number("a Python number", "biuf"), digits)

    def __invert__(self) -> Array:
        return xp.bitwise_invert(self)

    all, any, argmax, argmin = map(_method, ("all", "any", "argmax", "argmin"))
    argsort, astype, clip, conj = map(_method, ("argsort", "astype", "clip", "conj"))
    cumprod, cumsum, diagonal = map(_method, ("cumprod", "cumsum", "diagonal"))
    dot, max, mean, min, nonzero = map(_method, ("dot", "max", "mean", "min", "nonzero"))
    prod, ravel, repeat, round = map(_method, ("prod", "ravel", "repeat", "round"))
    squeeze, std, sum, swapaxes = map(_method, ("squeeze", "std", "sum", "swapaxes"))
    take, trace, var, conjugate = map(_method, ("take", "trace", "var", "conj"))
