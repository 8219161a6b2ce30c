"""Basic indexing, by integers and slices. Reading or writing such a block is one node."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, TypeAlias

from pumice import ops
from pumice.array.core.arguments import integer, size_of
from pumice.array.lazy.sizes import open_tape
from pumice.array.lazy.tape import Dims, Node, TapeOp
from pumice.core.errors import InputError, OutOfRangeError
from pumice.core.sizes import LEAST_SYMBOLIC, Shape, Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.ops.complex.tensor import AnyValue, by_parts

ALL = slice(None)

_Plan: TypeAlias = tuple[int | str, ...]
"""For each axis and each new one: a slice's step, or "one", "all" or "new"."""


@dataclass(slots=True)
class Block:
    plan: _Plan
    sizes: Dims
    """The starts, raised so that none is compiled in, and the slices' lengths."""
    shape: Dims
    offset: int
    strides: Dims
    is_dense: bool
    """Whether every step is 1."""


def whole(shape: Dims) -> Block:
    return Block((), (), shape, 0, (), True)


def out_of_bounds(index: int, axis: int, size: int) -> OutOfRangeError:
    return OutOfRangeError(f"index {index} is out of bounds for axis {axis} with size {size}")


def select(shape: Dims, strides: Dims, items: Sequence[Any]) -> Block:
    """`items` are integers, slices, None and at most one ellipsis, for no more axes than exist."""
    plan: _Plan = ()
    sizes: Dims = ()
    new_shape: Dims = ()
    new_strides: Dims = ()
    axis, offset, is_dense = 0, 0, True
    for item in items:
        if type(item) is slice:
            if item == ALL:
                plan, step, length = (*plan, "all"), 1, shape[axis]
            else:
                start, step, length = _range(item, shape[axis])
                plan += (step,)
                sizes += start + LEAST_SYMBOLIC, length
                offset += start * strides[axis]
                is_dense &= step == 1
            new_shape += (length,)
            new_strides += (step * strides[axis],)
            axis += 1
        elif item is None:
            plan, new_shape, new_strides = (*plan, "new"), (*new_shape, 1), (*new_strides, 0)
        elif item is Ellipsis:
            count = len(shape) - sum([x is not None and x is not Ellipsis for x in items])
            plan += ("all",) * count
            new_shape += shape[axis : axis + count]
            new_strides += strides[axis : axis + count]
            axis += count
        else:
            if not 0 <= (start := item + shape[axis] if item < 0 else item) < shape[axis]:
                raise out_of_bounds(item, axis, shape[axis])
            plan += ("one",)
            sizes += (start + LEAST_SYMBOLIC,)
            offset += start * strides[axis]
            axis += 1
    return Block(
        plan, sizes, new_shape + shape[axis:], offset, new_strides + strides[axis:], is_dense
    )


def _range(item: slice, size: int) -> tuple[int, int, int]:
    """Where it starts, its step and its length."""
    if open_tape() and (item.step is None or integer("a slice", item.step) != 0):
        return _open_range(item, size)
    try:
        start, stop, step = item.indices(size)
    except (TypeError, ValueError):
        for bound in (item.start, item.stop, item.step):
            integer("a slice", 0 if bound is None else bound)
        raise InputError("a slice's step cannot be zero") from None
    length = len(range(start, stop, step))
    return start, step if length > 1 else 1, length


def _open_range(item: slice, size: int) -> tuple[int, int, int]:
    """As `slice.indices`, which would fix a traced size."""
    step = 1 if item.step is None else integer("a slice", item.step)
    least, most = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        bound = size_of("a slice", bound)
        return max(bound + size, least) if bound < 0 else min(bound, most)

    first, last = (least, most) if step > 0 else (most, least)
    start, stop = clamped(item.start, first), clamped(item.stop, last)
    length = max((stop - start + step - (1 if step > 0 else -1)) // step, 0)
    return start, step if step == 1 or length > 1 else 1, length


def read(x: Node, block: Block) -> Node:
    return Node(block.shape, x.dtype, x.device, _reading(block.plan), (x,), block.sizes)


def written(x: Node, block: Block, value: Node) -> Node:
    """`value` broadcasts to `block`, which is dense."""
    op = _writing(block.plan)
    return Node(x.shape, x.dtype, x.device, op, (x, value), block.sizes, x.count, is_light=False)


def _ranges(plan: _Plan, sizes: Sequence[Size], shape: Shape) -> tuple[list[Any], Shape]:
    """The start, the step and the length along each axis, and the shape of the block."""
    remaining, ranges, own = iter(sizes), list[tuple[Size, int, Size]](), list[Size]()
    for step in (*plan, *["all"] * (len(shape) - len(plan) + plan.count("new"))):
        if step == "all":
            ranges.append((0, 1, shape[len(ranges)]))
        elif step == "one":
            ranges.append((next(remaining) - LEAST_SYMBOLIC, 1, 1))
        elif step != "new":
            ranges.append((next(remaining) - LEAST_SYMBOLIC, int(step), next(remaining)))
        own += [] if step == "one" else [1 if step == "new" else ranges[-1][2]]
    return ranges, tuple(own)


@lru_cache(maxsize=4096)
def _reading(plan: _Plan) -> TapeOp:
    def cut(part: Value, sizes: Sequence[Size]) -> Value:
        ranges, shape = _ranges(plan, sizes, part.shape)
        for axis, kind in enumerate(x for x in plan if x != "new"):
            if kind != "all":
                part = apply(p.Slice(axis, *ranges[axis]), part)
        return ops.reshape(part, shape)

    return TapeOp("index", lambda inputs, sizes: by_parts(partial(cut, sizes=sizes), inputs[0]))


@lru_cache(maxsize=4096)
def _writing(plan: _Plan) -> TapeOp:
    def build(inputs: Sequence[AnyValue], sizes: Sequence[Size]) -> AnyValue:
        ranges, shape = _ranges(plan, sizes, inputs[0].shape)
        starts, _, lengths = zip(*ranges, strict=True)

        def put(old: Value, new: Value) -> Value:
            new = ops.reshape(ops.broadcast_to(new, shape), lengths)
            return apply(p.UpdateSlice(starts), old, new)

        return by_parts(put, *inputs)

    return TapeOp("assign", build)
