"""What the templates for a CPU have in common."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.lines import SHORTEST, Lines
from pumice.kernels.formula import Formula
from pumice.kernels.specialization import specialized
from pumice.kernels.template import KernelPass, Option, Template, launch
from pumice.lang.value import IrValue

T = TypeVar("T", bound=Template)

_LEAST_FIXED = 1 << 16  # points of a domain that repay a second kernel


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


@dataclass(frozen=True)
class Fixed:
    """A variant of a template in which some sizes are compiled in."""

    sizes: tuple[tuple[str, int], ...]
    variant: Hashable

    def __str__(self) -> str:
        return str(self.variant)


@dataclass(frozen=True)
class ByLines(CpuTemplate[T]):
    """Where lines turn out to be short, as a pixel's channels are, it compiles their length in."""

    @property
    def lines(self) -> Sequence[Lines]:
        raise NotImplementedError

    def choose(self, device: Features, sizes: Bindings) -> Hashable:
        return ""

    def passes(self, device: Features, variant: Any) -> Sequence[KernelPass]:
        raise NotImplementedError

    def _fixed(self, sizes: Sequence[tuple[str, int]]) -> Self:
        return replace(self, work=specialized(self.work, dict(sizes))) if sizes else self

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        lengths = (x.length for x in self.lines if algebra.evaluate(x.length, sizes) < SHORTEST)
        names = frozenset[str]().union(*map(algebra.names, lengths))
        is_large = algebra.evaluate(algebra.product(self.formula.extents), sizes) >= _LEAST_FIXED
        fixed = tuple((x, sizes[x]) for x in sorted(names) if is_large and sizes[x] < SHORTEST)
        return [Option(Fixed(fixed, self._fixed(fixed).choose(device, sizes)))]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, Fixed)
        return self._fixed(variant.sizes).passes(device, variant.variant)
