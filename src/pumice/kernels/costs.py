"""About how long a kernel runs, so that no submit outlasts a display's watchdog."""

from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.dtypes import FLOAT64
from pumice.core.features import Features
from pumice.kernels.formula import Apply, Draw, Formula, Load
from pumice.kernels.template import KernelPass

FEMTOSECOND = 1e-15
_PLAIN = {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum", "where"}
_PLAIN |= {"equal", "less", "less_equal", "and", "or", "xor", "not"}
_FUNCTION = 30  # the operations of any other, and of a random number
_WIDE_PRODUCT = 8  # those of a multiply-add of 64-bit integers


def operations(formula: Formula) -> int:
    steps = (step for step in formula.steps if isinstance(step, Apply | Draw))
    return 1 + sum(1 if isinstance(x, Apply) and x.function in _PLAIN else _FUNCTION for x in steps)


def femtoseconds(launch: KernelPass, formula: Formula, device: Features) -> Term:
    """At the device's peak rates. Each read counts, though a cache may serve it."""
    performance, sizes = device.performance, [dtype.itemsize for dtype in formula.dtypes]
    rate = performance.rate(doubles=launch.traced.has_doubles, emulated=FLOAT64 in device.emulated)
    reads = (sizes[x.slot] for x in formula.steps if isinstance(x, Load) and x.varies)
    moved = max(sizes, default=0) + sum(reads)
    point = operations(formula) / rate + moved / performance.bandwidth
    is_wide = all(dtype.kind in "iu" for dtype in formula.dtypes) and 8 in sizes
    product = (_WIDE_PRODUCT if is_wide else 1) / rate
    points = algebra.product(formula.extents) if launch.points is None else launch.points
    return points * round(point / FEMTOSECOND) + launch.multiply_adds * round(product / FEMTOSECOND)
