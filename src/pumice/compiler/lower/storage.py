"""Decides the dtype in which each tensor is kept in device memory."""

from collections.abc import Sequence

from pumice.compiler.lower.fusion import Group
from pumice.compiler.lower.nodes import base, blocks_of, factors, is_matmul, source
from pumice.compiler.options import Options
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, DType
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.value import SMALL, Value
from pumice.lang.mma.tiles import Method


class Storage:
    """16-bit floats are kept so only around matmuls, where the traffic is.

    Elsewhere they are kept in float32, so that a variance does not overflow because a kernel
    happened to end there.
    """

    def __init__(self, groups: Sequence[Group], outputs: Sequence[Value], options: Options) -> None:
        self._narrows_float32 = options.precision == "half"
        self.is_exact = options.precision == "exact"
        loops = [x.anchor for x in groups if isinstance(x.anchor.primitive, Repeat | p.Launch)]
        crossing = (value for loop in loops for value in loop.inputs)
        self._outputs = {base(value) for value in (*outputs, *crossing)}
        matmuls = [group for group in groups if is_matmul(group.anchor)]
        tiled = (group.anchor for group in matmuls if not blocks_of(group.anchor))
        self._operands = {source(x) for matmul in tiled for x in factors(matmul)}
        self._results = {
            member for group in matmuls for member in set(group.members) - group.only_reduced
        }

    def is_half(self, dtype: DType) -> bool:
        """Whether a matmul of `dtype` may round its operands to float16."""
        return dtype == FLOAT16 or (dtype == FLOAT32 and self._narrows_float32)

    def method(self, *operands: DType) -> Method:
        """The fastest way to multiply these that keeps to the precision."""
        if all(map(self.is_half, operands)):
            return Method.FP16
        if all(dtype == INT8 for dtype in operands):
            return Method.INT8
        is_single = all(dtypes.working(dtype) == FLOAT32 for dtype in operands)
        return Method.BF16X3 if is_single and not self.is_exact else Method.REGISTERS

    def dtype(self, value: Value, *, as_operand: bool = False) -> DType:
        """A constant is kept once for matmuls, `as_operand`, and once for other uses."""
        if isinstance(value.primitive, p.Input | Pick | p.UpdateSlice) or (
            value in self._outputs and not value.folds
        ):
            return value.dtype
        if as_operand if value.folds else value in self._operands:
            return FLOAT16 if self.is_half(value.dtype) else value.dtype
        is_table = value.folds and (sizes.fixed_count(value.shape) or 0) > SMALL
        return value.dtype if is_table or value in self._results else dtypes.working(value.dtype)
