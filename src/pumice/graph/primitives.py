"""What a node of the graph can be.

`infer` is a primitive's shape rule. `evaluate` is its meaning: it takes and returns arrays of
the working dtype, so 16-bit floats are rounded only where a `Cast` says so.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from pumice.core import dtypes, sizes
from pumice.core.dtypes import BOOL, INT32, UINT32, DType, NDArray
from pumice.core.errors import OutOfRangeError, ShapeError, UnsupportedError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.functions import FUNCTIONS, REDUCTIONS

Resolve: TypeAlias = Callable[[Size], int]
Inferred: TypeAlias = tuple[Shape, DType]


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Primitive:
    foldable: ClassVar[bool] = True
    """Whether constant inputs make it a constant."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        raise NotImplementedError

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def offsets(self) -> Shape:
        """The sizes that it depends on, apart from its own shape."""
        return ()


def _same_dtype(name: str, inputs: Sequence[Typed]) -> DType:
    if any(other.dtype != inputs[0].dtype for other in inputs):
        found = " and ".join(str(other.dtype) for other in inputs)
        raise ShapeError(f"{name} needs operands of one dtype, got {found}")
    return inputs[0].dtype


def _require_countable(length: Size) -> None:
    if length >= 2**31:
        raise UnsupportedError(f"it cannot number {sizes.current(length):,} elements in 32 bits")


def _replaced(shape: Shape, changes: dict[int, Size]) -> Shape:
    return tuple(changes.get(axis, size) for axis, size in enumerate(shape))


# Sources


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    foldable = False
    position: int
    shape: Shape
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, self.dtype


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    stored: NDArray
    dtype: DType
    verify: Callable[[], None] | None = None
    """Raises if the memory, which may be a mapped file, no longer holds what it did."""

    @property
    def array(self) -> NDArray:
        if self.verify:
            self.verify()
        return self.stored

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.stored.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return self.array


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small integer tensor of which at least one element is symbolic."""

    elements: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.array([*map(resolve, self.elements)]).astype(self.dtype).reshape(self.shape)

    @property
    def offsets(self) -> Shape:
        return self.elements


@dataclass(frozen=True)
class Iota(Primitive):
    length: Size
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        if self.dtype in (INT32, UINT32):
            _require_countable(self.length)
        return (self.length,), self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.arange(resolve(self.length)).astype(dtypes.working(self.dtype))


# Element by element


@dataclass(frozen=True)
class Elementwise(Primitive):
    """One of `FUNCTIONS`, on operands of one shape."""

    function: str

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        function, operands = FUNCTIONS[self.function], inputs
        if self.function == "where":
            condition, *operands = inputs
            if condition.dtype != BOOL:
                raise ShapeError(f"where needs a bool condition, got {condition.dtype}")
        dtype = _same_dtype(self.function, operands)
        kind = "f" if dtypes.is_float(dtype) else "b" if dtype == BOOL else "i"
        if kind not in function.kinds or (dtype in dtypes.NARROW and self.function != "where"):
            raise ShapeError(f"{self.function} is not defined for {dtype}")
        return inputs[0].shape, BOOL if function.is_test else dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return FUNCTIONS[self.function].numpy(*inputs)

    @property
    def name(self) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType
    rounds: bool = True
    """False lets a 16-bit float keep its working precision, as any intermediate result does."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        for dtype in (inputs[0].dtype, self.dtype):
            if dtype in dtypes.NARROW:
                raise ShapeError(f"arithmetic is not defined for {dtype}")
        return inputs[0].shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        rounded = inputs[0].astype(self.dtype) if self.rounds else inputs[0]
        return rounded.astype(dtypes.working(self.dtype), copy=False)


@dataclass(frozen=True)
class Bitcast(Primitive):
    """The bits of `source` as another type of the same size. Neither is bool."""

    source: DType
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        if self.source.itemsize != self.dtype.itemsize:
            raise ShapeError(f"cannot read the bits of {self.source} as {self.dtype}")
        return inputs[0].shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        bits = inputs[0].astype(self.source, copy=False).view(self.dtype)
        return bits.astype(dtypes.working(self.dtype), copy=False)


# Views


class View(Primitive):
    """Picks or repeats the elements of its inputs, and computes nothing."""


@dataclass(frozen=True)
class Keep(View):
    """Its input, but never a constant: what is made from it is computed at each call."""

    foldable = False

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return inputs[0].shape, inputs[0].dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return inputs[0]


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        (x,) = inputs
        if sizes.product(x.shape) != sizes.product(self.shape):
            raise ShapeError(f"cannot reshape {describe(x.shape)} to {describe(self.shape)}")
        return self.shape, x.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return inputs[0].reshape([*map(resolve, self.shape)])


@dataclass(frozen=True)
class Permute(View):
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return tuple(inputs[0].shape[axis] for axis in self.axes), inputs[0].dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return inputs[0].transpose(self.axes)


@dataclass(frozen=True)
class Broadcast(View):
    """Repeats the axes whose size is the int 1. The rank stays."""

    shape: Shape

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, inputs[0].dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.broadcast_to(inputs[0], [*map(resolve, self.shape)])


@dataclass(frozen=True)
class Slice(View):
    """`length` elements along `axis`, all of them inside it."""

    axis: int
    start: Size
    step: int
    length: Size

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return _replaced(inputs[0].shape, {self.axis: self.length}), inputs[0].dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        before = (slice(None),) * self.axis
        tail = inputs[0][(*before, slice(resolve(self.start), None, self.step))]
        return tail[(*before, slice(resolve(self.length)))]

    @property
    def offsets(self) -> Shape:
        return (self.start,)


@dataclass(frozen=True)
class Pad(View):
    """Surrounds its first input with its second, a scalar."""

    widths: tuple[tuple[Size, Size], ...]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        pairs = zip(inputs[0].shape, self.widths, strict=True)
        shape = tuple(before + size + after for size, (before, after) in pairs)
        return shape, _same_dtype("pad", inputs)

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        widths = [(resolve(before), resolve(after)) for before, after in self.widths]
        return np.pad(inputs[0], widths, constant_values=inputs[1])

    @property
    def offsets(self) -> Shape:
        return tuple(before for before, _ in self.widths)


@dataclass(frozen=True)
class Concat(View):
    axis: int

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        length = sum(x.shape[self.axis] for x in inputs)
        return _replaced(inputs[0].shape, {self.axis: length}), _same_dtype("concat", inputs)

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Window(View):
    """Slides a window along `axes`. The positions within it are new axes, at the end."""

    axes: tuple[int, ...]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * d + 1 for n, d in zip(self.extents, self.dilations, strict=True))

    def counts(self, shape: Shape) -> dict[int, Size]:
        counts = {}
        for axis, span, stride in zip(self.axes, self.spans, self.strides, strict=True):
            if shape[axis] < span:
                size = sizes.current(shape[axis])
                raise ShapeError(f"a window of {span} does not fit in a padded size of {size}")
            counts[axis] = (shape[axis] - span) // stride + 1
        return counts

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        (x,) = inputs
        return (*_replaced(x.shape, self.counts(x.shape)), *self.extents), x.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        (x,) = inputs
        steps = dict(zip(self.axes, self.strides, strict=True))
        every = (*(steps.get(axis, 1) for axis in range(x.ndim)), *self.dilations)
        windows = np.lib.stride_tricks.sliding_window_view(x, self.spans, self.axes)
        return windows[tuple(slice(None, None, step) for step in every)]


@dataclass(frozen=True)
class Gather(View):
    """Indexes consecutive axes of its first input, from `axis` on, by the others.

    Those have one shape, which takes the place of these axes. A negative index counts from the end.
    """

    axis: int

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        x, *indices = inputs
        if not dtypes.is_integer(indices[0].dtype):
            raise ShapeError(f"indices must be integers, got {indices[0].dtype}")
        after = x.shape[self.axis + len(indices) :]
        return (*x.shape[: self.axis], *indices[0].shape, *after), x.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, *indices = inputs
        return x[_key(x, self.axis, indices)]


@dataclass(frozen=True)
class Scatter(Primitive):
    """The reverse of `Gather`. Its inputs are a tensor, updates, a mask and the indices.

    Where the mask holds, updates replace elements, or join them by one of `REDUCTIONS`. Of several
    that replace one element, any may win.
    """

    axis: int
    function: str | None

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        x, updates, _, *indices = inputs
        Gather(self.axis).infer([x, *indices])
        if self.function:
            Elementwise(self.function).infer([x, updates])
        return x.shape, _same_dtype("scatter", [x, updates])

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, updates, mask, *indices = inputs
        chosen: tuple[Any, ...] = (*[slice(None)] * self.axis, mask)
        result, updates = x.copy(), updates[chosen]
        key = _key(x, self.axis, [index[mask] for index in indices])
        if self.function:
            REDUCTIONS[self.function].at(result, key[:-1], updates)
        else:
            result[key] = updates
        return result


def _key(x: NDArray, axis: int, indices: Sequence[NDArray]) -> tuple[Any, ...]:
    for size, index in zip(x.shape[axis:], indices, strict=False):
        if index.size and not -size <= int(index.min()) <= int(index.max()) < size:
            raise out_of_range(x.shape)
    return (*[slice(None)] * axis, *indices, ...)


def out_of_range(shape: Shape) -> OutOfRangeError:
    return OutOfRangeError(f"an index is out of range for a tensor of shape {describe(shape)}")


# Those that combine many elements


def _accumulator(function: str, x: NDArray) -> DType:
    """NumPy sums pairwise only along a contiguous axis, and never in a scan."""
    return dtypes.FLOAT64 if x.dtype.kind == "f" and function in ("add", "logaddexp") else x.dtype


@dataclass(frozen=True)
class Reduce(Primitive):
    """Folds `axes`, in ascending order, to size 1 with one of `REDUCTIONS`."""

    function: str
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        _, dtype = Elementwise(self.function).infer(inputs)
        return _replaced(inputs[0].shape, dict.fromkeys(self.axes, 1)), dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        (x,) = inputs
        total = REDUCTIONS[self.function].reduce(
            x, self.axes, _accumulator(self.function, x), keepdims=True
        )
        return total.astype(x.dtype, copy=False)

    @property
    def name(self) -> str:
        return {"add": "sum", "multiply": "product"}.get(self.function, f"reduce {self.function}")


@dataclass(frozen=True)
class Scan(Primitive):
    """The running total along `axis`, by one of `REDUCTIONS`.

    A second input, of bools, marks the elements at which the total starts again.
    """

    function: str
    axis: int

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return Elementwise(self.function).infer(inputs[:1])

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, *marks = inputs
        combine, wide = REDUCTIONS[self.function], _accumulator(self.function, x)
        if not marks:
            return combine.accumulate(x, self.axis, wide).astype(x.dtype, copy=False)
        totals, started = (a.swapaxes(0, self.axis) for a in (x.astype(wide), marks[0].copy()))
        for step in (1 << bit for bit in range((len(totals) - 1).bit_length())):
            joined = combine(totals[:-step], totals[step:])
            totals[step:] = np.where(started[step:], totals[step:], joined)
            started[step:] |= started[:-step]
        return totals.swapaxes(0, self.axis).astype(x.dtype)


@dataclass(frozen=True)
class Sort(Primitive):
    """The positions that sort `axis`. Equal elements keep their order, and NaN is the greatest."""

    axis: int
    descending: bool

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        _require_countable(inputs[0].shape[self.axis])
        return Elementwise("maximum").infer(inputs)[0], INT32

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        (x,) = inputs
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable").astype(INT32)
        backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return (x.shape[self.axis] - 1 - np.flip(backwards, self.axis)).astype(INT32)


@dataclass(frozen=True)
class Fourier(Primitive):
    """The discrete Fourier transform of [..., n, real and imaginary part]. `n` is fixed."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return Elementwise("sin").infer(inputs)

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        pairs = np.ascontiguousarray(inputs[0], dtypes.FLOAT64).view(np.complex128)
        spectrum = np.ascontiguousarray(np.fft.fft(pairs, axis=-2))
        return spectrum.view(dtypes.FLOAT64).astype(inputs[0].dtype, copy=False)


def _for_blas(left: NDArray, right: NDArray, *, depth: int) -> tuple[NDArray, NDArray]:
    """Integers as floats where every sum is still exact: NumPy's own loop is very slow."""
    if left.dtype.kind != "f":
        bound = depth * math.prod(max(-int(x.min()), int(x.max())) for x in (left, right))
        if bound < 2**53:
            dtype = dtypes.FLOAT32 if bound < 2**24 else dtypes.FLOAT64
            return left.astype(dtype), right.astype(dtype)
    return left, right


def _wrapped(total: NDArray, dtype: DType) -> NDArray:
    return total if total.dtype == dtype else total.astype(dtypes.INT64).astype(dtype)


@dataclass(frozen=True)
class Matmul(Primitive):
    """[..., m, k] by [..., k, n], with the same leading axes."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        left, right = inputs
        _, dtype = Elementwise("multiply").infer(inputs)
        return (*left.shape[:-1], right.shape[-1]), dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        left, right = _for_blas(*inputs, depth=inputs[0].shape[-1])
        return _wrapped(left @ right, inputs[0].dtype)


@dataclass(frozen=True)
class Conv(Primitive):
    """[batch, *space, channels], already padded, with [*window, channels of a group, features]."""

    window: Window
    groups: int

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        x, weights = inputs
        _, dtype = Elementwise("multiply").infer(inputs)
        return (x.shape[0], *self.window.counts(x.shape).values(), weights.shape[-1]), dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, weights = _for_blas(*inputs, depth=inputs[1][..., 0].size)
        windows = self.window.evaluate([x], resolve)
        *_, depth, features = weights.shape
        total = np.zeros((*windows.shape[: x.ndim - 1], features), x.dtype)
        for tap in itertools.product(*map(range, self.window.extents)):
            left, right = windows[(..., *tap)], weights[tap]
            if self.groups == features and depth == 1:
                total += left * right[0]
                continue
            left = left.reshape(-1, self.groups, depth).swapaxes(0, 1)
            right = np.ascontiguousarray(right.reshape(depth, self.groups, -1).swapaxes(0, 1))
            total += (left @ right).swapaxes(0, 1).reshape(total.shape)
        return _wrapped(total, inputs[0].dtype)
