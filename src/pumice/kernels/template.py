"""What the compiler asks of a template."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula
from pumice.lang import bare as pl
from pumice.lang.value import IrValue

PARTS_NAME = "parts"
PARTS = algebra.of(algebra.Symbol(PARTS_NAME, least=1))
"""Into how many parts a long sum is split. It is an argument, so it costs no compiling."""
PASS_NAME = "pass"
PASS = algebra.of(algebra.Symbol(PASS_NAME))
"""The number of a launch that is repeated."""


@dataclass(frozen=True)
class Scratch:
    """The key of a buffer between the kernels of one template.

    A kernel that writes it gets new memory, and one that reads it gets what was written last.
    """

    name: str
    bytes: Term | None = None
    """None for a reader."""

    @property
    def writes(self) -> bool:
        return self.bytes is not None


def scratch_in(dtype: DType, name: str = "parts") -> pl.GlobalTensor:
    return pl.tensor(Scratch(name), dtype)


def scratch_out(dtype: DType, count: Term, name: str = "parts") -> pl.GlobalTensor:
    return pl.tensor(Scratch(name, count * dtype.itemsize), dtype)


@dataclass(frozen=True)
class KernelPass:
    traced: pl.Traced
    groups: Term
    times: int = 1
    """Neighbours that repeat equally often take turns."""
    points: Term | None = None
    """How often it computes its template's formula, if not once for each point of the domain."""
    multiply_adds: Term = 0
    """The multiply-adds of its tiles, padding included."""


class Option(NamedTuple):
    variant: Hashable
    parts: int = 1
    """The value of `PARTS`."""

    def __str__(self) -> str:
        return f"{self.variant} in {self.parts}"


class Template(Protocol):
    """Fused work. Each of its variants is right for all sizes, and fastest for some."""

    def __hash__(self) -> int: ...

    @property
    def formula(self) -> Formula: ...

    @property
    def name(self) -> str: ...

    def variants(self, device: Features) -> Sequence[Hashable]:
        """All that `options` can name first, at any sizes."""

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        """The ways to run at these sizes, the likeliest to be fastest first."""

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]: ...


def launch(
    name: str,
    threads: int,
    groups: Term,
    device: Features,
    body: Callable[[IrValue], None],
    **how: Any,
) -> KernelPass:
    """Trace `body`, which is given the number of its workgroup. `how` goes to `trace`."""
    most = groups if isinstance(groups, int) else 2**31 - 1
    spare = groups if most > device.max_groups else None
    return KernelPass(pl.trace(name, threads, device, lambda: _enter(body, spare), **how), groups)


@pl.function
def _enter(body: Callable[[IrValue], None], groups: Term | None) -> None:
    # A grid that is folded into two axes ends with some spare workgroups.
    if groups is None or pl.group_index() < pl.size(groups):
        body(pl.group_index())


def is_ragged(extent: Term, tile: Term) -> bool:
    return not algebra.is_multiple(extent, tile)
