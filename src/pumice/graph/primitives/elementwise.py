"""The primitives that work element by element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, DType, NDArray
from pumice.core.errors import ShapeError
from pumice.graph.functions import FUNCTIONS
from pumice.graph.primitives.base import (
    Inferred,
    Primitive,
    Resolve,
    Typed,
    same_dtype,
)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """One of `FUNCTIONS`, on operands of one shape."""

    function: str

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        function, operands = FUNCTIONS[self.function], inputs
        if self.function == "where":
            condition, *operands = inputs
            if condition.dtype != BOOL:
                raise ShapeError(f"where needs a bool condition, got {condition.dtype}")
        dtype = same_dtype(self.function, operands)
        kind = "f" if dtypes.is_float(dtype) else "b" if dtype == BOOL else "i"
        if kind not in function.kinds or (dtype in dtypes.NARROW and self.function != "where"):
            raise ShapeError(f"{self.function} is not defined for {dtype}")
        return inputs[0].shape, BOOL if function.is_test else dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return FUNCTIONS[self.function].numpy(*inputs)

    @property
    def name(self) -> str:
        return self.function


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType
    rounds: bool = True
    """False lets a 16-bit float keep its working precision, as any intermediate result does."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        for dtype in (inputs[0].dtype, self.dtype):
            if dtype in dtypes.NARROW:
                raise ShapeError(f"arithmetic is not defined for {dtype}")
        return inputs[0].shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        rounded = inputs[0].astype(self.dtype) if self.rounds else inputs[0]
        return rounded.astype(dtypes.working(self.dtype), copy=False)


@dataclass(frozen=True)
class Bitcast(Primitive):
    """The bits of `source` as another type of the same size. Neither is bool."""

    source: DType
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        if self.source.itemsize != self.dtype.itemsize:
            raise ShapeError(f"cannot read the bits of {self.source} as {self.dtype}")
        return inputs[0].shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        bits = inputs[0].astype(self.source, copy=False).view(self.dtype)
        return bits.astype(dtypes.working(self.dtype), copy=False)
