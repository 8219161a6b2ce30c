"""Rounds 16-bit floats before their extra precision can decide something.

They are computed in float32, and a device rounds only those that it stores. A comparison, a floor
or a choice of the greatest would otherwise depend on which those are.
"""

from pumice.core import dtypes
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply

_MOST_STEPS = 32  # of wider arithmetic between a 16-bit float and the decision


def _is_rounded(x: Value) -> bool:
    while isinstance(x.primitive, p.View) and len(x.inputs) == 1:
        x = x.inputs[0]
    is_cast = isinstance(x.primitive, p.Cast) and x.primitive.rounds
    return is_cast or isinstance(x.primitive, p.Input | p.Bitcast)


def _passes_on(x: Value) -> bool:
    """Whether each element comes from few. A long sum has an error of its own, and needs range."""
    match x.primitive:
        case p.Reduce(function=function):
            return function in ("maximum", "minimum")
    return isinstance(x.primitive, p.Elementwise | p.Cast | p.View)


def as_stored(x: Value) -> Value:
    """`x` as it is where each 16-bit float that it is, or is widened from, has only its 16 bits."""
    known: dict[Value, Value] = {}

    def visit(value: Value) -> Value:
        if dtypes.is_16_bit_float(value.dtype):
            return value if _is_rounded(value) else apply(p.Cast(value.dtype), value)
        if value not in known and len(known) < _MOST_STEPS:
            known[value] = value
            if dtypes.is_float(value.dtype) and _passes_on(value):
                inputs = tuple(map(visit, value.inputs))
                known[value] = value if inputs == value.inputs else apply(value.primitive, *inputs)
        return known.get(value, value)

    return visit(x)
