"""The `Array` class, with its state and its conversions to Python. `methods.py` adds the rest."""

from __future__ import annotations

import builtins
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from pumice.array.core.blocks import Block
from pumice.array.core.dtypes import kind
from pumice.array.core.orders import Order
from pumice.array.lazy import execution, tracing
from pumice.array.lazy.tape import Dims, Node
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import ArgumentError, InputError, TracingError
from pumice.runtime.arrays import Data, Lazy

_Unary: TypeAlias = Callable[["Array"], "Array"]
_Binary: TypeAlias = Callable[["Array", Any], "Array"]
_Method: TypeAlias = Callable[..., "Array"]


@dataclass(slots=True)
class ArrayView:
    """Where an array's elements lie in another."""

    base: Array
    seen: int
    """The serial number of the node of `base` that the view's own was taken from."""
    offset: int
    strides: Dims
    """In elements of `base`, as NumPy would lay them out."""
    box: Block | None = None
    """The dense block of `base` that it is, if it is one."""
    is_writable: bool = True
    part: int | None = None
    """Which part it shows of complex numbers."""
    shift: Array | None = None
    """More offset, from indices that only the device knows."""


class Array(Lazy):
    """An n-dimensional array whose work is recorded, and then fused and run when it is read.

    `pumice.array.asarray` makes one, and `numpy.asarray` copies one to the host.
    """

    __slots__ = ("__weakref__", "_born", "_is_scalar", "_node", "_order", "_view")
    __array_priority__ = 1.0  # above NumPy's: Dask picks the library for a matmul by it

    def __init__(self, node: Node) -> None:
        self._node, node.owner = node, weakref.ref(self)
        self._born = node.serial
        """It tells a trace whether the array is from outside."""
        self._view: ArrayView | None = None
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
        if (view := self._view) is not None and view.seen != view.base.node.serial:
            return self._follow(view)
        trace = tracing.active.get()
        return self._node if trace is None else trace.node_of(self)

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
        return self.node.device

    def compute(self) -> Array:
        """Start its work now, and leave the result where it is. A GPU is not waited for."""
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

    def item(self, *index: Any) -> Any:
        if index:
            return (self[index] if len(index) > 1 else self.reshape(-1)[index[0]]).item()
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

    def __round__(self, digits: int | None = None) -> Any:
        return builtins.round(self._number("a Python number", "biuf"), digits)

    # Elements

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    def fill(self, value: Any) -> None:
        self[...] = value

    __hash__ = None  # type: ignore[assignment]

    if TYPE_CHECKING:  # `methods.py` attaches these, since they call the functions above this file.
        T: Array
        mT: Array

        @property
        def real(self) -> Array: ...
        @real.setter
        def real(self, value: Any) -> None: ...
        @property
        def imag(self) -> Array: ...
        @imag.setter
        def imag(self, value: Any) -> None: ...

        def _follow(self, view: ArrayView) -> Node: ...
        def __setitem__(self, key: Any, value: Any, /) -> None: ...

        __getitem__ = __lt__ = __le__ = __gt__ = __ge__ = cast(_Binary, ...)
        __eq__ = __ne__ = cast(_Binary, ...)  # type: ignore[assignment]
        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = cast(_Binary, ...)
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = cast(_Binary, ...)
        __mod__ = __rmod__ = __divmod__ = __rdivmod__ = __pow__ = __rpow__ = cast(_Binary, ...)
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = cast(_Binary, ...)
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = cast(_Binary, ...)
        __matmul__ = __rmatmul__ = cast(_Binary, ...)
        __neg__ = __pos__ = __abs__ = __invert__ = __copy__ = flatten = cast(_Unary, ...)
        all = any = argmax = argmin = argsort = astype = clip = conj = cast(_Method, ...)
        conjugate = copy = cumprod = cumsum = diagonal = dot = max = mean = cast(_Method, ...)
        min = nonzero = prod = ravel = repeat = reshape = round = squeeze = cast(_Method, ...)
        std = sum = swapaxes = take = to_device = trace = transpose = var = cast(_Method, ...)

        def sort(self, axis: int = -1) -> None: ...
