"""The matrices with which a recursive filter takes a block of samples at once. All on the host.

Samples and states are rows. For a block `x` that starts in state `s`, the output is
`x @ response + s @ release`, and the next state is `x @ intake + s @ transition`.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from pumice.core.dtypes import NDArray

_BLOCK = 64  # each sample costs as many multiply-adds, and the scan is as many times shorter
_MOST_GROWTH = 2.0  # over a block, of a filter that still counts as stable
_RINGING = (0.1, 1 - 1e-9)  # what is left of a mode that has not died away yet, but will


@dataclass(frozen=True)
class BlockMatrices:
    response: NDArray
    release: NDArray
    intake: NDArray
    transition: NDArray
    from_delays: NDArray
    """From the state of the transposed direct form II, which is SciPy's `zi`."""

    def powers(self, most: int) -> NDArray:
        """The transitions over 1, 2, 4 and so on blocks, until they are zero."""
        found = [self.transition]
        while len(found) < most and found[-1].any():
            found.append(found[-1] @ found[-1])
        return np.stack(found)


def _ring(a: NDArray, delays: NDArray, length: int) -> tuple[NDArray, NDArray]:
    """With no input, from each row of `delays`: the outputs, and the delays at the end.

    It works in a wider float, where the platform has one: every block would repeat its errors.
    """
    order = len(a) - 1
    line = np.pad(delays.astype(np.result_type(a, np.longdouble)), ((0, 0), (0, length)))
    for t in range(length):
        line[:, t + 1 : t + 1 + order] -= line[:, t, None] * a[1:]
    return line[:, :length].astype(delays.dtype), line[:, length:].astype(delays.dtype)


def _factor(rows: NDArray) -> NDArray:
    """The triangular matrix that gives `rows` from orthonormal ones."""
    return np.asarray(np.linalg.qr(rows.T, mode="r")).T


def _basis(a: NDArray, length: int) -> NDArray:
    """Rows of delays whose outputs are orthonormal, over the time for which the filter rings.

    The delays themselves nearly cancel in a narrow filter. Their transition is then so large that
    rounding it, even to float64, gives another filter.
    """
    plain = np.eye(len(a) - 1, dtype=a.dtype)
    if np.abs(np.roots(a)).max(initial=0) > _MOST_GROWTH ** (1 / length):
        return plain  # the mode that grows would drown the others
    basis: NDArray = np.linalg.inv(_factor(_ring(a, plain, length)[0]))
    step: NDArray = np.linalg.solve(basis.T, _ring(a, basis, length)[1].T).T
    while _RINGING[0] < np.abs(np.linalg.eigvals(step)).max() < _RINGING[1]:
        factor = _factor(np.hstack([plain, step]))  # of the outputs over twice the time
        basis, step = np.linalg.solve(factor, basis), np.linalg.solve(factor, step @ step @ factor)
    return basis


@lru_cache(maxsize=64)
def blocks_of(numerator: tuple[complex, ...], denominator: tuple[complex, ...]) -> BlockMatrices:
    """Both have one length, above 1, and `denominator` begins with 1."""
    b, a = np.array(numerator), np.array(denominator)
    order = len(a) - 1
    length = -(-order // _BLOCK) * _BLOCK
    basis = _basis(a, length)
    release, ends = _ring(a, basis, length)

    kicked = (b[1:] - b[0] * a[1:].astype(np.result_type(a, np.longdouble)))[None]
    outputs, states = [b[0]], []
    for _ in range(length):
        states.append(kicked[0])
        output, kicked = _ring(a, kicked, 1)
        outputs.append(output[0, 0])
    lags = np.arange(length) - np.arange(length)[:, None]
    intake, transition, from_delays = (
        np.linalg.solve(basis.T, delays.T).T
        for delays in (np.array(states[::-1], a.dtype), ends, np.eye(order))
    )
    return BlockMatrices(
        np.triu(np.array(outputs, a.dtype)[lags]), release, intake, transition, from_delays
    )
