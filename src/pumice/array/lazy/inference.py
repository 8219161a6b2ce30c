"""What an operation gives and costs, found by building its graph over tracers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

from pumice.array.lazy.floats import concrete
from pumice.array.lazy.sizes import open_tape, symbolic
from pumice.array.lazy.tape import Dims, TapeOp
from pumice.core import sizes
from pumice.core.dtypes import DType
from pumice.core.errors import Error
from pumice.core.sizes import Size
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
_SLOW, _INDEXED, _DRAWN, _SORTED = 5, 10, 100, 10
_MULTIPLY_ADDS = 16  # in the time of one addition
_INTERPRETED = 10_000  # for a group of a user's kernel
_LIGHT = p.View | p.Elementwise | p.Cast | p.Bitcast | p.Iota | p.Sizes | p.Input | p.Random


class Inference(NamedTuple):
    results: tuple[tuple[Dims, DType], ...]
    work: int
    is_light: bool


def infer(op: TapeOp, inputs: tuple[tuple[Dims, DType], ...], numbers: Dims) -> Inference:
    if (tape := open_tape()) is None:
        return inferred(op, inputs, numbers)
    inputs = tuple([(tuple(map(symbolic, shape)), dtype) for shape, dtype in inputs])
    results, work, is_light = inferred(op, inputs, tuple(map(symbolic, numbers)))
    results = tuple([(tuple(map(tape.traced, shape)), dtype) for shape, dtype in results])
    return Inference(results, tape.traced(work), is_light)


@lru_cache(maxsize=8192)
def inferred(op: TapeOp, inputs: tuple[tuple[Dims, DType], ...], numbers: Dims) -> Inference:
    inputs, numbers = concrete((inputs, numbers))
    try:
        built = op.build([_stand_in(i, *typed) for i, typed in enumerate(inputs)], numbers)
    except Error as error:
        message = str(error).removeprefix(op.name).removeprefix(":").lstrip()
        raise type(error)(f"{op.name}: {message}") from None
    tensors: Sequence[AnyValue] = built if isinstance(built, tuple) else [built]
    graph = nodes([v for x in tensors for v in (x.parts if isinstance(x, Complex) else [x])])
    return Inference(
        tuple((cast(Dims, x.shape), x.dtype) for x in tensors),
        cast(int, sum(map(_work, graph))),
        all(value.folds or isinstance(value.primitive, _LIGHT) for value in graph),
    )


def _stand_in(position: int, shape: Dims, dtype: DType) -> AnyValue:
    if dtype.kind == "c":
        return Complex.of(apply(p.Input(position, (*shape, 2), part_dtype(dtype))))
    return apply(p.Input(position, shape, dtype))


def _work(value: Value) -> Size:
    if value.folds or is_plain_view(value) or isinstance(value.primitive, p.Input):
        return 0
    count = sizes.product(value.shape)
    match value.primitive:
        case p.Elementwise(function) if function not in _QUICK:
            return count * _SLOW
        case p.Random():
            return count * _DRAWN
        case p.Gather() | p.Scatter() | p.Scan():
            return count * _INDEXED
        case p.Reduce():
            return 2 * sizes.product(value.inputs[0].shape)
        case p.Matmul():
            return count * (1 + value.inputs[0].shape[-1] // _MULTIPLY_ADDS)
        case p.Sort(axis):
            return count * _SORTED * sizes.current(value.shape[axis]).bit_length()
        case p.Fourier():
            return count * sizes.current(value.shape[-2]).bit_length()
        case p.Launch(_, groups):
            return _INTERPRETED * (1000 + sizes.product(groups))
        case Repeat(turns, _, results):
            return turns * sum(map(_work, nodes(results)))
    return count
