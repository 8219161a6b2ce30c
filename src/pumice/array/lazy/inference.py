"""What an operation gives and costs, found by building its graph over tracers."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

from pumice.array.lazy.tape import Dims, TapeOp
from pumice.core import sizes
from pumice.core.dtypes import DType
from pumice.core.errors import Error
from pumice.graph import primitives as p
from pumice.graph.loops import Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value, apply, is_plain_view
from pumice.ops.complex.tensor import AnyValue, Complex, part_dtype

_QUICK = {
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "maximum", "minimum"),
    *("floor", "ceil", "trunc", "round", "sqrt", "copysign", "shift_left", "shift_right"),
    *("isnan", "equal", "less", "less_equal", "and", "or", "xor", "not", "chain"),
}
# NumPy's time for an element, in additions.
_SLOW, _INDEXED, _DRAWN, _SORTED, _MULTIPLY_ADD = 5, 10, 100, 10, 1 / 16
_INTERPRETED = 10_000  # for a group of a user's kernel
_LIGHT = p.View | p.Elementwise | p.Cast | p.Bitcast | p.Iota | p.Sizes | p.Input | p.Random


class Inference(NamedTuple):
    results: tuple[tuple[Dims, DType], ...]
    work: float
    is_light: bool


@lru_cache(maxsize=8192)
def infer(op: TapeOp, inputs: tuple[tuple[Dims, DType], ...], numbers: Dims) -> Inference:
    try:
        built = op.build([_stand_in(i, *typed) for i, typed in enumerate(inputs)], numbers)
    except Error as error:
        message = str(error).removeprefix(op.name).removeprefix(":").lstrip()
        raise type(error)(f"{op.name}: {message}") from None
    tensors: Sequence[AnyValue] = built if isinstance(built, tuple) else [built]
    graph = nodes([v for x in tensors for v in (x.parts if isinstance(x, Complex) else [x])])
    return Inference(
        tuple((cast(Dims, x.shape), x.dtype) for x in tensors),
        sum(map(_work, graph)),
        all(value.folds or isinstance(value.primitive, _LIGHT) for value in graph),
    )


def _stand_in(position: int, shape: Dims, dtype: DType) -> AnyValue:
    if dtype.kind == "c":
        return Complex.of(apply(p.Input(position, (*shape, 2), part_dtype(dtype))))
    return apply(p.Input(position, shape, dtype))


def _work(value: Value) -> float:
    if value.folds or is_plain_view(value) or isinstance(value.primitive, p.Input):
        return 0
    count = int(sizes.product(value.shape))
    match value.primitive:
        case p.Elementwise(function) if function not in _QUICK:
            return count * _SLOW
        case p.Random():
            return count * _DRAWN
        case p.Gather() | p.Scatter() | p.Scan():
            return count * _INDEXED
        case p.Reduce():
            return 2 * int(sizes.product(value.inputs[0].shape))
        case p.Matmul():
            return count * (1 + int(value.inputs[0].shape[-1]) * _MULTIPLY_ADD)
        case p.Sort(axis):
            return count * _SORTED * math.log2(value.shape[axis])
        case p.Fourier():
            return count * math.log2(value.shape[-2])
        case p.Launch(_, groups):
            return _INTERPRETED * (1000 + int(sizes.product(groups)))
        case Repeat(turns, _, results):
            return int(turns) * sum(map(_work, nodes(results)))
    return count
