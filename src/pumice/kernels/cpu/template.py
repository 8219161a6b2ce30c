"""What the templates for a CPU have in common."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from pumice.core.algebra import Term
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula
from pumice.kernels.template import KernelPass, Option, Template, launch
from pumice.lang.value import IrValue

T = TypeVar("T", bound=Template)


@dataclass(frozen=True)
class CpuTemplate(Generic[T]):
    work: T
    """The template that lowering wrote. Only its data is used."""

    @property
    def formula(self) -> Formula:
        return self.work.formula

    @property
    def name(self) -> str:
        return self.work.name

    def variants(self, device: Features) -> Sequence[Hashable]:
        """None is compiled ahead, which would take a core from the calls."""
        return []

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        return [Option("")]

    def _launch(
        self,
        device: Features,
        groups: Term,
        body: Callable[[IrValue], None],
        name: str = "",
        points: Term | None = None,
        multiply_adds: Term = 0,
    ) -> KernelPass:
        made = launch(name or self.name, device.lanes, groups, device, body)
        return replace(made, points=points, multiply_adds=multiply_adds)
