"""The sizes that a trace under `jit` leaves open, and what follows from them in other calls."""

from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from pumice.array.lazy import tracing
from pumice.array.lazy.floats import FloatTape, concrete
from pumice.array.lazy.programs import walk
from pumice.array.lazy.sizes import SizeTape, SizeTracer
from pumice.array.lazy.tape import Dims
from pumice.core import algebra, sizes
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings, Guard

Axis: TypeAlias = tuple[int, int]
"""An array among a call's, and one of its axes."""


def _terms(x: Any) -> Any:
    if type(x) is tuple:
        return tuple(map(_terms, x))
    return x.polynomial.expr if type(x) is SizeTracer else x


class OpenSizes:
    """Open axes of equal size share a name."""

    def __init__(self, floats: list[Any], shapes: Sequence[Dims], axes: Collection[Axis]) -> None:
        self._places = {f"size{shapes[i][axis]}": (i, axis) for i, axis in axes}
        self.bindings = self._bindings_of(shapes)
        self.tape = SizeTape(floats, self.bindings) if axes else FloatTape(floats)
        self._shapes: list[list[Any]] = [list(shape) for shape in shapes]
        if isinstance(self.tape, SizeTape):
            for i, axis in axes:
                self._shapes[i][axis] = self.tape.scope.named(f"size{shapes[i][axis]}")

    def _bindings_of(self, shapes: Sequence[Dims]) -> dict[str | int, int]:
        return {name: shapes[i][axis] for name, (i, axis) in self._places.items()}

    def traced_shapes(self) -> list[Dims]:
        trace = self.tape.traced if isinstance(self.tape, SizeTape) else int
        return [tuple(map(trace, shape)) for shape in self._shapes]

    def close(self, numbers: tuple[Any, ...], work: Sequence[int]) -> None:
        """`evaluate` then gives `numbers`, which may be nested, and the sum of `work`."""
        total = algebra.collect(x for part in work for x in algebra.terms(_terms(part)))
        if not isinstance(self.tape, SizeTape):
            self.evaluate: Any = lambda _: (numbers, total)
            return
        self.evaluate = algebra.compiled((_terms(numbers), total))
        self._guards = list(self.tape.scope.guards)
        shapes = tuple(tuple(map(sizes.term, shape)) for shape in self._shapes)
        self._expected = algebra.compiled(shapes)
        self._guarded = algebra.compiled(tuple(guard.expr for guard in self._guards))

    @property
    def fixed(self) -> set[Axis]:
        """The open axes whose sizes the function has needed as ints."""
        fixed = self.tape.scope.fixed if isinstance(self.tape, SizeTape) else ()
        names = [algebra.names(size) for size in fixed]
        return {
            (i, axis)
            for i, shape in enumerate(self._shapes)
            for axis, size in enumerate(shape)
            if algebra.names(sizes.term(size)) in names
        }

    def bind(self, shapes: Sequence[Dims]) -> Bindings | None:
        """None unless the trace holds for them."""
        bindings = self._bindings_of(shapes)
        if min(bindings.values()) < LEAST_SYMBOLIC or self._expected(bindings) != tuple(shapes):
            return None
        try:
            return (
                bindings if all(map(Guard.holds, self._guards, self._guarded(bindings))) else None
            )
        except ZeroDivisionError:  # which an earlier guard rules out
            return None

    def settle(self, trace: tracing.TapeTrace) -> None:
        """Arrays that outlive the trace get ints in the place of its tracers."""
        if not self.bindings:
            return
        arrays = [x for made, _ in trace.made if (x := made()) is not None]
        for nodes in walk([x._node for x in arrays], lambda node: node.serial < trace.start):
            for node in nodes:
                fields = node.shape, node.sizes, node.count, node.work
                node.shape, node.sizes, node.count, node.work = concrete(fields)
        for x in arrays:
            if view := x._view:
                view.offset, view.strides = concrete((view.offset, view.strides))
                if box := view.box:
                    box.sizes = concrete(box.sizes)
