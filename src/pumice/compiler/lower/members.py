"""Writes the members of a fused group into its formula, after its anchor."""

from collections.abc import Callable
from dataclasses import replace

from pumice.compiler.lower.formulas import FormulaWriter, Position
from pumice.compiler.lower.fusion import Group
from pumice.compiler.lower.nodes import base
from pumice.compiler.lower.storage import Storage
from pumice.core import algebra, dtypes
from pumice.core.algebra import Index, Term, unravel
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.value import Value, identity
from pumice.kernels import formula as f
from pumice.kernels.totals import Fold


def domain_of(**extents: Term) -> tuple[list[Index], list[Term]]:
    """A domain, and the position in it. An axis of extent 1 has none but 0."""
    domain = [Index(name, extent) for name, extent in extents.items()]
    return domain, [0 if index.extent == 1 else algebra.of(index) for index in domain]


class Members:
    def __init__(
        self, group: Group, writer: FormulaWriter, storage: Storage, needed: set[Value]
    ) -> None:
        self.group, self.writer, self.storage, self.needed = group, writer, storage, needed
        self.steps: dict[Value, int] = {}
        """The step of the formula that computes each."""
        self.folds: list[Fold] = []

    def write(self, offset_of: Callable[[Value], Term]) -> dict[Value, f.Write]:
        """Compute every member at its row-major offset, and write those that are needed."""
        for member in self.group.members:
            if member in self.steps:
                continue
            folded = isinstance(member.primitive, p.Reduce)
            spot = member.inputs[0] if folded else member
            position = unravel(offset_of(base(spot)), terms(spot.shape))
            operands = [self._operand(operand, position) for operand in member.inputs]
            if isinstance(member.primitive, p.Reduce):
                self.steps[member] = self.fold(member, member.primitive.function, *operands)
            else:
                self.steps[member] = self.writer.operation(member.primitive, operands)
        stored = (member for member in self.group.members if member in self.needed)
        return {m: self.writer.write(m, offset_of(m), self.steps[m]) for m in stored}

    def _operand(self, operand: Value, position: Position) -> int:
        member = base(operand)
        if isinstance(member.primitive, p.Broadcast) and member not in self.steps:
            member = base(member.inputs[0])  # fusion lets only a row's result spread like this
        return self.steps[member] if member in self.steps else self.writer.load(operand, position)

    def fold(self, value: Value, function: str, step: int) -> int:
        dtype = dtypes.working(value.dtype)
        is_sum = value.primitive.name in ("sum", "deviations") and dtypes.is_float(dtype)
        is_compensated = is_sum and self.storage.is_exact
        fold = Fold(function, step, identity(function, dtype), dtype, is_compensated)
        self.folds.append(replace(fold, is_variance=isinstance(value.primitive, p.Deviations)))
        return self.writer.add(f.Accumulator(len(self.folds) - 1))
