"""The kernel that is being built."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pumice.core.dtypes import FLOAT64, DType
from pumice.core.features import Features
from pumice.ir.builder import Builder
from pumice.ir.emulation import emulate
from pumice.ir.kernel import Instruction, Kernel
from pumice.ir.verifier import verify


@dataclass(frozen=True)
class Traced:
    """A kernel, and the keys under which its code asked for each buffer and each scalar."""

    kernel: Kernel
    buffers: tuple[Hashable, ...]
    scalars: tuple[Hashable, ...]
    has_doubles: bool
    """Whether it computes in float64, emulated or not."""


class WiderError(Exception):
    """A variable has met a value that needs a wider dtype, so the kernel is traced again."""


@dataclass
class KernelTrace:
    builder: Builder
    features: Features
    scopes: dict[Callable[..., Any], dict[str, Any]]
    """The names around each function, as they were when it was first traced."""
    widened: dict[int, DType]
    """By the numbers of the variables."""
    variables: int = 0
    buffers: dict[Hashable, Instruction] = field(default_factory=dict)
    scalars: dict[Hashable, Instruction] = field(default_factory=dict)


active: ContextVar[KernelTrace] = ContextVar("trace")


def trace(
    name: str,
    threads: int,
    device: Features,
    body: Callable[[], None],
    *,
    is_strict: bool = True,
    scopes: dict[Callable[..., Any], dict[str, Any]] | None = None,
) -> Traced:
    device = device.for_workgroup(threads)
    scopes, widened = {} if scopes is None else scopes, dict[int, DType]()
    while True:
        state = KernelTrace(Builder(name, threads, is_strict=is_strict), device, scopes, widened)
        token = active.set(state)
        try:
            body()
            break
        except WiderError:
            continue
        finally:
            active.reset(token)
    kernel = state.builder.finish()
    verify(kernel, device)
    has_doubles = FLOAT64 in kernel.dtypes
    if not device.emulated.isdisjoint(kernel.dtypes):
        verify(kernel := emulate(kernel, device.emulated), device)
    return Traced(kernel, tuple(state.buffers), tuple(state.scalars), has_doubles)


def builder() -> Builder:
    return active.get().builder


def features() -> Features:
    """What the device that will run this kernel can do."""
    return active.get().features
