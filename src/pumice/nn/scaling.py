"""Dynamic loss scaling, which keeps the gradients of float16 within its range."""

from typing import Any

from pumice import array as xp
from pumice.array.core.conversion import converted
from pumice.array.core.ndarray import Array
from pumice.array.lazy import execution
from pumice.array.transforms.parameters import Holder
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, INT32
from pumice.nn import checks

_LEAST, _MOST = 2.0**-24, 2.0**127  # a scale of 0 or infinity would never recover


class LossScaler(Holder):
    """Take the gradient of `scaled(loss)`, and pass this to the optimiser's `update`.

    An update whose gradients are not all finite is skipped, and halves `scale`. After `interval`
    updates in a row that were not skipped, it doubles.
    """

    def __init__(self, scale: float = 2.0**16, *, interval: int = 2000) -> None:
        self._interval = checks.count(self, "interval", interval)
        self.scale = xp.full((), checks.real(self, "scale", scale, _LEAST, _MOST), FLOAT32)
        self.streak = xp.zeros((), INT32)
        """The updates since the scale last changed."""
        execution.compute([self.scale.node, self.streak.node])

    @property
    def frozen(self) -> tuple[str, ...]:
        return ("scale",)

    def _widened(self, given: Any) -> Array:
        x = checks.floats(self, given)
        return converted(x, dtypes.working(x.dtype))

    def scaled(self, loss: Any) -> Array:
        """In float32 or wider."""
        return self._widened(loss) * self.scale

    def unscaled(self, x: Any) -> Array:
        """A scaled loss or gradient at its true size. Ask before the update changes the scale."""
        return self._widened(x) / self.scale

    def _changes(self, is_finite: Array) -> list[tuple[Array, Array]]:
        grows = self.streak + 1 >= self._interval
        kept = xp.where(grows, self.scale * 2, self.scale)
        scale = xp.clip(xp.where(is_finite, kept, self.scale / 2), _LEAST, _MOST)
        streak = xp.where(is_finite & ~grows, self.streak + 1, 0)
        return [(self.scale, scale), (self.streak, streak)]
