"""The elementary functions, rounding, and integers of each width."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import pumice.array as xp
from pumice.cli.selftest.checks.common import Check, Findings, for_dtype, integers, put
from pumice.cli.selftest.findings import exact, within_ulp
from pumice.core.dtypes import NDArray

_SPECIAL = (0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, 100.0, -100.0, np.inf, -np.inf, np.nan)
_SAMPLES = 500  # from each part of the range
_MOST_ULP = 4
_NUMPY_ULP, _PYTHON_ULP = 4, 16  # what the references themselves may be off, in float64
_FAMILIES = {
    "roots": ("divide", "sqrt", "cbrt", "hypot", "power"),
    "exponentials": ("exp", "exp2", "expm1", "sinh", "cosh", "tanh"),
    "logarithms": ("log", "log2", "log10", "log1p", "asinh", "acosh", "atanh"),
    "trigonometry": ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
}
_AT_POLES: dict[str, Callable[[float], float]] = {
    "gamma": lambda x: math.copysign(math.inf, x) if x == 0 else math.nan,
    "lgamma": lambda x: math.inf,
}


def _arguments(dtype: str, count: int) -> list[NDArray]:
    """Every combination of the special numbers, then normal ones of all magnitudes."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)

    def drawn() -> NDArray:
        octaves = np.exp2(random.uniform(limits.minexp, limits.maxexp - 1, _SAMPLES))
        sizes = np.concat([octaves, *(random.uniform(0, end, _SAMPLES) for end in (1, 4, 30))])
        return np.asarray(random.permutation(np.concat([sizes, -sizes])))

    specials = zip(*itertools.product(_SPECIAL, repeat=count), strict=True)
    return [np.concat([special, drawn()]).astype(dtype) for special in specials]


def elementary(names: tuple[str, ...], device: str, dtype: str) -> Findings:
    limit = _MOST_ULP + _NUMPY_ULP * (dtype == "float64")
    for name in names:
        operands = _arguments(dtype, (function := getattr(np, name)).nin)
        result = function(*(put(device, x, dtype) for x in operands))
        expected = function(*(x.astype(np.float64) for x in operands))
        yield within_ulp(name, result, expected, limit, *operands)


def special(device: str, dtype: str) -> Findings:
    """NumPy lacks these, so Python's are the reference."""
    (x,), limit = _arguments(dtype, 1), _MOST_ULP + _PYTHON_ULP * (dtype == "float64")
    for name in ("erf", "erfc", "gamma", "lgamma"):
        result = getattr(xp, name)(put(device, x, dtype))
        expected = np.array([_pythons(name, float(number)) for number in x])
        floor = int(name == "lgamma")  # it passes through 0 as a difference
        yield within_ulp(name, result, expected, limit, x, floor=floor)


def _pythons(name: str, x: float) -> float:
    try:
        return float(getattr(math, name)(x))
    except ValueError:
        return _AT_POLES[name](x)
    except OverflowError:
        return math.inf


def rounding(device: str, dtype: str) -> Findings:
    (x,) = _arguments(dtype, 1)
    x = np.concat([x, np.arange(-4.5, 5, dtype=dtype)])

    def rounded(y: Any) -> Any:
        return np.stack([np.floor(y), np.ceil(y), np.trunc(y), np.rint(y)])

    yield exact("floor, ceil, trunc and rint", rounded(put(device, x, dtype)), rounded(x))


def narrowing(device: str, dtype: str) -> Findings:
    """Some drivers truncate, where they should round to the nearest even number."""
    (x,) = _arguments("float32", 1)
    ties = 1 + np.arange(64, dtype=np.float32) / 2048
    x = np.concat([x[~(abs(x) < 1e-4) | (x == 0)], ties])  # subnormal results may be flushed
    yield exact("from float32", put(device, x).astype(dtype), x.astype(dtype))


def arithmetic(device: str, dtype: str) -> Findings:
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, limits.max // 2, 0, 1, 7], dtype)
    edges = np.concat([edges, -edges])
    shifts = (integers(1021) % limits.bits).astype(dtype)
    a = np.concat([edges.repeat(len(edges)), integers(1021, dtype=dtype)])
    b = np.concat([np.tile(edges, len(edges)), integers(1021, dtype=dtype, seed=1) >> shifts])

    def computed(x: Any, y: Any) -> Any:
        count = y & (limits.bits - 1)
        wrapping = [x + y, x - y, x * y, x << count, x >> count]
        return np.stack([*wrapping, x // y, x % y, np.where(x < y, x ^ y, ~x)])

    ours = put(device, a, dtype), put(device, b, dtype)
    yield exact("+ - * << >> // % and bits", computed(*ours), computed(a, b))
    yield exact("sum", xp.sum(ours[0], dtype=dtype), a.sum(dtype=dtype))


def _functions(dtype: str) -> list[Check]:
    runs: dict[str, Callable[[str, str], Findings]] = {
        **{name: partial(elementary, names) for name, names in _FAMILIES.items()},
        "erf and gamma": special,
        "rounding": rounding,
    }
    return [for_dtype(f"functions {name}", run, dtype) for name, run in runs.items()]


BASIC = (
    *_functions("float32"),
    *(for_dtype("rounding to", narrowing, dtype) for dtype in ("float16", "bfloat16")),
    *(for_dtype("integers", arithmetic, f"int{bits}") for bits in (8, 16, 32, 64)),
)
FURTHER = (
    *(for_dtype("integers", arithmetic, f"uint{bits}") for bits in (8, 16, 32, 64)),
    *_functions("float64"),
)
