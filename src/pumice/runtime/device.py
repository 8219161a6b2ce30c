"""What every back end offers: buffers, programs, and recordings that replay."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.core.features import Features
from pumice.core.text import format_bytes
from pumice.ir.kernel import Kernel, Signature
from pumice.runtime.health import Health
from pumice.runtime.timeline import Timeline
from pumice.runtime.workers import Compilation

Kind: TypeAlias = Literal["discrete", "integrated", "virtual", "software", "cpu"]

MATRICES = "subgroup matrices"
_ONE_ROW = range(1)
LEAST_PINNED = 4 << 20
"""The bytes from which `pin` repays its calls to the driver."""


@dataclass(frozen=True)
class DeviceInfo:
    """A device that Pumice can use."""

    id: str
    """What `device=` takes: "vulkan:0", or "cpu"."""
    name: str
    kind: Kind
    memory: int | None
    """In bytes. `cpu` has no limit of its own, and WebGPU does not tell."""
    features: frozenset[str]
    """The optional dtypes, and the kinds of cooperative matrix, that it has."""
    driver: str


class Place(IntEnum):
    DEVICE = auto()
    HOST = auto()
    """Memory that both the host and the device can reach."""


@dataclass(eq=False)
class Buffer:
    """Memory that goes back to its device's pool when the last reference to it dies.

    That may be while work on it is in flight.
    """

    size: int
    place: Place
    handle: Any
    """Equal only for buffers that start at the same place in the same allocation."""
    host: NDArray | None
    """The bytes themselves, where the host can reach them."""
    is_shared: bool = False
    """Whether another library may write to it."""
    nodes: int = 0
    """How many nodes of lazy arrays have had it as their data."""
    reserve: Reserve | None = None
    """Set if this is the start of a larger buffer."""

    def borrowed(self) -> Buffer:
        """A handle that owns nothing. It is for commands, which keep their buffers alive."""
        return Buffer(self.size, self.place, self.handle, None)

    def region(self, size: int | None = None, start: int = 0, tensor: int = 0) -> Region:
        """For a copy that is submitted while this buffer lives."""
        return Region(self.borrowed(), start, self.size if size is None else size, tensor)


@dataclass(eq=False)
class Reserve:
    """Spare capacity, for a tensor that is appended to. Shorter tensors share its start."""

    whole: Buffer
    used: int

    def start(self, size: int) -> Buffer:
        host = None if self.whole.host is None else self.whole.host[:size]
        return Buffer(size, self.whole.place, self.whole.handle, host, reserve=self)


class Region(NamedTuple):
    buffer: Buffer
    offset: int
    size: int
    tensor: int
    """Which tensor lies here, as memory is reused. It is negative if that outlives the commands."""
    version: int = 0
    """Tells apart the contents of a tensor that is updated in place. The first have 0."""


class Statistics(NamedTuple):
    """What a driver's compiler made of a kernel, counted in 32-bit registers of one thread."""

    registers: int
    spills: int
    """Those that lie in memory, an array that could not stay in registers included."""


@dataclass(frozen=True, eq=False)
class Program:
    kernel: Signature
    code: bytes
    pipeline: Compilation[Any]
    indirect: Callable[[], Compilation[Any]]
    """The pipeline that reads a parameter block. The first call starts to compile it."""

    def statistics(self) -> Statistics | None:
        """It waits for the driver, and raises if that failed. None where a driver does not tell."""
        found: Statistics | None = self.pipeline.result().statistics
        return found


class Dispatch(NamedTuple):
    program: Program
    regions: Sequence[Region]
    scalars: Sequence[float]
    groups: int
    seconds: float = 0
    """What it would take at the device's peak rates."""
    part: tuple[int, int] = (0, 1)
    """Which of how many parts of its grid it runs."""

    def grid(self, most: int) -> tuple[range, range]:
        """The columns and the rows of its groups, where an axis may have `most`.

        A group's number is its column, plus its row times the number of columns.
        """
        groups, (index, count) = self.groups, self.part
        if 0 < groups <= most:
            return range(index * groups // count, (index + 1) * groups // count), _ONE_ROW
        rows = max(-(-groups // most), count)
        return range(-(-groups // rows)), range(index * rows // count, (index + 1) * rows // count)


class Copy(NamedTuple):
    source: Region
    target: Region
    offset: int = 0
    """Where in `target` the source goes."""


Level: TypeAlias = Sequence[Dispatch | Copy]
"""Commands that may run at the same time. A barrier stands between one level and the next."""
OpenLevels: TypeAlias = Sequence[Sequence[Dispatch]]
"""Dispatches that leave sizes and buffers to each call. See `parameters`."""


class Recording(Protocol):
    def submit(self) -> int:
        """Queue the commands, and return their ticket."""


class OpenRecording(Protocol):
    def submit(
        self,
        numbers: Sequence[int],
        buffers: Sequence[Buffer],
        before: Sequence[Copy],
        after: Sequence[Copy],
    ) -> int:
        """Queue the commands for one call, between two levels of copies. Returns their ticket."""


class Stopwatch(Protocol):
    def times(self) -> list[float]:
        """Run the commands one at a time. Each one's seconds, by the device's own clock."""


class Device(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    @property
    def features(self) -> Features: ...

    @property
    def target(self) -> str:
        """The language of its programs' code."""

    @property
    def health(self) -> Health: ...

    @property
    def timeline(self) -> Timeline: ...

    def room(self) -> float:
        """The bytes that can still be allocated on it, as far as its driver tells."""

    def allocate(self, size: int, place: Place) -> Buffer: ...

    def share(self, size: int) -> Buffer | None:
        """Ordinary memory of this process that the device reaches, if it can reach any.

        Arrays over it stay valid when the buffer is gone, and in a forked process.
        """

    def upload(self, array: NDArray) -> Buffer:
        """A new buffer on the device, holding `array` in row-major order.

        The caller may change `array` as soon as this returns.
        """

    def pin(self, array: NDArray) -> Buffer | None:
        """As `upload`, if the device can fetch it from where it lies sooner than it is copied."""

    def download(self, buffer: Buffer) -> NDArray:
        """A copy of its bytes, once the work in flight has ended."""

    def compile(self, kernel: Kernel, features: Features) -> Program:
        """Start to compile `kernel`, which was built for `features`, on another thread."""

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        """As `compile`, from the parts of a program that was compiled for the same target."""

    def record(self, levels: Sequence[Level]) -> Recording:
        """The recording keeps its buffers alive. Unless it touches host memory, it may be in
        flight several times at once.

        Long work is cut into several submits, between which Ctrl-C takes effect.
        """

    def record_open(self, levels: OpenLevels, capacities: Sequence[int]) -> OpenRecording:
        """For short work. `capacities` has the most that each of a call's numbers may be."""

    def submit(self, levels: Iterable[Level]) -> int:
        """Queue them once. The first start while later ones are still being made."""

    def stopwatch(self, commands: Sequence[Dispatch | Copy]) -> Stopwatch: ...


def require_room(device: Device, size: int) -> None:
    if size > device.features.max_allocation:
        raise OutOfMemoryError(
            f"{device.info.id} cannot allocate {format_bytes(size)} at once: "
            f"its limit is {format_bytes(device.features.max_allocation)}"
        )


def labels(features: Features) -> frozenset[str]:
    """For `DeviceInfo.features`."""
    found = {str(d) for d in dtypes.ALL if d.kind not in "ub" and d.itemsize != 4}
    if dtypes.FLOAT64 in features.emulated:
        found.add("emulated float64")
    found |= {MATRICES} if features.subgroup_matrix else set()
    return frozenset(found | ({"bfloat16 matrices"} if features.limb_dtype else set()))
