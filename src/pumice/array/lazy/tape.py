"""The nodes that arrays record. They are light: no graph is built until a value is needed."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import InputError
from pumice.core.sizes import Size
from pumice.ops.complex.tensor import part_dtype
from pumice.runtime.arrays import Data, DeviceArray
from pumice.runtime.device import Buffer

AUTO = "auto"
MEBIBYTE = 1 << 20
LEAST_CUT = 160
"""The nodes and sizes from which a chain of work may be cut. See `bounding`."""
Dims: TypeAlias = tuple[int, ...]
Owner: TypeAlias = Any
"""The `Array` whose value a node is. That class is defined above this folder."""

serials = itertools.count()


@dataclass(frozen=True, eq=False, slots=True)
class TapeOp:
    """There is one object for each operation with its static arguments, so it can be a key."""

    name: str
    build: Callable[[Sequence[Any], Sequence[Size]], Any]
    """From its inputs' tensors and its sizes: a tensor, or a tuple of them."""


class Node:
    """A value that never changes. Once it has `data`, it forgets how it was made.

    A node with neither `data` nor `op` stands for an argument of a function that is being traced.
    """

    __slots__ = (
        *("__weakref__", "count", "data", "device", "dtype", "due", "inputs", "is_light"),
        *("op", "owner", "picks", "ran", "serial", "shape", "sizes", "work"),
    )

    def __init__(
        self,
        shape: Dims,
        dtype: DType,
        device: str,
        op: TapeOp | None = None,
        inputs: tuple[Node, ...] = (),
        sizes: Dims = (),
        work: int = 0,
        is_light: bool = True,
    ) -> None:
        self.shape, self.dtype, self.op, self.inputs, self.sizes = shape, dtype, op, inputs, sizes
        self.count, self.work = math.prod(shape), work
        """About as many additions as `work` would take NumPy as long."""
        self.is_light = is_light
        """Whether it fuses into whatever reads it."""
        self.data: Data | None = None
        """Complex numbers lie in it as pairs, along a last axis."""
        self.owner: weakref.ref[Owner] | None = None
        self.picks: Sequence[weakref.ref[Node]] = ()
        """For an operation with several results, the nodes of those."""
        self.ran: Any = None
        self.serial = serial = next(serials)
        due = math.inf
        for _ in sizes:
            next(serials)
        for node in inputs:
            if node.op and due > serial + LEAST_CUT:  # a lone operation is never due by age
                due = serial + LEAST_CUT
            if node.due < due:
                due = node.due
            if (other := node.device) != device and other != AUTO:
                device = (
                    other if device == AUTO else common_device(op.name if op else "", device, other)
                )
        self.device: str = device
        self.due: float = due
        """The serial number from which the work behind it may be long, or keep much data alive."""

    def settle(self, data: Data) -> Node:
        self.data, self.op, self.inputs, self.sizes = data, None, (), ()
        self.due = math.inf if self.count * self.dtype.itemsize < MEBIBYTE else -math.inf
        if type(data) is DeviceArray and isinstance(memory := data._memory, Buffer):
            memory.nodes += 1
        return self

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def holder(self) -> Owner | None:
        return self.owner() if self.owner else None


def common_device(name: str, first: str, second: str) -> str:
    if first != second and AUTO not in (first, second):
        raise InputError(
            f"{name}: one array is on {first} and another on {second}; move one with `to_device`"
        )
    return second if first == AUTO else first


def leaf(array: NDArray, device: str = AUTO) -> Node:
    """`array` is contiguous, and nobody changes it."""
    return Node(array.shape, array.dtype, device).settle(as_stored(array))


def as_stored(array: NDArray) -> NDArray:
    return array[..., None].view(part_dtype(array.dtype)) if array.dtype.kind == "c" else array


def from_stored(stored: NDArray, dtype: DType) -> NDArray:
    return np.ascontiguousarray(stored).view(dtype)[..., 0] if dtype.kind == "c" else stored
