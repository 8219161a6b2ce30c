"""About how long a template's kernel runs, so that no submit outlasts a display's watchdog."""

import math
from collections.abc import Sequence

from pumice.core.dtypes import FLOAT64
from pumice.core.features import Features
from pumice.kernels.attention import Attention
from pumice.kernels.formula import Call, Draw, Read
from pumice.kernels.product import Product
from pumice.kernels.template import Template

_PLAIN = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "where"}
_PLAIN |= {"equal", "less", "less_equal", "and", "or", "xor", "not"}
_FUNCTION = 20  # the operations of any other, and of a random number
_LEAST_TILE = 32


def points(template: Template, extents: Sequence[int]) -> int:
    """Those that it works on. A thin product fills a whole tile."""
    if isinstance(template, Product | Attention):
        batch, rows, columns, depth = extents
        return batch * max(rows, _LEAST_TILE) * max(columns, _LEAST_TILE) * depth
    return math.prod(extents)


def point_seconds(template: Template, device: Features, *, doubles: bool) -> float:
    """At the device's peak rates. Each read counts, though a cache may serve it."""
    formula, performance = template.formula, device.performance
    rate = performance.rate(doubles=doubles, emulated=FLOAT64 in device.emulated)
    if isinstance(template, Product | Attention):
        return (1 + isinstance(template, Attention)) / rate
    operations, moved = 1, max(dtype.itemsize for dtype in formula.dtypes) if formula.dtypes else 0
    for step in formula.steps:
        if isinstance(step, Call | Draw):
            operations += 1 if isinstance(step, Call) and step.function in _PLAIN else _FUNCTION
        elif isinstance(step, Read) and step.varies:
            moved += formula.dtypes[step.slot].itemsize
    return operations / rate + moved / performance.bandwidth
