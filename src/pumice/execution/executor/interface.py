"""What runs a segment for one shape."""

from collections.abc import Sequence
from typing import Protocol

from pumice.execution.executor.report import Report
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.runtime.arrays import Data
from pumice.runtime.budgets import Need
from pumice.runtime.device import Device, DeviceInfo


class Executor(Protocol):
    """Functions that share an executor share their weights and their working memory."""

    @property
    def device(self) -> Device | None:
        """Where data is kept between segments. None for the host."""

    def prepare(self, segment: Segment) -> None:
        """Do all that may still ask about sizes."""

    def run(
        self, bound: BoundSegment, data: Sequence[Data], device_outputs: frozenset[int]
    ) -> list[Data]:
        """The outputs whose positions are in `device_outputs` may stay on the device.

        If all do, it may return before they are computed.
        """

    def report(self, bound: BoundSegment) -> Report: ...

    def close(self) -> None:
        """Give all memory back, once the runs that are under way have ended."""


class DeviceExecutor(Executor, Protocol):
    """One that has a single device."""

    @property
    def info(self) -> DeviceInfo: ...

    def capacity(self) -> float:
        """The bytes that it may hold."""

    def need(self, bound: BoundSegment, device_outputs: frozenset[int]) -> Need: ...
