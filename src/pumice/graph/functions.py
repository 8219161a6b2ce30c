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
class ElementwiseFunction:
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
    "add": ElementwiseFunction(np.add, "if", operator.add),
    "subtract": ElementwiseFunction(np.subtract, "if", operator.sub),
    "multiply": ElementwiseFunction(np.multiply, "if", operator.mul),
    "chain": ElementwiseFunction(_chain, "f"),
    "divide": ElementwiseFunction(_divide, "if", _divide_sizes),
    "negative": ElementwiseFunction(np.negative, "if", operator.neg),
    "absolute": ElementwiseFunction(np.absolute, "if", abs),
    "maximum": ElementwiseFunction(np.maximum, "bif", max),
    "minimum": ElementwiseFunction(np.minimum, "bif", min),
    "saturate": ElementwiseFunction(lambda x, low, high: np.fmin(np.fmax(x, low), high), "f"),
    "power": ElementwiseFunction(_power, "if"),
    "sqrt": ElementwiseFunction(np.sqrt, "f"),
    "cbrt": ElementwiseFunction(np.cbrt, "f"),
    "hypot": ElementwiseFunction(np.hypot, "f"),
    "exp": ElementwiseFunction(np.exp, "f"),
    "exp2": ElementwiseFunction(np.exp2, "f"),
    "expm1": ElementwiseFunction(np.expm1, "f"),
    "log": ElementwiseFunction(np.log, "f"),
    "log2": ElementwiseFunction(np.log2, "f"),
    "log10": ElementwiseFunction(np.log10, "f"),
    "log1p": ElementwiseFunction(np.log1p, "f"),
    "logaddexp": ElementwiseFunction(special.logaddexp, "f"),
    "sin": ElementwiseFunction(np.sin, "f"),
    "cos": ElementwiseFunction(np.cos, "f"),
    "tan": ElementwiseFunction(np.tan, "f"),
    "asin": ElementwiseFunction(np.arcsin, "f"),
    "acos": ElementwiseFunction(np.arccos, "f"),
    "atan": ElementwiseFunction(np.arctan, "f"),
    "atan2": ElementwiseFunction(np.arctan2, "f"),
    "sinh": ElementwiseFunction(np.sinh, "f"),
    "cosh": ElementwiseFunction(np.cosh, "f"),
    "tanh": ElementwiseFunction(np.tanh, "f"),
    "asinh": ElementwiseFunction(np.arcsinh, "f"),
    "acosh": ElementwiseFunction(np.arccosh, "f"),
    "atanh": ElementwiseFunction(np.arctanh, "f"),
    "erf": ElementwiseFunction(special.erf, "f"),
    "erfc": ElementwiseFunction(special.erfc, "f"),
    "normal_cdf": ElementwiseFunction(special.normal_cdf, "f"),
    "gamma": ElementwiseFunction(special.gamma, "f"),
    "lgamma": ElementwiseFunction(special.lgamma, "f"),
    "copysign": ElementwiseFunction(np.copysign, "f"),
    "nextafter": ElementwiseFunction(np.nextafter, "f"),
    "floor": ElementwiseFunction(np.floor, "f"),
    "ceil": ElementwiseFunction(np.ceil, "f"),
    "trunc": ElementwiseFunction(np.trunc, "f"),
    "round": ElementwiseFunction(np.rint, "f"),
    "fmod": ElementwiseFunction(np.fmod, "f"),
    "shift_left": ElementwiseFunction(np.left_shift, "i"),
    "shift_right": ElementwiseFunction(np.right_shift, "i"),
    "philox": ElementwiseFunction(_philox, "i"),
    "isnan": ElementwiseFunction(np.isnan, "f", is_test=True),
    "equal": ElementwiseFunction(np.equal, "bif", operator.eq, is_test=True),
    "less": ElementwiseFunction(np.less, "if", operator.lt, is_test=True),
    "less_equal": ElementwiseFunction(np.less_equal, "if", operator.le, is_test=True),
    "and": ElementwiseFunction(np.bitwise_and, "bi"),
    "or": ElementwiseFunction(np.bitwise_or, "bi"),
    "xor": ElementwiseFunction(np.bitwise_xor, "bi"),
    "not": ElementwiseFunction(np.invert, "bi"),
    "where": ElementwiseFunction(
        np.where, "bif", lambda condition, yes, no: yes if condition else no
    ),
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
