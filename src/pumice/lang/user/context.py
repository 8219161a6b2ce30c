"""What a user's kernel knows of its launch, and where in it a thread is."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from pumice.core.dtypes import INT32
from pumice.core.errors import CompileError, UnsupportedError
from pumice.ir.kernel import SourceLine
from pumice.lang import threads
from pumice.lang.memory import ScratchArray
from pumice.lang.tracing import builder, features
from pumice.lang.user.scalars import Scalar, wrap
from pumice.lang.value import Condition, IrValue, Position, index, select

AXES = 3


class Site(NamedTuple):
    """An access whose index is checked."""

    place: SourceLine | None
    name: str


@dataclass(frozen=True)
class LaunchContext:
    group: tuple[int, ...]
    groups: Sequence[Position]
    fault: ScratchArray | None
    """A thread's first site, from 1, where an index was out of bounds. None if unchecked."""
    sites: dict[Site, int]
    report: Callable[[], None]
    """Called after each check."""

    def is_lost(self) -> IrValue | None:
        return None if self.fault is None else self.fault[0] != 0

    def check(self, inside: Condition, name: str) -> None:
        if self.fault is not None and inside is not True:
            code = self.sites.setdefault(Site(builder().place, name), len(self.sites) + 1)
            earlier = self.fault[0]
            self.fault[0] = select((earlier != 0) | inside, earlier, code)
            self.report()


running: ContextVar[LaunchContext] = ContextVar("context")


def context() -> LaunchContext:
    if (found := running.get(None)) is None:
        raise CompileError("this works only inside a function under `@pumice.kernel`")
    return found


def signed(position: Position) -> Scalar:
    return wrap(index(position).cast(INT32))


def _axis(axis: Any) -> int:
    if not isinstance(axis, int) or not 0 <= axis < AXES:
        raise CompileError(f"the axis of a launch is 0, 1 or 2, not {axis}")
    return axis


def _along(linear: IrValue, extents: Sequence[Position], axis: int) -> IrValue:
    """Axis 0 changes fastest."""
    for extent in extents[: _axis(axis)]:
        linear //= extent
    is_last = all(isinstance(extent, int) and extent == 1 for extent in extents[axis + 1 :])
    return linear if is_last else linear % extents[axis]


def local_id(axis: int = 0) -> Scalar:
    """This thread's position in its group."""
    return signed(_along(threads.thread_index(), context().group, axis))


def group_id(axis: int = 0) -> Scalar:
    return signed(_along(threads.group_index(), context().groups, axis))


def global_id(axis: int = 0) -> Any:
    return group_id(axis) * group_size(axis) + local_id(axis)


def group_size(axis: int | None = None) -> int:
    """Along an axis, or in all. It is known while compiling."""
    return math.prod(context().group) if axis is None else context().group[_axis(axis)]


def group_count(axis: int = 0) -> Scalar:
    return signed(context().groups[_axis(axis)])


def local_index() -> Scalar:
    """This thread's number in its group, over all axes."""
    context()
    return signed(threads.thread_index())


def subgroup_size() -> int:
    """It is known while compiling, and differs between devices."""
    total, size = group_size(), features().subgroup_size
    if not size:
        raise UnsupportedError("this device has no subgroups of a known size")
    if total % size:
        raise UnsupportedError(f"a group of {total} threads is no whole subgroups of {size}")
    return size


def subgroup_id() -> Scalar:
    return signed(threads.thread_index() // subgroup_size())


def lane_id() -> Scalar:
    """This thread's position in its subgroup."""
    return signed(threads.thread_index() % subgroup_size())
