"""What a user's kernel indexes: its inputs and outputs, and shared and local arrays."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT32, UINT32, UINT64, DType
from pumice.core.errors import CompileError
from pumice.ir.kernel import Instruction
from pumice.ir.types import VECTOR_BYTES
from pumice.lang import memory
from pumice.lang.frontend.decorators import function, rolled, static
from pumice.lang.user.context import context, signed
from pumice.lang.user.scalars import Scalar, Vector, bare, cast, common, dtype_named, wrap
from pumice.lang.value import Condition, IrValue, Position, index, select

_MOST_LOCAL = 16384  # elements
_MOST_IN_REGISTERS = 256
_WIDTHS = (2, 4, 8)


class InputReader(NamedTuple):
    """Gives an input's elements, whatever views and decoding lie between it and memory."""

    at: Callable[[Sequence[Position]], IrValue]
    run: Callable[[Position, int], list[IrValue]]
    """The so-manyth run of some width, in row-major order."""


class Spot(NamedTuple):
    """Where an index leads. If that is outside, it is some other place."""

    position: Sequence[Position]
    inside: Condition


class Indexed:
    """Elements along some axes. Fewer indices than axes give a part of it."""

    def __init__(self, name: str, dtype: DType, extents: Sequence[Position]) -> None:
        self.name, self.dtype, self._extents = name, dtype, tuple(extents)
        self._spot = Spot((), True)

    @property
    def _open(self) -> tuple[Position, ...]:
        return self._extents[len(self._spot.position) :]

    @property
    def ndim(self) -> int:
        return len(self._open)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(signed, self._open))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        """In elements of `flat`."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    def extent(self, axis: int) -> Position:
        return self._open[axis]

    def __iter__(self) -> Iterator[Any]:
        raise CompileError(f"loop over the indices of `{self.name}`, with `range`")

    def _within(self, item: Any, extent: Position) -> tuple[Position, Condition]:
        if isinstance(item, slice) or (dtype := common(item)).kind not in "iu":
            raise CompileError(f"an index of `{self.name}` must be an integer")
        if isinstance(item, int) and item < 0:
            raise CompileError("in a kernel, an index does not count from the end")
        if isinstance(item, int) and isinstance(extent, int) and item < extent:
            return item, True
        if context().fault is None:
            return bare(item, dtype).cast(UINT32), True
        word = bare(item, dtype).cast(UINT64 if dtype.itemsize == 8 else UINT32)
        inside = word < index(extent).cast(word.dtype)
        return select(inside, word.cast(UINT32), 0), inside

    def locate(self, key: Any, *, whole: bool = True) -> Spot:
        items = key if isinstance(key, tuple) else (key,)
        if len(items) > self.ndim or (whole and len(items) < self.ndim):
            raise CompileError(f"`{self.name}` has {self.ndim} axes, but {len(items)} indices")
        position, inside = list(self._spot.position), self._spot.inside
        for item, extent in zip(items, self._open, strict=False):
            at, fits = self._within(item, extent)
            position.append(at)
            inside = fits if inside is True else inside & fits
        if len(position) == len(self._extents):
            context().check(inside, self.name)
        return Spot(position, inside)

    def offset(self, spot: Spot) -> Position:
        total: Position = 0
        for at, extent in zip(spot.position, self._extents, strict=True):
            total = total * extent + at
        return total

    def __getitem__(self, key: Any) -> Any:
        spot = self.locate(key, whole=False)
        if len(spot.position) == len(self._extents):
            return wrap(self.read(spot))
        part = copy.copy(self)
        part._spot = spot
        return part

    def read(self, spot: Spot) -> IrValue:
        raise NotImplementedError

    def _count(self) -> Position:
        if self._spot.position:
            raise CompileError(f"this needs all of `{self.name}`, not a part")
        return math.prod(self._extents)

    @property
    def flat(self) -> Self:
        """The same elements along one axis, in row-major order."""
        flat = copy.copy(self)
        flat._extents = (self._count(),)
        return flat

    def _run(self, number: Any, width: int) -> Spot:
        if width not in _WIDTHS:
            raise CompileError(f"a vector in memory has 2, 4 or 8 lanes, not {width}")
        at, inside = self._within(number, self._count() // width)
        context().check(inside, self.name)
        return Spot((at,), inside)


class Tensor(Indexed):
    """An input of a kernel. `x[i, j]` reads it."""

    def __init__(
        self, name: str, dtype: DType, extents: Sequence[Position], reader: InputReader
    ) -> None:
        super().__init__(name, dtype, extents)
        self._reader = reader

    def read(self, spot: Spot) -> IrValue:
        if len(spot.position) == 1:
            return self._reader.run(spot.position[0], 1)[0]
        return self._reader.at(spot.position)

    def or_zero(self, *indices: IrValue) -> IrValue:
        """What lies beyond its edges is 0, and no fault."""
        context().check(inside := self._spot.inside, self.name)
        for at, extent in zip(indices, self._open, strict=True):
            inside = (at < extent) & inside
        position = (*self._spot.position, *(select(inside, at, 0) for at in indices))
        return select(inside, self.read(Spot(position, inside)), 0)

    def load_vector(self, number: Any, width: int) -> Vector:
        """Elements `number * width` and on of `flat`, in one access."""
        return Vector(map(wrap, self._vector(self._run(number, width), width)))

    @function
    def _vector(self, spot: Spot, width: int) -> list[IrValue]:
        lanes = [bare(0, dtypes.working(self.dtype))] * width
        if spot.inside:
            lanes = self._reader.run(spot.position[0], width)
        return lanes

    def __setitem__(self, key: Any, value: Any) -> None:
        raise CompileError(f"`{self.name}` is only read: annotate it as `pl.Output` to write it")


class Writable(Indexed):
    def __setitem__(self, key: Any, value: Any) -> None:
        number = bare(value, dtypes.working(self.dtype))
        self._write_if(self.locate(key), number)

    @function
    def _write_if(self, spot: Spot, value: IrValue) -> None:
        if spot.inside:
            self.write(spot, value)

    def write(self, spot: Spot, value: IrValue) -> None:
        raise NotImplementedError

    def for_atomics(self, spot: Spot) -> tuple[Instruction, Instruction]:
        """The memory and the index."""
        raise NotImplementedError


class Output(Writable):
    """An array that a kernel writes, and may read. What it does not write stays as it was."""

    def __init__(self, name: str, extents: Sequence[Position], buffer: memory.GlobalTensor) -> None:
        super().__init__(name, buffer.dtype, extents)
        self._buffer = buffer

    def read(self, spot: Spot) -> IrValue:
        return self._buffer.load(self.offset(spot))[0]

    def write(self, spot: Spot, value: IrValue) -> None:
        self._buffer.store(self.offset(spot), [value])

    def for_atomics(self, spot: Spot) -> tuple[Instruction, Instruction]:
        return self._buffer.buffer, memory.address(self.offset(spot))

    def _parts(self, spot: Spot, width: int) -> list[tuple[Position, int, int]]:
        """Each access: its index, and the first and the count of its lanes."""
        each = min(width, VECTOR_BYTES // self.dtype.itemsize)
        return [
            (spot.position[0] * (width // each) + i, i * each, each) for i in range(width // each)
        ]

    def load_vector(self, number: Any, width: int) -> Vector:
        parts = self._parts(spot := self._run(number, width), width)
        loads = (self._buffer.load(at, count, spot.inside) for at, _, count in parts)
        return Vector(wrap(lane) for lanes in loads for lane in lanes)

    def store_vector(self, number: Any, lanes: Sequence[Any]) -> None:
        """Elements `number * len(lanes)` and on of `flat`, in one access."""
        values = [bare(lane, dtypes.working(self.dtype)) for lane in lanes]
        self._store_if(self._run(number, len(values)), values)

    @function
    def _store_if(self, spot: Spot, lanes: list[IrValue]) -> None:
        if spot.inside:
            for at, first, count in self._parts(spot, len(lanes)):
                self._buffer.store(at, lanes[first : first + count])


class KernelArray(Writable):
    """Memory of a group or of a thread. Its shape is known while compiling."""

    def __init__(self, shape: Any, dtype: Any, *, is_shared: bool) -> None:
        extents = shape if isinstance(shape, tuple | list) else (shape,)
        if not all(isinstance(size, int) and size > 0 for size in extents):
            raise CompileError("the shape of an array is positive ints, known while compiling")
        super().__init__(
            "a shared array" if is_shared else "a local array", dtype_named(dtype), extents
        )
        self.is_shared, self._held = is_shared, dtypes.working(self.dtype)
        if is_shared and self._held.kind == "f":  # atomics need its bits
            self._held = UINT32 if self._held.itemsize == 4 else UINT64
        elif is_shared and self._held == BOOL:
            self._held = INT32
        if not is_shared and math.prod(extents) > _MOST_LOCAL:
            raise CompileError(f"a local array has at most {_MOST_LOCAL:,} elements")
        self._memory = (memory.shared if is_shared else memory.local)(
            self._held, math.prod(extents)
        )

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._open

    def read(self, spot: Spot) -> IrValue:
        value, dtype = self._memory[self.offset(spot)], dtypes.working(self.dtype)
        return value.bitcast(dtype) if dtype.kind != value.dtype.kind == "u" else value.cast(dtype)

    def write(self, spot: Spot, value: IrValue) -> None:
        value = IrValue(cast(value, self.dtype).instruction)
        as_bits = value.dtype.kind == "f" and self._held.kind == "u"
        self._memory[self.offset(spot)] = (value.bitcast if as_bits else value.cast)(self._held)

    def for_atomics(self, spot: Spot) -> tuple[Instruction, Instruction]:
        if not self.is_shared:
            raise CompileError("a local array has one thread, and needs no atomics")
        return self._memory.memory, memory.word(self.offset(spot))

    @function
    def _fill(self, value: Any) -> None:
        number = bare(value, dtypes.working(self.dtype))
        length = self._memory.length
        for i in static(range(length)) if length <= _MOST_IN_REGISTERS else rolled(0, length):
            self.flat.write(Spot((i,), True), number)


def shared(shape: Any, dtype: Any) -> KernelArray:
    """An array that the threads of a group have in common. It starts with no defined values."""
    return KernelArray(shape, dtype, is_shared=True)


def local(shape: Any, dtype: Any, fill: Scalar | float = 0) -> KernelArray:
    """An array of one thread. It stays in registers if all indices are known while compiling."""
    array = KernelArray(shape, dtype, is_shared=False)
    array._fill(fill)
    return array
