"""Sequences and optionals. Their structure is worked out while tracing, and costs no kernel."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import onnx

from pumice import ops
from pumice.core.dtypes import INT64
from pumice.core.errors import InputError, ModelError, OutOfRangeError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_number, host_sizes
from pumice.onnx.containers import Nothing, Object, Rows, Subgraph, Tensors
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.shaping import MOST_PARTS, move_axis, part_count


def _tensors(items: Sequence[Object | None]) -> tuple[Value, ...]:
    tensors = tuple(item for item in items if isinstance(item, Value))
    if len(tensors) < len(items):
        raise ModelError("a sequence can hold only tensors")
    return tensors


def _position(sequence: Tensors, position: Value, *, past_end: bool = False) -> int:
    index, length = int(host_number(position)), len(sequence.items)
    if not -length <= index < length + past_end:
        raise OutOfRangeError(f"position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@operator("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Tensors:
    return Tensors(())


@operator("SequenceConstruct")
def sequence_construct(*items: Value) -> Tensors:
    return Tensors(_tensors(items))


@operator("SequenceLength")
def sequence_length(sequence: Tensors) -> Value:
    return ops.constant(sequence.length, INT64)


@operator("SequenceAt")
def sequence_at(sequence: Tensors, position: Value) -> Value:
    match sequence.parts:
        case [Rows(tensor)]:
            return ops.take(tensor, ops.reshape(position, ()), 0)
    return sequence.items[_position(sequence, position)]


@operator("SequenceInsert")
def sequence_insert(sequence: Tensors, item: Value, position: Value | None = None) -> Tensors:
    added = _tensors([item])
    if position is None:
        return Tensors(sequence.parts + added)
    items, index = sequence.items, _position(sequence, position, past_end=True)
    return Tensors(items[:index] + added + items[index:])


@operator("SequenceErase")
def sequence_erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    index = _position(sequence, position or ops.constant(-1))
    return Tensors(sequence.items[:index] + sequence.items[index + 1 :])


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = ops.normalize_axis(axis, x.ndim)
    total = x.shape[axis]
    lengths: list[Size] = [1] if split is None else host_sizes(split, MOST_PARTS)
    is_even = split is None or not split.ndim
    if is_even and lengths[0] == 1:
        # PyTorch's `unbind` has a split, though ONNX says that keepdims then has no effect.
        rows = move_axis(x, axis, 0)
        return Tensors((Rows(ops.expand_dims(rows, [axis + 1]) if keepdims else rows),))
    if is_even and lengths[0] > 0:
        whole, rest = total // lengths[0], total % lengths[0]
        lengths = lengths * part_count(whole) + [rest] * (rest > 0)
    if sum(lengths) != total or any(length < 0 for length in lengths):
        raise ShapeError(f"cannot split {describe(x.shape)} into {describe(lengths)}")
    bounds = pairwise([0, *accumulate(lengths)])
    return Tensors(tuple(ops.slice_axis(x, axis, *ends) for ends in bounds))


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: int = 0) -> Value:
    def joined(part: Value | Rows) -> Value:
        rows = ops.expand_dims(part, [0]) if isinstance(part, Value) else part.tensor
        if new_axis:
            return move_axis(rows, 0, axis)
        along, (count, *shape) = ops.normalize_axis(axis, rows.ndim - 1), rows.shape
        shape[along] *= count
        return ops.reshape(move_axis(rows, 0, along), tuple(shape))

    if sequence.length == 0:
        raise ShapeError("an empty sequence has no shape to concatenate")
    return ops.concat([joined(part) for part in sequence.known], axis)


@operator("SequenceMap")
def sequence_map(first: Tensors, *others: Object, body: Subgraph) -> list[Tensors]:
    count = len(first.items)
    columns = (x.items if isinstance(x, Tensors) else [x] * count for x in (first, *others))
    rows = [body.at(i)(*row) for i, row in enumerate(zip(*columns, strict=True))]
    return [Tensors(_tensors([row[i] for row in rows])) for i in range(len(body.output_types))]


@operator("Optional")
def optional(content: Object | None = None, *, type: onnx.TypeProto | None = None) -> Object:
    return content or Nothing()


@operator("OptionalHasElement")
def optional_has_element(content: Object | None = None) -> Value:
    return ops.constant(not isinstance(content, Nothing | None))


@operator("OptionalGetElement")
def optional_get_element(content: Object) -> Object:
    if isinstance(content, Nothing):
        raise InputError("the optional is empty")
    return content
