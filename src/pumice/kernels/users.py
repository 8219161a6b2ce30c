"""A user's kernel as a template. Its inputs are formulas, so it reads views where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from pumice.core import algebra, dtypes
from pumice.core.algebra import Index, Symbol, Term
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT32, FLOAT64, UINT32, DType, NDArray
from pumice.core.errors import KernelError, OutOfRangeError, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.ir.interpreter import interpret
from pumice.ir.kernel import Op, walk
from pumice.kernels.formula import Formula, Load
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import KernelPass, Option, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.snapshots import copied
from pumice.lang.user.context import AXES, LaunchContext, Site, running
from pumice.lang.user.scalars import floats, wrap
from pumice.lang.user.tensors import InputReader, Output, Tensor
from pumice.lang.value import IrValue, Position
from pumice.runtime import architectures

INTERPRETER = Features(
    performance=architectures.FAMILIES["software"],
    max_threads=1024,
    max_groups=2**31 - 1,
    shared_bytes=1 << 20,
    argument_bytes=4096,
    max_bindings=256,
    max_allocation=2**32,
    unified_memory=True,
    strict_floats=frozenset(dtypes.FLOATS),
    subgroup_size=32,
    wide_atomics=True,
    float_atomics=True,
)
_TOGETHER = {Op.SHARED, Op.BARRIER, Op.SHUFFLE, Op.SHUFFLE_XOR}


class ParameterRole(Enum):
    NUMBER = auto()
    INPUT = auto()
    OUTPUT = auto()


class KernelParameter(NamedTuple):
    name: str
    role: ParameterRole
    dtype: DType
    rank: int


@dataclass(frozen=True)
class KernelOperand:
    shape: tuple[Term, ...]
    roots: tuple[int, ...]
    """For an input, its steps over `domains`. For an output, its slot."""


def domains(shape: Sequence[Term]) -> tuple[tuple[Index, ...], tuple[Index, ...]]:
    """An input is read by an index for each axis, or by one for all."""
    axes = tuple(Index(f"axis {axis}", extent) for axis, extent in enumerate(shape))
    return axes, (Index("element", algebra.product(shape)),)


class UserKernel:
    """A function for certain dtypes, ranks, constants and size of group."""

    def __init__(
        self,
        function: Callable[..., None],
        parameters: tuple[KernelParameter, ...],
        constants: Mapping[str, Any],
        group: tuple[int, ...],
        *,
        is_checked: bool,
        is_strict: bool,
        is_interpreted: bool = False,
    ) -> None:
        self.name, self.function, self.group = function.__name__, function, group
        self.parameters, self.constants = parameters, copied(constants)
        self.is_checked, self.is_strict, self.is_interpreted = is_checked, is_strict, is_interpreted
        self.fits: set[Features] = set()
        """The devices for which it is known to compile."""
        self.sites: dict[Site, int] = {}
        self.scopes: dict[Callable[..., Any], dict[str, Any]] = {}

    def fault(self, site: int) -> OutOfRangeError:
        place, name = list(self.sites)[site - 1]
        if " @ " in name:
            return OutOfRangeError(f"the shapes of `{name}` do not fit together at {place}")
        what = name if " " in name else f"`{name}`"
        return OutOfRangeError(f"an index is out of bounds for {what} at {place}")

    def plain(self, *, is_checked: bool) -> UserTemplate:
        """With each parameter in the buffer of its position, then the flag, and all sizes named."""
        steps, operands = list[Load](), []
        for slot, parameter in enumerate(self.parameters):
            shape = tuple(_named(f"size {slot}.{axis}") for axis in range(parameter.rank))
            if parameter.role is ParameterRole.OUTPUT:
                operands.append(KernelOperand(shape, (slot,)))
                continue
            operands.append(KernelOperand(shape, (len(steps), len(steps) + 1)))
            axes, flat = (
                [0 if i.extent == 1 else algebra.of(i) for i in x] for x in domains(shape)
            )
            steps += Load(slot, algebra.ravel(axes, shape), None), Load(slot, flat[0], None)
        groups = tuple(_named(f"groups {axis}") for axis in range(AXES))
        formula = Formula((), (*(x.dtype for x in self.parameters), UINT32), tuple(steps))
        flags = (len(self.parameters),) if is_checked else ()
        return UserTemplate(formula, self, tuple(operands), groups, flags)

    @cached_property
    def _interpreted(self) -> KernelPass:
        return self.plain(is_checked=True).build(INTERPRETER, "")[0]

    def interpret(
        self, inputs: Sequence[NDArray], outputs: Sequence[NDArray], groups: Sequence[int]
    ) -> None:
        given, written = iter(inputs), iter(outputs)
        arrays = [
            next(written)
            if x.role is ParameterRole.OUTPUT
            else np.asarray(next(given), x.dtype, order="C")
            for x in self.parameters
        ]
        sizes: dict[str | int, int] = {f"groups {axis}": n for axis, n in enumerate(groups)}
        sizes |= {
            f"size {i}.{axis}": n for i, x in enumerate(arrays) for axis, n in enumerate(x.shape)
        }
        traced, flag = self._interpreted.traced, np.zeros(1, UINT32)
        flats = [x.reshape(-1) if x.size else np.zeros(1, x.dtype) for x in (*arrays, flag)]
        pairs: Any = zip(traced.buffers, traced.kernel.buffers, strict=True)
        terms: Any = traced.scalars
        buffers = [flats[slot].view(stored) for slot, stored in pairs]
        scalars = [algebra.evaluate(term, sizes) % 2**32 for term in terms]
        try:
            interpret(traced.kernel, buffers, scalars, math.prod(groups), INTERPRETER.subgroup_size)
        except KernelError:
            if not flag[0]:
                raise
        if flag[0]:
            raise self.fault(int(flag[0]))


def _named(name: str) -> Term:
    return algebra.of(Symbol(name, least=1))


@dataclass(frozen=True)
class UserTemplate:
    """Each input's steps are over a domain of its own."""

    formula: Formula
    kernel: UserKernel
    operands: tuple[KernelOperand, ...]
    groups: tuple[Term, ...]
    flags: tuple[int, ...]
    """The slots that a failed check writes to."""

    @property
    def name(self) -> str:
        return self.kernel.name

    def variants(self, device: Features) -> Sequence[Hashable]:
        return [""]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        return [Option("")]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        kernel, groups = self.kernel, algebra.product(self.groups)
        options: Any = {"is_strict": kernel.is_strict, "scopes": kernel.scopes}
        made = launch(self.name, math.prod(kernel.group), groups, device, self._body, **options)
        ops = {x.op for x in walk(made.traced.kernel.body)} if device.lanes else None
        if ops is not None and (kernel.is_interpreted or ops & _TOGETHER):
            raise UnsupportedError(f"kernel {self.name} is left to the interpreter")
        return [made]

    def _body(self, _: IrValue) -> None:
        kernel, fault = self.kernel, pl.local(UINT32) if self.flags else None
        if fault:
            fault[0] = 0

        def report() -> None:
            if fault:
                self._report(fault[0])

        # The interpreter may stop at what follows from a fault, and must know of it by then.
        at_once = report if pl.features() is INTERPRETER else lambda: None
        groups = [*map(pl.size, self.groups)]
        token = running.set(LaunchContext(kernel.group, groups, fault, kernel.sites, at_once))
        is_wide = any(
            x.dtype == FLOAT64 and x.role is not ParameterRole.NUMBER for x in kernel.parameters
        )
        width = floats.set(FLOAT64 if is_wide else FLOAT32)
        try:
            pairs = zip(kernel.parameters, self.operands, strict=True)
            kernel.function(
                **{x.name: self._argument(x, y) for x, y in pairs}, **copied(kernel.constants)
            )
        finally:
            running.reset(token)
            floats.reset(width)
        report()

    @pl.function
    def _report(self, site: IrValue) -> None:
        if site != 0:
            for flag in self.flags:
                pl.tensor(flag, UINT32).store(0, [site])

    def _argument(self, parameter: KernelParameter, operand: KernelOperand) -> Any:
        extents = [*map(pl.size, operand.shape)]
        if parameter.role is ParameterRole.OUTPUT:
            buffer = replace(pl.tensor(operand.roots[0], parameter.dtype), changes=True)
            return Output(parameter.name, extents, buffer)
        by_axes, flat = (replace(self.formula, domain=domain) for domain in domains(operand.shape))

        def run(number: Position, width: int) -> list[IrValue]:
            span = Span([number], 0, width, [False], is_whole=True)
            return Lanes(flat, span).values(operand.roots[1])

        def at(position: Sequence[Position]) -> IrValue:
            if not position:
                return run(0, 1)[0]
            span = Span(position, len(position) - 1, 1, [False] * len(position))
            return Lanes(by_axes, span).values(operand.roots[0])[0]

        if parameter.role is ParameterRole.NUMBER:
            return wrap(at(()))
        return Tensor(parameter.name, parameter.dtype, extents, InputReader(at, run))
