"""Learning rates as functions of the number of updates so far, which is an array on the device."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from pumice import array as xp
from pumice.array.core.ndarray import Array
from pumice.nn import checks

Schedule: TypeAlias = Callable[[Any], Any]


def _as_float(step: Any) -> Array:
    step = xp.asarray(step)
    return step if step.dtype.kind == "f" else xp.astype(step, xp.float32)


def cosine_decay(rate: float, steps: int, *, final: float = 0.0) -> Schedule:
    """From `rate` to `final` in `steps` updates, along half a cosine. There it stays."""
    name = "cosine_decay"
    rate, final = checks.real(name, "rate", rate), checks.real(name, "final", final)
    steps = checks.count(name, "steps", steps)

    def schedule(step: Any) -> Array:
        left = xp.maximum(steps - _as_float(step), 0) / steps
        return final + (rate - final) * xp.sin(left * (math.pi / 2)) ** 2

    return schedule


def warm_up(rate: float | Schedule, steps: int) -> Schedule:
    """Rises evenly for `steps` updates to where `rate` starts, and then follows that."""
    steps = checks.count("warm_up", "steps", steps, 0)
    rate = rate if callable(rate) else checks.real("warm_up", "rate", rate)

    def schedule(step: Any) -> Array:
        step = _as_float(step)
        full = rate(xp.maximum(step - steps, 0)) if callable(rate) else rate
        return xp.multiply(full, xp.minimum((step + 1) / max(steps, 1), 1))

    return schedule
