"""The primitives that pick elements, and the scatter that puts them back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import dtypes, sizes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfRangeError, ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.functions import REDUCTIONS, accumulator
from pumice.graph.primitives.base import (
    Inferred,
    Primitive,
    Resolve,
    Typed,
    replaced,
    same_dtype,
)
from pumice.graph.primitives.elementwise import Elementwise


class View(Primitive):
    """Picks or repeats the elements of its inputs, and computes nothing."""


@dataclass(frozen=True)
class OptimizationBarrier(View):
    """Its input, but never a constant: what is made from it is computed at each call."""

    foldable = False
    is_coded: bool = False
    """Whether what is made from it is larger, and so is computed by each kernel that reads it."""

    @property
    def name(self) -> str:
        return "barrier"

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
class Stretch(View):
    """Repeats each element along `axis`."""

    axis: int
    times: Size

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        (x,) = inputs
        return replaced(x.shape, {self.axis: x.shape[self.axis] * self.times}), x.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return inputs[0].repeat(resolve(self.times), self.axis)


@dataclass(frozen=True)
class Slice(View):
    """`length` elements along `axis`, all of them inside it."""

    axis: int
    start: Size
    step: int
    length: Size

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return replaced(inputs[0].shape, {self.axis: self.length}), inputs[0].dtype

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
        return shape, same_dtype("pad", inputs)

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
        return replaced(inputs[0].shape, {self.axis: length}), same_dtype("concat", inputs)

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
        return (*replaced(x.shape, self.counts(x.shape)), *self.extents), x.dtype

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
        return x.shape, same_dtype("scatter", [x, updates])

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, updates, mask, *indices = inputs
        chosen: tuple[Any, ...] = (*[slice(None)] * self.axis, mask)
        result, updates = x.copy(), updates[chosen]
        key = _key(x, self.axis, [index[mask] for index in indices])
        if self.function:
            result = result.astype(accumulator(self.function, x), copy=False)
            REDUCTIONS[self.function].at(result, key[:-1], updates.astype(result.dtype))
        else:
            result[key] = updates
        return result.astype(x.dtype, copy=False)


@dataclass(frozen=True)
class UpdateSlice(Primitive):
    """Its first input, with its second in the place of the block that begins at `starts`."""

    starts: Shape

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return inputs[0].shape, same_dtype("update", inputs)

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        result, update = inputs[0].copy(), inputs[1]
        result[self.block(update.shape, resolve)] = update
        return result

    def block(self, shape: Sequence[int], resolve: Resolve) -> tuple[Any, ...]:
        spans = zip(map(resolve, self.starts), shape, strict=True)
        return (*[slice(start, start + length) for start, length in spans], ...)

    @property
    def name(self) -> str:
        return "update"

    @property
    def offsets(self) -> Shape:
        return self.starts


def _key(x: NDArray, axis: int, indices: Sequence[NDArray]) -> tuple[Any, ...]:
    for size, index in zip(x.shape[axis:], indices, strict=False):
        if index.size and not -size <= int(index.min()) <= int(index.max()) < size:
            raise out_of_range(x.shape)
    return (*[slice(None)] * axis, *indices, ...)


def out_of_range(shape: Shape) -> OutOfRangeError:
    return OutOfRangeError(f"an index is out of range for a tensor of shape {describe(shape)}")
