"""Lets an output that extends an input, such as a decoder's cache, grow where it lies.

Such a tensor is stored with its growing axis first. New elements then go to the end of its buffer,
and the shorter tensors that share that buffer stay as they are.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import cast

import numpy as np

from pumice import ops
from pumice.core.dtypes import NDArray
from pumice.execution.executor.segments import Growth
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply, originating, permute
from pumice.runtime.arrays import Data, DeviceArray
from pumice.runtime.device import Buffer, Device

Transpose = Callable[[DeviceArray, tuple[int, ...]], DeviceArray]


def _to_front(axis: int, rank: int) -> tuple[int, ...]:
    return (axis, *range(axis), *range(axis + 1, rank))


def _from_front(axis: int, rank: int) -> tuple[int, ...]:
    return (*range(1, axis + 1), 0, *range(axis + 1, rank))


def _is_open_concat(value: Value) -> bool:
    joins = value.primitive
    return isinstance(joins, p.Concat) and not isinstance(value.inputs[0].shape[joins.axis], int)


def grown(
    outputs: Sequence[Value], wanted: Collection[int], slot: int
) -> tuple[list[Value], Growth]:
    """`outputs`, with those of the `wanted` that extend an input in the stored order.

    Those inputs are read in that order too, from `slot` on.
    """
    pasts = {i: x.inputs[0] for i, x in enumerate(outputs) if _is_open_concat(x)}
    counts = Counter(pasts.values())
    sources = ((i, x.primitive) for i, x in pasts.items() if counts[x] == 1 and x not in outputs)
    candidates = {i: source.position for i, source in sources if isinstance(source, p.Input)}
    axes = {i: cast(p.Concat, outputs[i].primitive).axis for i in candidates if i in wanted}
    stored, known = {}, {}
    for position, (i, axis) in enumerate(axes.items(), slot):
        past = pasts[i]
        with originating(past.origin):
            shape = tuple(past.shape[x] for x in _to_front(axis, past.ndim))
            stored[outputs[i]] = apply(p.Input(position, shape, past.dtype))
            known[past] = permute(stored[outputs[i]], _from_front(axis, past.ndim))

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        if value not in stored:
            return None
        old, axis = stored[value], cast(p.Concat, value.primitive).axis
        new = permute(ops.concat(inputs[1:], axis), _to_front(axis, old.ndim))
        rest = old.ndim - 1
        longer = apply(
            p.Pad(((0, new.shape[0]), *[(0, 0)] * rest)), old, ops.constant(0, old.dtype)
        )
        stored[value] = apply(p.UpdateSlice((old.shape[0], *[0] * rest)), longer, new)
        return permute(stored[value], _from_front(axis, old.ndim))

    results = rewrite(outputs, rule, known) if axes else outputs
    return [stored[outputs[i]] if i in axes else x for i, x in enumerate(results)], Growth(
        candidates, axes
    )


@lru_cache(maxsize=16)  # a call's caches mostly have one shape
def _shown(stored: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*stored[1 : axis + 1], stored[0], *stored[axis + 1 :])


class GrowingArray(DeviceArray):
    """It takes row-major order once anything but its next extension needs its memory."""

    __slots__ = ("_axis", "_state", "_transpose")

    def __init__(self, stored: DeviceArray, axis: int, transpose: Transpose) -> None:
        self._shape = _shown(stored._shape, axis)
        self._dtype, self._device, self._check = stored._dtype, stored._device, stored._check
        self._axis, self._transpose = axis, transpose
        self._state = stored, True
        """Its elements, and whether the growing axis is their first."""

    @property
    def _memory(self) -> Buffer | NDArray:  # type: ignore[override]
        array, is_stored = self._state
        if is_stored:
            array = self._transpose(array, _from_front(self._axis, self.ndim))
            self._state = array, False
        return array._memory

    def numpy(self) -> NDArray:
        array, is_stored = self._state
        return np.ascontiguousarray(np.moveaxis(array.numpy(), 0, self._axis * is_stored))


def in_stored_order(data: Data, axis: int, transpose: Transpose, device: Device) -> Data:
    """With `axis` first."""
    if type(data) is GrowingArray:
        array, is_stored = data._state
        if is_stored and data._axis == axis:
            return array
    order = _to_front(axis, data.ndim)
    if isinstance(data, DeviceArray) and data.device == device.info.id:
        return transpose(data, order)
    return np.asarray(data).transpose(order)
