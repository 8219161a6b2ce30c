"""Where a thread is, and how threads work together."""

from collections.abc import Callable, Iterator
from itertools import cycle

from pumice.core.dtypes import UINT32, DType
from pumice.ir.kernel import Op
from pumice.ir.types import ThreadScope
from pumice.lang.frontend.decorators import function, static
from pumice.lang.memory import ScratchArray, shared, word
from pumice.lang.tracing import builder, features
from pumice.lang.value import IrValue, Position, select


def thread_index() -> IrValue:
    return IrValue(builder().pure(Op.THREAD, UINT32))


def group_index() -> IrValue:
    return IrValue(builder().pure(Op.GROUP, UINT32))


def barrier(scope: ThreadScope = ThreadScope.WORKGROUP) -> None:
    builder().emit(Op.BARRIER, None, attribute=scope)


def shuffle_xor(value: IrValue, bits: int) -> IrValue:
    return IrValue(builder().emit(Op.SHUFFLE_XOR, value.dtype, value.instruction, word(bits)))


def shuffle(value: IrValue, lane: Position) -> IrValue:
    return IrValue(builder().emit(Op.SHUFFLE, value.dtype, value.instruction, word(lane)))


def _distances(lanes: int, stride: int, *values: IrValue) -> tuple[list[int], list[int]]:
    """Those between the lanes of a team that shuffles cross, and the others."""
    threads, subgroup = builder().threads, features().subgroup_size
    # Shuffles of other widths are a device feature of their own.
    shuffles = subgroup and threads % subgroup == 0 and all(x.dtype.itemsize == 4 for x in values)
    distances = [stride << bit for bit in range(lanes.bit_length() - 1)]
    near = [distance for distance in distances if shuffles and distance < subgroup]
    return near, distances[len(near) :]


def _board(dtype: DType) -> ScratchArray:
    return shared(dtype, builder().threads)


def alternating_boards() -> Callable[[DType], ScratchArray]:
    """For calls of `reduce_lanes` in a row. The barrier of each protects the board of the last."""
    turns: dict[DType, Iterator[ScratchArray]] = {}
    return lambda dtype: next(turns.setdefault(dtype, cycle(map(_board, [dtype] * 2))))


@function
def reduce_lanes(
    value: IrValue,
    combine: Callable[[IrValue, IrValue], IrValue],
    lanes: int,
    stride: int,
    boards: Callable[[DType], ScratchArray] = _board,
) -> IrValue:
    """Combine `value` over each team of `lanes` threads that lie `stride` apart.

    Both are powers of two. Every thread of the workgroup must call this, and gets its team's total.
    """
    near, far = _distances(lanes, stride, value)
    for distance in static(near):
        value = combine(value, shuffle_xor(value, distance))
    if far:
        thread, board = thread_index(), boards(value.dtype)
        # Each trip through shared memory joins up to eight threads.
        for start in static(range(0, len(far), 3)):
            distance, count = far[start], 1 << len(far[start : start + 3])
            if start:
                barrier()
            board[thread] = value
            barrier()
            first = thread & ~(distance * (count - 1))
            value = _pairwise(combine, [board[first + i * distance] for i in static(range(count))])
    return value


def _pairwise(combine: Callable[[IrValue, IrValue], IrValue], values: list[IrValue]) -> IrValue:
    while len(values) > 1:
        values = list(map(combine, values[::2], values[1::2]))
    return values[0]


Item = list[IrValue]


@function
def scan_lanes(
    item: Item, combine: Callable[[Item, Item], Item], nothing: Item, lanes: int, stride: int
) -> tuple[Item, Item]:
    """For teams as in `reduce_lanes`: the total of the lanes before this one, and that of all.

    `combine` gets its operands in order, so it need not commute.
    """
    thread, before = thread_index(), nothing
    near, far = _distances(lanes, stride, *item)
    for distance in static(near):
        other = [shuffle_xor(value, distance) for value in item]
        is_later = (thread & distance) != 0
        before = _either(is_later, combine(other, before), before)
        item = combine(_either(is_later, other, item), _either(is_later, item, other))
    boards = [shared(value.dtype, builder().threads) for value in item if far]
    for start in static(range(0, len(far), 3)):
        distance, count = far[start], 1 << len(far[start : start + 3])
        barrier()
        for board, value in zip(boards, item, strict=True):
            board[thread] = value
        barrier()
        first, earlier = thread & ~(distance * (count - 1)), nothing
        item = [board[first] for board in boards]
        for member in static(range(1, count)):
            earlier = _either(thread == first + member * distance, item, earlier)
            item = combine(item, [board[first + member * distance] for board in boards])
        before = combine(earlier, before)
    return before, item


def _either(condition: IrValue, yes: Item, no: Item) -> Item:
    return [select(condition, *pair) for pair in zip(yes, no, strict=True)]
