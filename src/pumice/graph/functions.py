"""The elementwise functions, and what they mean in NumPy."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import philox
from pumice.core.dtypes import FLOAT64, DType, NDArray
from pumice.core.sizes import Size
from pumice.graph import special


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


def _chain(a: NDArray, b: NDArray) -> Any:
    """A product that is 0 if either factor is."""
    product = a * b
    return np.where((a == 0) | (b == 0), 0, product) if np.isnan(product).any() else product


def _power(x: NDArray, y: NDArray) -> Any:
    """A negative power of an integer rounds towards zero."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(abs(x) == 1, np.power(x, y & 1), 0), np.power(x, y * (y > 0)))


def _divide_sizes(a: Size, b: Size) -> Size:
    if b == 0:
        return 0
    return abs(a) // abs(b) * (1 if (a >= 0) == (b > 0) else -1)


def _philox(*words: NDArray) -> Any:
    """Philox4x32-10 of a counter of four words and a key of two. The last picks a word of it."""
    return philox.picked(philox.NUMPY, philox.block(philox.NUMPY, words[:4], words[4:6]), words[6])


FUNCTIONS = {
    "add": Function(np.add, "if", operator.add),
    "subtract": Function(np.subtract, "if", operator.sub),
    "multiply": Function(np.multiply, "if", operator.mul),
    "chain": Function(_chain, "f"),
    "divide": Function(_divide, "if", _divide_sizes),
    "negative": Function(np.negative, "if", operator.neg),
    "absolute": Function(np.absolute, "if", abs),
    "maximum": Function(np.maximum, "bif", max),
    "minimum": Function(np.minimum, "bif", min),
    "power": Function(_power, "if"),
    "sqrt": Function(np.sqrt, "f"),
    "cbrt": Function(np.cbrt, "f"),
    "hypot": Function(np.hypot, "f"),
    "exp": Function(np.exp, "f"),
    "exp2": Function(np.exp2, "f"),
    "expm1": Function(np.expm1, "f"),
    "log": Function(np.log, "f"),
    "log2": Function(np.log2, "f"),
    "log10": Function(np.log10, "f"),
    "log1p": Function(np.log1p, "f"),
    "logaddexp": Function(special.logaddexp, "f"),
    "sin": Function(np.sin, "f"),
    "cos": Function(np.cos, "f"),
    "tan": Function(np.tan, "f"),
    "asin": Function(np.arcsin, "f"),
    "acos": Function(np.arccos, "f"),
    "atan": Function(np.arctan, "f"),
    "atan2": Function(np.arctan2, "f"),
    "sinh": Function(np.sinh, "f"),
    "cosh": Function(np.cosh, "f"),
    "tanh": Function(np.tanh, "f"),
    "asinh": Function(np.arcsinh, "f"),
    "acosh": Function(np.arccosh, "f"),
    "atanh": Function(np.arctanh, "f"),
    "erf": Function(special.erf, "f"),
    "erfc": Function(special.erfc, "f"),
    "gamma": Function(special.gamma, "f"),
    "lgamma": Function(special.lgamma, "f"),
    "copysign": Function(np.copysign, "f"),
    "nextafter": Function(np.nextafter, "f"),
    "floor": Function(np.floor, "f"),
    "ceil": Function(np.ceil, "f"),
    "trunc": Function(np.trunc, "f"),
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


def accumulator(function: str, x: NDArray) -> DType:
    """NumPy sums pairwise only along a contiguous axis, and never in a scan or a scatter."""
    return FLOAT64 if x.dtype.kind == "f" and function in ("add", "logaddexp") else x.dtype
