"""What the threads of a subgroup or of a group do together. All of them must make the call."""

import operator
from collections.abc import Callable
from typing import Any

from pumice.core.dtypes import BOOL, FLOAT64, INT32, UINT32, UINT64
from pumice.core.errors import CompileError
from pumice.ir.kernel import Op
from pumice.lang import threads
from pumice.lang.frontend.decorators import function, static
from pumice.lang.math import arithmetic
from pumice.lang.memory import shared
from pumice.lang.tracing import builder
from pumice.lang.user.context import context, group_size, subgroup_size
from pumice.lang.user.scalars import Scalar, bare, by_lanes, common, wrap
from pumice.lang.value import IrValue, Position, index, select

Combine = Callable[[IrValue, IrValue], IrValue]
_COMBINE: dict[str, Combine] = {
    "sum": operator.add,
    "product": operator.mul,
    "min": arithmetic.minimum,
    "max": arithmetic.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}


def barrier() -> None:
    """Wait for the whole group. What it wrote to shared arrays before shows afterwards."""
    context()
    threads.barrier()


def _moved(op: Op, x: IrValue, lane: Position) -> IrValue:
    """Devices shuffle 32 bits."""
    if x.dtype == FLOAT64:
        return _moved(op, x.bitcast(UINT64), lane).bitcast(FLOAT64)
    if x.dtype.itemsize == 8:
        low, high = (_moved(op, part.cast(UINT32), lane).cast(x.dtype) for part in (x, x >> 32))
        return high << 32 | low
    word = x if x.dtype.itemsize == 4 else x.cast(INT32)
    operands = word.instruction, index(lane).instruction
    return IrValue(builder().emit(op, word.dtype, *operands)).cast(x.dtype)


def _shuffle(op: Op, x: Any, lane: Any) -> Any:
    if common(lane).kind not in "iu":
        raise CompileError("a lane is an integer")
    within = bare(lane, common(lane)).cast(UINT32) & subgroup_size() - 1
    return by_lanes(lambda one: wrap(_moved(op, bare(one, common(one)), within)), x)


def shuffle(x: Any, lane: Any) -> Any:
    """`x` of another thread of the subgroup. Lanes wrap round."""
    return _shuffle(Op.SHUFFLE, x, lane)


def shuffle_xor(x: Any, bits: Any) -> Any:
    """`x` of the lane whose number differs from this one's in `bits`."""
    return _shuffle(Op.SHUFFLE_XOR, x, bits)


def _prepared(x: Any, how: str) -> tuple[IrValue, Combine]:
    if how not in _COMBINE:
        raise CompileError(f"{how!r} is not one of {', '.join(map(repr, _COMBINE))}")
    if (dtype := common(x)).kind == "f" and how in ("and", "or", "xor"):
        raise CompileError(f"{how!r} is not defined for {dtype}")
    return bare(x, INT32 if dtype == BOOL and how in ("sum", "product") else dtype), _COMBINE[how]


def subgroup_reduce(x: Any, how: str = "sum") -> Scalar:
    """Every thread gets the total."""
    total, combine = _prepared(x, how)
    for bit in range(subgroup_size().bit_length() - 1):
        total = combine(total, _moved(Op.SHUFFLE_XOR, total, 1 << bit))
    return wrap(total)


def subgroup_scan(x: Any, how: str = "sum") -> Scalar:
    """The total of the lanes up to this one, which is part of it."""
    (total, combine), size = _prepared(x, how), subgroup_size()
    lane = threads.thread_index() % size
    for reach in (1 << bit for bit in range(size.bit_length() - 1)):
        earlier = _moved(Op.SHUFFLE, total, (lane - reach) % size)
        total = select(lane >= reach, combine(earlier, total), total)
    return wrap(total)


def ballot(condition: Any) -> Scalar:
    """A bit for each lane where `condition` holds: uint32, or uint64 for larger subgroups."""
    dtype = UINT32 if (size := subgroup_size()) <= 32 else UINT64
    own = bare(condition, BOOL).cast(dtype) << (threads.thread_index() % size).cast(dtype)
    return subgroup_reduce(own, "or")


@function
def _scanned(total: IrValue, combine: Combine, count: int, *, last: bool) -> IrValue:
    thread, dtype = threads.thread_index(), total.dtype
    board = shared(INT32 if dtype == BOOL else dtype, count)
    for reach in static(1 << bit for bit in range((count - 1).bit_length() + last)):
        threads.barrier()
        board[thread] = total.cast(INT32 if dtype == BOOL else dtype)
        threads.barrier()
        if reach >= count:
            total = board[count - 1].cast(dtype)
        elif thread >= reach:
            total = combine(board[thread - reach].cast(dtype), total)
    return total


def group_scan(x: Any, how: str = "sum") -> Scalar:
    """The total of the threads up to this one, which is part of it, by `local_index`."""
    return wrap(_scanned(*_prepared(x, how), group_size(), last=False))


def group_reduce(x: Any, how: str = "sum") -> Scalar:
    """Every thread gets the total. Groups of a power of two are the fastest."""
    (value, combine), count = _prepared(x, how), group_size()
    if count & count - 1 or value.dtype == BOOL:
        return wrap(_scanned(value, combine, count, last=True))
    threads.barrier()  # in a loop, the last total may still be being read
    return wrap(threads.reduce_lanes(value, combine, count, 1))
