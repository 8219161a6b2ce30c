"""The elementwise functions, and what they mean in NumPy."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import philox
from pumice.core.dtypes import NDArray
from pumice.core.sizes import Size


@dataclass(frozen=True)
class Function:
    numpy: Callable[..., NDArray]
    kinds: str
    """The operands that it takes: b for bool, i for integers, f for floats."""
    on_sizes: Callable[..., Any] | None = None
    """The same on symbolic sizes, where that makes sense."""
    is_test: bool = False


def _divide(a: NDArray, b: NDArray) -> Any:
    """Integers round towards zero, and a zero divisor gives 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(x: NDArray, y: NDArray) -> Any:
    """A negative power of an integer rounds towards zero."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(abs(x) == 1, np.power(x, y & 1), 0), np.power(x, y * (y > 0)))


def _divide_sizes(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    return abs(a) // abs(b) * (1 if (a >= 0) == (b > 0) else -1)


_ERF_STEPS, _ERF_END = 256, 6


@functools.cache
def _erf_series() -> NDArray:
    """Taylor coefficients of erf at each point of a grid: its derivatives are Hermite functions."""
    x = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    rows = [np.array([math.erf(point) for point in x])]
    for n in range(6):
        hermite = np.polynomial.hermite.hermval(x, [0] * n + [1])
        rows.append((-1) ** n * hermite * slope / math.factorial(n + 1))
    return np.array(rows)


def _erf(x: NDArray) -> Any:
    series = _erf_series()[: 4 if x.dtype.itemsize == 4 else None].astype(x.dtype)
    magnitude = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(magnitude, _ERF_END) * _ERF_STEPS)
    point, distance = nearest.astype(np.intp), magnitude - nearest / _ERF_STEPS
    total = series[-1][point]
    for row in series[-2::-1]:
        total = total * distance + row[point]
    return np.copysign(total, x)


def _philox(*words: NDArray) -> Any:
    """Philox4x32-10 of a counter of four words and a key of two. The last picks a word of it."""
    a, b, c, d, first, second, pick = words
    for _ in range(philox.ROUNDS):
        p, q = (x * np.uint64(m) for x, m in zip((a, c), philox.MULTIPLIERS, strict=True))
        high_p, high_q, d_next, b_next = (x.astype(np.uint32) for x in (p >> 32, q >> 32, p, q))
        a, b, c, d = high_q ^ b ^ first, b_next, high_p ^ d ^ second, d_next
        first, second = first + np.uint32(philox.BUMPS[0]), second + np.uint32(philox.BUMPS[1])
    return np.choose(pick & 3, (a, b, c, d))


FUNCTIONS = {
    "add": Function(np.add, "if", operator.add),
    "subtract": Function(np.subtract, "if", operator.sub),
    "multiply": Function(np.multiply, "if", operator.mul),
    "divide": Function(_divide, "if", _divide_sizes),
    "negative": Function(np.negative, "if", operator.neg),
    "absolute": Function(np.absolute, "if", abs),
    "maximum": Function(np.maximum, "bif", max),
    "minimum": Function(np.minimum, "bif", min),
    "power": Function(_power, "if"),
    "sqrt": Function(np.sqrt, "f"),
    "exp": Function(np.exp, "f"),
    "log": Function(np.log, "f"),
    "logaddexp": Function(np.logaddexp, "f"),
    "tanh": Function(np.tanh, "f"),
    "erf": Function(_erf, "f"),
    "sin": Function(np.sin, "f"),
    "cos": Function(np.cos, "f"),
    "atan": Function(np.arctan, "f"),
    "floor": Function(np.floor, "f"),
    "round": Function(np.rint, "f"),
    "fmod": Function(np.fmod, "f"),
    "shift_left": Function(np.left_shift, "i"),
    "shift_right": Function(np.right_shift, "i"),
    "philox": Function(_philox, "i"),
    "isnan": Function(np.isnan, "f", is_test=True),
    "equal": Function(np.equal, "bif", operator.eq, is_test=True),
    "less": Function(np.less, "if", operator.lt, is_test=True),
    "less_equal": Function(np.less_equal, "if", operator.le, is_test=True),
    "and": Function(np.bitwise_and, "bi"),
    "or": Function(np.bitwise_or, "bi"),
    "xor": Function(np.bitwise_xor, "bi"),
    "not": Function(np.invert, "bi"),
    "where": Function(np.where, "bif", lambda condition, yes, no: yes if condition else no),
}

REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "logaddexp": np.logaddexp,
}
