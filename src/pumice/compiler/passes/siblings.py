"""Merges the matmuls of one tensor with several weights, such as a query's, a key's and a value's.

One wide matmul fills the device better. Each sibling brings along the shift and the scale of its
columns. One that more would fuse into stays apart, since a slice ends an epilogue.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pumice import ops
from pumice.compiler.lower.nodes import base, is_matmul
from pumice.core import dtypes, sizes
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, constant, keeps_order, originating, reshape

_ALIGNMENT = 8
_MOST_SIBLINGS = 8
_NEUTRAL = {"add": -0.0, "multiply": 1.0}  # in the order in which they may follow a matmul

Users = Mapping[Value, Sequence[Value | None]]


@dataclass(frozen=True)
class _Sibling:
    matmul: Value
    terms: Mapping[str, Value]
    """For each of its functions, a constant for each column."""
    end: Value

    @property
    def columns(self) -> int:
        return int(self.matmul.shape[1])


def merge_siblings(outputs: Sequence[Value], *, narrows: bool) -> Sequence[Value]:
    """`narrows` says that float32 operands are stored as float16, which one must not do to all."""
    users: dict[Value, list[Value | None]] = defaultdict(list)
    for output in outputs:
        users[base(output)].append(None)
    for value in (order := nodes(outputs)):
        for operand in () if keeps_order(value) else value.inputs:
            users[base(operand)].append(value)
    families: dict[Value, list[_Sibling]] = defaultdict(list)
    for value in order:
        may_merge = _has_weights(value) and not (narrows and value.dtype == dtypes.FLOAT32)
        if may_merge and (sibling := _sibling(value, users)):
            families[value.inputs[0]].append(sibling)
    ends = {
        sibling.end: (family, number)
        for family in families.values()
        for number, sibling in enumerate(family)
        if 1 < len(family) <= _MOST_SIBLINGS
    }
    sources: dict[Value, Value] = {}

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if isinstance(value.primitive, p.Matmul):
            sources[value] = inputs[0]
        if value not in ends:
            return None
        family, number = ends[value]
        whole = _merged(sources[family[number].matmul], family)
        start = sum(sibling.columns for sibling in family[:number])
        return reshape(ops.slice_axis(whole, 1, start, start + family[number].columns), value.shape)

    return rewrite(outputs, rule) if ends else outputs


def _has_weights(value: Value) -> bool:
    if not isinstance(value.primitive, p.Matmul) or value.ndim != 2 or value.folds:
        return False
    weights = value.inputs[1]
    return weights.folds and dtypes.is_float(value.dtype) and weights.shape[1] % _ALIGNMENT == 0


def _sibling(matmul: Value, users: Users) -> _Sibling | None:
    terms, end = {}, matmul
    for function in _NEUTRAL:
        match users[end]:
            case [Value(primitive=p.Elementwise(name)) as user] if name == function:
                other = user.inputs[base(user.inputs[0]) is end]
                if (term := _by_column(other, int(matmul.shape[1]))) is not None:
                    terms[function], end = term, user
    is_last = all(x and (isinstance(x.primitive, p.View) or is_matmul(x)) for x in users[end])
    return _Sibling(matmul, terms, end) if is_last else None


def _by_column(operand: Value, columns: int) -> Value | None:
    source = operand.inputs[0] if isinstance(operand.primitive, p.Broadcast) else operand
    if not source.folds:
        return None
    if sizes.fixed_count(source.shape) == 1:
        return ops.broadcast_to(reshape(source, (1,)), (columns,))
    is_row = sizes.fixed_count(source.shape) == source.shape[-1] == columns
    return reshape(source, (columns,)) if is_row else None


def _merged(x: Value, family: Sequence[_Sibling]) -> Value:
    with originating(family[0].matmul.origin):
        weights = apply(p.Concat(1), *(sibling.matmul.inputs[1] for sibling in family))
        whole = apply(p.Matmul(), x, weights)
        for function, neutral in _NEUTRAL.items():
            if any(function in sibling.terms for sibling in family):
                parts = (
                    sibling.terms.get(function) or constant([neutral] * sibling.columns, x.dtype)
                    for sibling in family
                )
                whole = ops.elementwise(function, whole, apply(p.Concat(0), *parts))
    return whole
