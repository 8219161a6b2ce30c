"""The elementary functions of complex tensors, each with its derivative."""

import math
from collections.abc import Callable
from functools import partial

from pumice.ops.arithmetic import absolute, chain, where
from pumice.ops.complex.elementary import COMPLEX_FUNCTIONS
from pumice.ops.complex.tensor import Complex, by_parts
from pumice.ops.complex.vjps import closed_form, summed_to

Function = Callable[..., Complex]


def _chain(z: Complex, w: Complex) -> Complex:
    """Their product, which is 0 if either is."""
    (a, b), (c, d) = z.parts, w.parts
    return Complex(chain(a, c) - chain(b, d), chain(a, d) + chain(b, c))


def _call(name: str, *operands: Complex) -> Complex:
    return HOLOMORPHIC[name](*operands)


_exp, _log, _power, _reciprocal, _sqrt = (
    partial(_call, name) for name in ("exp", "log", "power", "reciprocal", "sqrt")
)


def _arcsine_derivative(z: Complex) -> Complex:
    """With two roots, the sign of a zero picks the side of a cut as it does in the function."""
    return _reciprocal(_sqrt(-z + 1) * _sqrt(z + 1))


def _turned(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _tanh_derivative_vjp(g: Complex, derivative: Complex, z: Complex, y: Complex) -> list[Complex]:
    return [_chain(g, (derivative * y * -2).conj())]


@closed_form(_tanh_derivative_vjp)
def _tanh_derivative(z: Complex, y: Complex) -> Complex:
    """`y` is `tanh(z)`. It rounds to 1 or -1 in the tails, where `1 - y * y` would be 0."""
    small = _exp(by_parts(partial(where, z.real < 0), z, -z) * 2)
    root = _reciprocal(small + 1)
    far, near = small * root * root * 4, (-y + 1) * (y + 1)
    return by_parts(partial(where, absolute(z.real) > 1), far, near)


_DERIVATIVES: dict[str, tuple[Function, ...]] = {
    "divide": (lambda y, z, w: _reciprocal(w), lambda y, z, w: -_chain(y, _reciprocal(w))),
    "reciprocal": (lambda y, z: -(y * y),),
    "power": (lambda y, z, w: _chain(w, _power(z, w - 1)), lambda y, z, w: _chain(y, _log(z))),
    "sqrt": (lambda y, z: _reciprocal(y) * 0.5,),
    "exp": (lambda y, z: y,),
    "exp2": (lambda y, z: y * math.log(2),),
    "expm1": (lambda y, z: _exp(z),),
    "log": (lambda y, z: _reciprocal(z),),
    "log1p": (lambda y, z: _reciprocal(z + 1),),
    "log2": (lambda y, z: _reciprocal(z) * (1 / math.log(2)),),
    "log10": (lambda y, z: _reciprocal(z) * (1 / math.log(10)),),
    "sin": (lambda y, z: _call("cos", z),),
    "cos": (lambda y, z: -_call("sin", z),),
    "tan": (lambda y, z: _tanh_derivative(_turned(z), _turned(y)),),
    "asin": (lambda y, z: _arcsine_derivative(z),),
    "acos": (lambda y, z: -_arcsine_derivative(z),),
    "atan": (lambda y, z: _reciprocal(-_turned(z) + 1) * _reciprocal(_turned(z) + 1),),
    "sinh": (lambda y, z: _call("cosh", z),),
    "cosh": (lambda y, z: _call("sinh", z),),
    "tanh": (lambda y, z: _tanh_derivative(z, y),),
    "asinh": (lambda y, z: _arcsine_derivative(_turned(z)),),
    "acosh": (lambda y, z: _reciprocal(_sqrt(z - 1) * _sqrt(z + 1)),),
    "atanh": (lambda y, z: _reciprocal(-z + 1) * _reciprocal(z + 1),),
}
"""For each operand, from the result and the operands."""


def _vjp(name: str, g: Complex, y: Complex, *operands: Complex) -> list[Complex]:
    gradients = (_chain(g, derivative(y, *operands).conj()) for derivative in _DERIVATIVES[name])
    return [summed_to(one, z.shape) for one, z in zip(gradients, operands, strict=True)]


HOLOMORPHIC: dict[str, Function] = {
    name: closed_form(partial(_vjp, name))(COMPLEX_FUNCTIONS[name]) for name in _DERIVATIVES
}
