"""The kernel that is being built."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field

from pumice.core.features import Features
from pumice.ir.builder import Builder
from pumice.ir.kernel import Instruction, Kernel
from pumice.ir.verifier import verify


@dataclass(frozen=True)
class Traced:
    """A kernel, and the keys under which its code asked for each buffer and each scalar."""

    kernel: Kernel
    buffers: tuple[Hashable, ...]
    scalars: tuple[Hashable, ...]


@dataclass
class Trace:
    builder: Builder
    features: Features
    buffers: dict[Hashable, Instruction] = field(default_factory=dict)
    scalars: dict[Hashable, Instruction] = field(default_factory=dict)


active: ContextVar[Trace] = ContextVar("trace")


def trace(name: str, threads: int, device: Features, body: Callable[[], None]) -> Traced:
    state = Trace(Builder(name, threads), device)
    token = active.set(state)
    try:
        body()
    finally:
        active.reset(token)
    kernel = state.builder.finish()
    verify(kernel, device)
    return Traced(kernel, tuple(state.buffers), tuple(state.scalars))


def builder() -> Builder:
    return active.get().builder


def features() -> Features:
    """What the device that will run this kernel can do."""
    return active.get().features
