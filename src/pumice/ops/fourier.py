"""Fourier transforms. A complex tensor has a last axis of two: real part, imaginary part."""

from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant, reshape


def conjugate(x: Value) -> Value:
    return x * constant([1, -1], x.dtype)


def fft(x: Value, *, inverse: bool = False) -> Value:
    """Along the last axis but one. Each length is compiled for itself."""
    if x.ndim < 2 or x.shape[-1] != 2:
        raise ShapeError(f"a tensor of shape {describe(x.shape)} does not hold complex numbers")
    length = int(x.shape[-2])
    if length < 2:
        return x
    if inverse:
        return conjugate(fft(conjugate(x))) / length
    return apply(p.Fourier(), reshape(x, (*x.shape[:-2], length, 2)))
