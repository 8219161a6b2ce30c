"""The vjps of the elementwise functions."""

import math
from collections.abc import Callable

from pumice.graph.custom_vjp import Values, with_gradient, with_vjp
from pumice.graph.value import Operand, Value, elementwise
from pumice.ops.arithmetic import chain, equal, exp, log, reciprocal, sign, sqrt, where
from pumice.ops.nn.activation import sigmoid, sigmoid_derivative

Vjp = Callable[..., Value]
"""From the result's gradient, the result and the operands: the gradient of one operand."""

LOGARITHMS = {"log": 1, "log2": 1 / math.log(2), "log10": 1 / math.log(10)}
"""Each as a multiple of the natural one."""

_SHIFTS = 12  # from there on, the series below is right to float64
_BERNOULLI = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # B(2n) / 2n


def _digamma(x: Value) -> Value:
    positive = where(x < 0.5, 1 - x, x)
    far = positive + _SHIFTS
    step, series = 1 / (far * far), 0 * far
    for coefficient in reversed(_BERNOULLI):
        series = (series + coefficient) * step
    total = log(far) - 0.5 / far - series
    for shift in range(_SHIFTS):
        total -= 1 / (positive + shift)
    turn = math.pi * (x - elementwise("round", x))
    return where(x < 0.5, total - math.pi / elementwise("tan", turn), total)


def _times(*derivatives: Callable[..., Value]) -> tuple[Vjp | None, ...]:
    """Each derivative is a function of the result and the operands."""
    return tuple(
        lambda g, *values, derivative=derivative: chain(g, derivative(*values))
        for derivative in derivatives
    )


def _same(g: Value, *_: Value) -> Value:
    return g


def _if_greater(g: Value, a: Value, b: Value) -> Value:
    """Equal operands get half each."""
    return where(a < b, 0, where(equal(a, b), 0.5 * g, g))


def _over_squares(numerator: Value, a: Value, b: Operand) -> Value:
    length = elementwise("hypot", a, b)
    return chain(chain(numerator, 1 / length), 1 / length)


def _bell(x: Value) -> Value:
    return 2 / math.sqrt(math.pi) * exp(-(x * x))


def _one_less_square(x: Value) -> Value:
    """The derivatives of the two factors would cancel near 0."""
    return with_gradient((1 - x) * (1 + x), lambda g, _, x: chain(g, -2 * x), x)


def _arctangent_derivative(x: Value) -> Value:
    """The quotient rule has a factor of x⁻⁴, which underflows long before x⁻³ does."""
    return with_gradient(1 / (1 + x * x), lambda g, y, x: chain(g, -2 * chain(x, y) * y), x)


def _cosine(a: Value, b: Value, length: Value) -> Value:
    """`a / length`, where that is `hypot(a, b)`. The quotient rule cancels for a small b."""

    def rule(g: Values, y: Values, operands: Values) -> Values:
        a, b, length = operands
        sine = _cosine(b, a, length)
        turn = chain(g[0], chain(sine, 1 / length))
        return [chain(turn, sine), -chain(turn, y[0])]

    return with_vjp([chain(a, 1 / length)], [a, b, length], rule)[0]


def _unless_infinite(x: Value, weight: Value) -> Value:
    return where(equal(x, -math.inf), 0, where(equal(x, math.inf), 1, weight))


def share(x: Value, total: Value) -> Value:
    """The derivative of a log-sum-exp."""
    return _unless_infinite(x, exp(x - total))


def _if_picked(position: int) -> Vjp:
    return lambda g, y, *operands: where(elementwise("equal", operands[position], y), g, 0)


VJPS: dict[str, tuple[Vjp | None, ...]] = {
    "add": (_same, _same),
    "subtract": (_same, lambda g, *_: -g),
    "negative": (lambda g, *_: -g,),
    "multiply": _times(lambda y, a, b: b, lambda y, a, b: a),
    "chain": _times(lambda y, a, b: b, lambda y, a, b: a),
    "divide": _times(lambda y, a, b: reciprocal(b), lambda y, a, b: -chain(y, 1 / b)),
    "saturate": tuple(map(_if_picked, range(3))),
    "absolute": _times(lambda y, x: sign(x)),
    "maximum": (lambda g, y, a, b: _if_greater(g, a, b), lambda g, y, a, b: _if_greater(g, b, a)),
    "minimum": (lambda g, y, a, b: _if_greater(g, b, a), lambda g, y, a, b: _if_greater(g, a, b)),
    "power": _times(
        lambda y, a, b: chain(b, elementwise("power", a, b - 1)), lambda y, a, b: chain(y, log(a))
    ),
    "sqrt": _times(lambda y, x: 0.5 / y),
    "cbrt": _times(lambda y, x: 1 / (3 * y * y)),
    "hypot": _times(lambda y, a, b: _cosine(a, b, y), lambda y, a, b: _cosine(b, a, y)),
    "exp": _times(lambda y, x: y),
    "exp2": _times(lambda y, x: y * math.log(2)),
    "expm1": _times(lambda y, x: exp(x)),
    "log": _times(lambda y, x: reciprocal(x)),
    "log2": _times(lambda y, x: reciprocal(x) * LOGARITHMS["log2"]),
    "log10": _times(lambda y, x: reciprocal(x) * LOGARITHMS["log10"]),
    "log1p": _times(lambda y, x: reciprocal(1 + x)),
    "logaddexp": _times(
        lambda y, a, b: _unless_infinite(a, sigmoid(a - b)),
        lambda y, a, b: _unless_infinite(b, sigmoid(b - a)),
    ),
    "sin": _times(lambda y, x: elementwise("cos", x)),
    "cos": _times(lambda y, x: -elementwise("sin", x)),
    "tan": _times(lambda y, x: 1 + y * y),
    "asin": _times(lambda y, x: 1 / sqrt(_one_less_square(x))),
    "acos": _times(lambda y, x: -1 / sqrt(_one_less_square(x))),
    "atan": _times(lambda y, x: _arctangent_derivative(x)),
    "atan2": _times(
        lambda y, a, b: _over_squares(b, a, b), lambda y, a, b: _over_squares(-a, a, b)
    ),
    "sinh": _times(lambda y, x: elementwise("cosh", x)),
    "cosh": _times(lambda y, x: elementwise("sinh", x)),
    "tanh": _times(lambda y, x: 4 * sigmoid_derivative(2 * x)),
    "asinh": _times(lambda y, x: 1 / elementwise("hypot", x, 1)),
    "acosh": _times(lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1))),
    "atanh": _times(lambda y, x: 1 / _one_less_square(x)),
    "erf": _times(lambda y, x: _bell(x)),
    "erfc": _times(lambda y, x: -_bell(x)),
    "normal_cdf": _times(lambda y, x: exp(-0.5 * (x * x)) * (2 * math.pi) ** -0.5),
    "gamma": _times(lambda y, x: y * _digamma(x)),
    "lgamma": _times(lambda y, x: _digamma(x)),
    "copysign": (*_times(lambda y, a, b: sign(a) * sign(y)), None),
    "nextafter": (_same, None),
    "fmod": (_same, *_times(lambda y, a, b: elementwise("round", (y - a) / b))),
    "where": (None, lambda g, y, c, *_: where(c, g, 0), lambda g, y, c, *_: where(c, 0, g)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), (None,)),
}
"""For each function that gives floats, and each operand. None where the derivative is 0."""
