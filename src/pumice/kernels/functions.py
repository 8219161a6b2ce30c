"""How a kernel computes each elementwise function of the graph."""

import operator
from collections.abc import Callable

from pumice import lang as pl
from pumice.lang import maths, random, trigonometry
from pumice.lang.value import Value

FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": maths.divide,
    "negative": operator.neg,
    "absolute": maths.absolute,
    "maximum": maths.maximum,
    "minimum": maths.minimum,
    "power": maths.power,
    "sqrt": maths.sqrt,
    "exp": maths.exp,
    "log": maths.log,
    "logaddexp": maths.logaddexp,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "atan": trigonometry.atan,
    "floor": maths.floor,
    "round": maths.round_even,
    "fmod": maths.fmod,
    "shift_left": maths.shift_left,
    "shift_right": maths.shift_right,
    "philox": random.philox,
    "isnan": maths.isnan,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "where": pl.select,
}
