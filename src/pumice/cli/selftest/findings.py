"""Compares what a device computed with what NumPy did."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray

_STRAY = 50  # one element that is this many limits off is wrong, though a large norm hides it


@dataclass(frozen=True)
class Finding:
    subject: str
    passed: bool
    detail: str
    rate: float | None = None
    """What it measured, if anything: bytes or floating-point operations a second."""


def exact(subject: str, result: Any, expected: Any) -> Finding:
    """NaN must be in the same places, and zeros have the same signs."""
    found, expected = _pair(result, expected)
    return _finding(subject, found, expected, ~_identical(found, expected), "must be exact")


def close(subject: str, result: Any, expected: Any, limit: float) -> Finding:
    """By the relative L2 error of the finite elements. The others must be the same."""
    found, expected = _pair(result, expected)
    finite = np.isfinite(expected)
    errors, sizes = (np.where(finite, abs(x), 0) for x in (found - expected, expected))
    norm = np.linalg.norm(sizes) or 1
    error = float(np.linalg.norm(errors) / norm)
    near = errors <= _STRAY * limit * np.maximum(sizes, norm / np.sqrt(sizes.size))
    wrong = ~np.where(finite, near, _identical(found, expected))
    measure = f"relative error {error:.1e}, limit {limit:.0e}"
    return _finding(subject, found, expected, wrong, measure, error <= limit)


def within_ulp(
    subject: str, result: Any, expected: NDArray, limit: float, *operands: NDArray, floor: Any = 0
) -> Finding:
    """An ulp is at least that of `floor`. A subnormal result may be flushed to zero."""
    found, expected = _pair(result, expected)
    rounded, least = expected.astype(result.dtype), np.finfo(result.dtype).smallest_normal
    is_special = ~np.isfinite(rounded) | (expected == 0)
    is_flushed = (found == 0) & (abs(expected) < least)
    ulp = np.spacing(np.maximum(abs(rounded), floor).astype(result.dtype))
    errors = np.where(is_special | is_flushed, 0, abs(found - expected) / ulp)
    wrong = np.where(is_special, ~_identical(found, rounded), ~(errors <= limit))
    measure = f"worst error {errors.max():.3g} ulp, limit {limit}"
    return _finding(subject, found, expected, wrong, measure, operands=operands)


def _pair(result: Any, expected: Any) -> tuple[NDArray, NDArray]:
    found, expected = np.asarray(result), np.asarray(expected)
    if found.shape != expected.shape:
        raise ValueError(f"a result has shape {found.shape}, and NumPy's has {expected.shape}")
    if expected.dtype.kind in "biu":
        return found, expected
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    return found.astype(wide), expected.astype(wide)


def _identical(a: NDArray, b: NDArray) -> NDArray:
    if b.dtype.kind != "f":
        return np.asarray(a == b)
    return np.asarray((a == b) & (np.signbit(a) == np.signbit(b)) | np.isnan(a) & np.isnan(b))


def _finding(
    subject: str,
    found: NDArray,
    expected: NDArray,
    wrong: NDArray,
    measure: str,
    is_within: bool = True,
    operands: tuple[NDArray, ...] = (),
) -> Finding:
    if not wrong.any():
        return Finding(subject, is_within, measure)
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    where = ", ".join(str(x[first]) for x in operands) or [int(index) for index in first]
    example = f"at {where}: {found[first]} for {expected[first]}"
    count = f"{wrong.sum()} of {wrong.size} are wrong"
    return Finding(subject, False, f"{measure}; {count}, the first {example}")
