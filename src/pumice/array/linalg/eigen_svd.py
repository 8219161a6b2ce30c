"""Eigenvalues, singular values and what rests on them. NumPy's LAPACK finds them on the host."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice.array.core.conversion import ArrayLike, from_host_work
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import COMPLEX64, result_type
from pumice.array.core.ndarray import Array
from pumice.array.lazy.tape import common_device
from pumice.array.linalg.checks import floats, matrices
from pumice.core.dtypes import NDArray
from pumice.core.errors import ArgumentError, InputError, LinAlgError, TracingError


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def on_host(name: str, function: Callable[..., Any], x: Array, *others: Any) -> list[Array]:
    """The results of `function` on NumPy's copies of the arguments, where those came from."""
    device = x.device
    for other in others:
        device = common_device(name, device, other.device) if isinstance(other, Array) else device
    try:
        given = [np.asarray(y) if isinstance(y, Array) else y for y in (x, *others)]
    except TracingError:
        message = f"{name} runs on the host, so `jit`, `loop`, `cond` and `grad` cannot record it"
        raise TracingError(message) from None
    try:
        results = function(*given)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{name}: {error}") from None
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    except TypeError as error:
        raise ArgumentError(f"{name}: {error}") from None
    reason = f"{name} ran in LAPACK on the host"
    listed = results if isinstance(results, tuple) else [results]
    return [from_host_work(np.asarray(result), device, reason) for result in listed]


def _complex(x: NDArray) -> NDArray:
    return x.astype(result_type(x, COMPLEX64), copy=False)


def eig(a: ArrayLike) -> EigResult:
    """The results are complex even where all eigenvalues are real."""
    a = matrices("eig", a, square=True)
    return EigResult(*on_host("eig", lambda x: tuple(map(_complex, np.linalg.eig(x))), a))


def eigvals(a: ArrayLike) -> Array:
    """They are complex even where all are real."""
    a = matrices("eigvals", a, square=True)
    return on_host("eigvals", lambda x: _complex(np.linalg.eigvals(x)), a)[0]


def eigh(a: ArrayLike, UPLO: str = "L") -> EigResult:
    return EigResult(*on_host("eigh", np.linalg.eigh, matrices("eigh", a, square=True), UPLO))


def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Array:
    return on_host("eigvalsh", np.linalg.eigvalsh, matrices("eigvalsh", a, square=True), UPLO)[0]


def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Array:
    a = matrices("svd", a, square=hermitian)
    results = on_host("svd", np.linalg.svd, a, full_matrices, compute_uv, hermitian)
    return SVDResult(*results) if compute_uv else results[0]


def singular_values(name: str, x: ArrayLike) -> Array:
    return on_host(name, np.linalg.svdvals, matrices(name, x))[0]


def svdvals(x: ArrayLike, /) -> Array:
    return singular_values("svdvals", x)


def pinv(a: ArrayLike, rcond: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Array:
    """`rcond` is NumPy's name for `rtol`, whose default is the standard's: `max(M, N) * eps`."""
    if rcond is not None and rtol is not None:
        raise InputError("pinv: `rcond` and `rtol` are the same; give one")

    def compute(x: NDArray, cut: Any) -> Any:
        return np.linalg.pinv(x, hermitian=hermitian, rtol=cut)

    a = matrices("pinv", a, square=hermitian)
    return on_host("pinv", compute, a, rcond if rtol is None else rtol)[0]


def matrix_rank(
    A: ArrayLike, tol: Any = None, hermitian: bool = False, *, rtol: Any = None
) -> Array:
    """`tol` is absolute, and `rtol` relative to the largest singular value."""

    def compute(a: NDArray, absolute: Any, relative: Any) -> Any:
        if not a.size:
            return np.zeros(a.shape[:-2], np.int64)
        return np.asarray(np.linalg.matrix_rank(a, absolute, hermitian, rtol=relative), np.int64)

    return on_host("matrix_rank", compute, floats("matrix_rank", A), tol, rtol)[0]


@keeps_float64
def lstsq(a: ArrayLike, b: ArrayLike, rcond: Any = None) -> tuple[Array, ...]:
    """The solution, the sums of squared residuals, the rank and the singular values."""
    a, b = matrices("lstsq", a), floats("lstsq", b)
    return tuple(on_host("lstsq", np.linalg.lstsq, a, b, rcond))
