"""Factorisations that run on the device, and determinants."""

from functools import partial
from typing import NamedTuple

import numpy as np

from pumice import ops
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record, record_many
from pumice.array.functions.creation import ones_like, positions, zeros_like
from pumice.array.functions.diagonals import eye, tril, triu
from pumice.array.functions.elementwise import real
from pumice.array.functions.manipulation import broadcast_to, matrix_transpose
from pumice.array.functions.searching import take_along_axis
from pumice.array.linalg.checks import flagged, matrices, raise_if_failed
from pumice.array.linalg.lapack import by_lapack
from pumice.core.dtypes import INT32
from pumice.core.errors import InputError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue
from pumice.ops.indexing import scatter
from pumice.ops.linalg import lu as lu_ops
from pumice.ops.linalg import qr as qr_ops
from pumice.ops.linalg.cholesky import cholesky as lower_factor
from pumice.ops.linalg.matrices import diagonal, real_part, reshaped, stacked


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _cholesky(x: AnyValue) -> tuple[AnyValue, Value]:
    factor = lower_factor(stacked(x))
    return flagged(factor, ~(real_part(diagonal(factor)) > 0), x.shape)


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Array:
    """It reads only the lower triangle, or only the `upper` one."""
    x = matrices("cholesky", x, square=True)
    if not x.size:
        return zeros_like(x)
    # The transpose of a Hermitian matrix is its conjugate, and has the conjugate factor.
    factor, failed = record_many(_cholesky, matrix_transpose(x) if upper else x)
    if found := by_lapack("cholesky", partial(np.linalg.cholesky, upper=upper), [factor], x):
        return found[0]
    factor = raise_if_failed(failed, "cholesky: a matrix is not positive definite", factor)
    return matrix_transpose(factor) if upper else factor


def _qr(x: AnyValue, *, complete: bool) -> tuple[AnyValue, AnyValue]:
    batch, steps = x.shape[:-2], min(x.shape[-2:])
    q, r = qr_ops.qr(stacked(x), steps, x.shape[-2] if complete else steps)
    return reshaped(q, batch + q.shape[1:]), reshaped(r, batch + r.shape[1:])


def qr(a: ArrayLike, mode: str = "reduced") -> QRResult | Array:
    """`mode` is "reduced", "complete", or "r" for R alone."""
    a = matrices("qr", a)
    if mode not in ("reduced", "complete", "r"):
        raise InputError(f"qr: mode is 'reduced', 'complete' or 'r', not {mode!r}")
    if a.size:
        both = record_many(_qr, a, complete=mode == "complete")
        lapack = partial(np.linalg.qr, mode="complete" if mode == "complete" else "reduced")
        q, r = by_lapack("qr", lapack, both, a) or both
    else:
        *batch, height, width = a.shape
        inner = height if mode == "complete" else min(height, width)
        identity = eye(height, inner, dtype=a.dtype, device=a.device)
        q = astype(broadcast_to(identity, (*batch, height, inner)), a.dtype)
        r = zeros_like(a, shape=(*batch, inner, width))
    return r if mode == "r" else QRResult(q, r)


def _lu(x: AnyValue) -> tuple[AnyValue, Value]:
    """The packed factors, and the row of `L @ U` that each row of `x` is."""
    packed, order, _ = lu_ops.lu(stacked(x), min(x.shape[-2:]))
    batch, height, _ = order.shape
    targets = [ops.positions(batch, 0, 2), ops.reshape(order, (batch, height))]
    places = scatter(ops.full((batch, height), 0, INT32), targets, ops.arange(height))
    return reshaped(packed, x.shape), ops.reshape(places, x.shape[:-1])


def lu(a: ArrayLike, permute_l: bool = False, *, p_indices: bool = False) -> tuple[Array, ...]:
    """P, L and U with `a = P @ L @ U`, as `scipy.linalg.lu`. A singular matrix has them too.

    With `permute_l` it gives `P @ L` and U. With `p_indices`, P is such that `a = L[P] @ U`.
    """
    a = matrices("lu", a)
    height, steps = a.shape[-2], min(a.shape[-2:])
    rows = positions(height, INT32, a.device)
    packed, places = (
        record_many(_lu, a) if a.size else (a, rows + zeros_like(rows, shape=a.shape[:-1]))
    )
    lower = tril(packed[..., :steps], -1) + eye(height, steps, dtype=a.dtype, device=a.device)
    upper = triu(packed[..., :steps, :])
    if permute_l:
        return take_along_axis(lower, places[..., None], axis=-2), upper
    return places if p_indices else astype(places[..., None] == rows, real(a).dtype), lower, upper


def det(a: ArrayLike) -> Array:
    a = matrices("det", a, square=True)
    if not a.size:
        return ones_like(a, shape=a.shape[:-2])
    recorded = [record(lu_ops.determinant, a, name="det")]
    return (by_lapack("det", np.linalg.det, recorded, a) or recorded)[0]


def slogdet(a: ArrayLike) -> SlogdetResult:
    a = matrices("slogdet", a, square=True)
    if not a.size:
        return SlogdetResult(det(a), zeros_like(real(a), shape=a.shape[:-2]))
    both = record_many(lu_ops.log_determinant, a, name="slogdet")
    return SlogdetResult(*(by_lapack("slogdet", np.linalg.slogdet, both, a) or both))
