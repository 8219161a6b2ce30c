"""Control flow."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import onnx

from pumice import ops
from pumice.core.dtypes import BOOL, INT64
from pumice.core.errors import Error, ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import Size, describe
from pumice.graph.host import VariesError, host_number, host_sizes, keeping, without_data
from pumice.graph.loops import Pick, iterate, repeat, turns
from pumice.graph.value import at_hand
from pumice.onnx.containers import Object, Rows, Subgraph, Tensors, Unknown, tensors_in
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value
from pumice.ops.shaping import flip, move_axis, part_count, stack

_MOST_RECORDED = 4096  # a longer loop is driven by the host, where Ctrl-C can stop it
_MOST_NESTED = 4 * _MOST_RECORDED  # with the turns of the loops inside it
_MOST_UNROLLED = 10_000
_CONDITION = 1  # among the inputs of a Loop's body

_Results = tuple[Sequence[Object], list[Value]]
_Turn = Callable[[Subgraph, Value, Sequence[Any], Sequence[Value]], list[Any]]
"""From the body, the number of a turn, the states and the scanned inputs: whether to go on, the
next states, and what to stack."""


@operator("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Object]:
    return then_branch() if host_number(condition) else else_branch()


@operator("Loop")
def loop(
    limit: Value | None = None, condition: Value | None = None, *states: Object, body: Subgraph
) -> list[Object]:
    go_on = condition is None or host_number(condition)
    count = 0 if not go_on else None if limit is None else max(0, *host_sizes(limit))
    counter, flag = ((1,) * len(x.tensor_type.shape.dim) for x in body.input_types[:2])

    def turn(body: Subgraph, number: Value, states: Sequence[Any], _: object) -> list[Any]:
        return body(
            ops.reshape(ops.cast(number, INT64), counter), ops.full(flag, True, BOOL), *states
        )

    finals, stacks = _run(body, turn, count, states, [])
    return [*finals, *stacks]


@operator("Scan", since=9)
def scan(
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> list[Object]:
    if not 0 < num_scan_inputs <= len(operands):
        raise ModelError(f"it cannot scan {num_scan_inputs} of {len(operands)} inputs")
    states, scanned = operands[:-num_scan_inputs], list(operands[-num_scan_inputs:])
    for i, axis in enumerate(scan_input_axes):
        scanned[i] = move_axis(scanned[i], axis, 0)
    for i, backwards in enumerate(scan_input_directions):
        scanned[i] = flip(scanned[i], 0) if backwards else scanned[i]
    count = scanned[0].shape[0]
    if any(x.shape[0] != count for x in scanned):
        raise ShapeError(f"cannot scan lengths {describe(x.shape[0] for x in scanned)} together")

    def turn(body: Subgraph, at: Value, states: Sequence[Any], xs: Sequence[Value]) -> list[Any]:
        items = (
            ops.full(x.shape[1:], 0, x.dtype) if x.is_empty else ops.take(x, at, 0) for x in xs
        )
        return [ops.constant(True), *body(*states, *items)]

    finals, stacks = _run(body, turn, count, states, scanned)
    for i, backwards in enumerate(scan_output_directions):
        stacks[i] = flip(stacks[i], 0) if backwards else stacks[i]
    for i, axis in enumerate(scan_output_axes):
        stacks[i] = move_axis(stacks[i], 0, axis)
    return [*finals, *stacks]


@operator("Scan", until=8)
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
) -> list[Value]:
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported: it was dropped in opset 9")
    batch = [
        scan(
            *(ops.take(x, ops.constant(i), 0) for x in operands),
            body=body.at(i),
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        for i in range(part_count(operands[0].shape[0]))
    ]
    return [stack(results, 0) for results in zip(*batch, strict=True)]


def _are_tensors(items: Sequence[Object]) -> TypeGuard[Sequence[Value]]:
    return all(isinstance(item, Value) for item in items)


def _run(
    body: Subgraph,
    turn: _Turn,
    count: Size | None,
    states: Sequence[Object],
    scanned: Sequence[Value],
) -> _Results:
    """In the fastest way that the body allows."""
    if count == 0:
        return states, _empty_stacks(body, turn, states, scanned)
    if count is not None and count <= _MOST_RECORDED:
        with contextlib.suppress(VariesError):
            return _recorded(body, turn, count, states, scanned)
    context = body.context
    if not _are_tensors(states) or not _are_tensors(context):
        return _unrolled(body, turn, count, states, scanned)

    def driven(number: Value, states: list[Value], around: list[Value]) -> Any:
        inner = body.within(around[1 : 1 + len(context)]).at(number)
        go_on, *results = turn(inner, number, states, around[1 + len(context) :])
        return go_on & (number + 1 < around[0]), results[: len(states)], results[len(states) :]

    limit = ops.constant(2**63 - 1 if count is None else count, INT64)
    return iterate(states, [limit, *context, *scanned], driven)


def _recorded(
    body: Subgraph, turn: _Turn, count: Size, states: Sequence[Object], scanned: Sequence[Value]
) -> _Results:
    """A sequence to which each turn only appends a tensor is one more stack."""
    tensors = {i: state for i, state in enumerate(states) if isinstance(state, Value)}
    lists = {i: state for i, state in enumerate(states) if isinstance(state, Tensors)}
    if len(tensors) + len(lists) < len(states):
        raise VariesError

    def step(number: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        earlier = {i: Tensors((Unknown(),)) for i in lists}
        given = _in_order(dict(zip(tensors, carried, strict=True)), earlier)
        go_on, *results = turn(body.at(number), number, given, scanned)
        if count > 1 and ((known := at_hand(go_on)) is None or not known.all()):
            raise VariesError
        appended = [
            results[i].parts[-1] for i in lists if results[i].parts[:-1] == earlier[i].parts
        ]
        if len(appended) < len(lists) or not _are_tensors(appended):
            raise VariesError
        return [results[i] for i in tensors], [*appended, *results[len(states) :]]

    finals, stacks = repeat(count, list(tensors.values()), step)
    picks = (x for x in (*finals, *stacks) if isinstance(x.primitive, Pick))
    if count > 1 and (pick := next(picks, None)) and turns(pick.inputs[0]) > _MOST_NESTED:
        raise VariesError
    grown = {i: Tensors((*lists[i].parts, Rows(x))) for i, x in zip(lists, stacks, strict=False)}
    return _in_order(dict(zip(tensors, finals, strict=True)), grown), stacks[len(lists) :]


def _in_order(tensors: dict[int, Value], lists: dict[int, Tensors]) -> list[Object]:
    return [tensors.get(i) or lists[i] for i in range(len(tensors) + len(lists))]


def _unrolled(
    body: Subgraph,
    turn: _Turn,
    count: Size | None,
    states: Sequence[Object],
    scanned: Sequence[Value],
) -> _Results:
    """Sequences and optionals exist only while tracing, so each turn is traced."""
    taken: list[list[Value]] = []
    most = math.inf if count is None else int(count)
    never_stops = bool(scanned) or body.inputs_of(0) <= {_CONDITION}  # if not after the first turn

    def still_needed() -> list[Value]:
        return [x for items in (states, *taken) for item in items for x in tensors_in(item)]

    with keeping(still_needed):
        while len(taken) < most:
            if taken and (most if never_stops else len(taken) + 1) > _MOST_UNROLLED:
                raise UnsupportedError(f"a loop over sequences may take {_MOST_UNROLLED:,} turns")
            number = len(taken)
            go_on, *results = turn(body.at(number), ops.constant(number, INT64), states, scanned)
            states, parts = results[: len(states)], results[len(states) :]
            taken.append(parts)
            if not host_number(go_on):
                break
    return states, [stack(parts, 0) for parts in zip(*taken, strict=True)]


def _empty_stacks(
    body: Subgraph, turn: _Turn, states: Sequence[Object], scanned: Sequence[Value]
) -> list[Value]:
    """Of a loop that takes no turn. The body tells their shapes, if it can be traced blind."""
    declared = body.output_types[len(states) + (not scanned) :]
    with contextlib.suppress(Error, VariesError), without_data():
        if declared:
            parts = turn(body, ops.constant(0, INT64), states, scanned)[1 + len(states) :]
            return [ops.full((0, *part.shape), 0, part.dtype) for part in parts]
    return [_empty_stack(type_.tensor_type) for type_ in declared]


def _empty_stack(item: onnx.TypeProto.Tensor) -> Value:
    shape = (0, *(max(dim.dim_value, 0) for dim in item.shape.dim))
    return ops.full(shape, 0, dtype_of(item.elem_type))
