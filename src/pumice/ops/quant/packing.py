"""Small integers, several to a word along the last axis. The first has the lowest bits."""

from functools import reduce
from operator import or_

from pumice.core.dtypes import FLOAT32, INT32, UINT32
from pumice.graph.value import Operand, Value, constant, elementwise, reshape
from pumice.ops.arithmetic import bitcast, convert, optimization_barrier
from pumice.ops.shaping import pad, slice_axis


def shift_left(x: Value, count: Operand) -> Value:
    return elementwise("shift_left", x, count)


def shift_right(x: Value, count: Operand) -> Value:
    return elementwise("shift_right", x, count)


def pack(fields: Value, bits: int) -> Value:
    """The low `bits` of each of `fields`, in words of uint32. Zeros fill the last of a row."""
    count, axis = 32 // bits, fields.ndim - 1
    fields = pad(fields & (2**bits - 1), [(0, 0)] * axis + [(0, -fields.shape[axis] % count)])
    columns = (slice_axis(fields, axis, i, fields.shape[axis], count) for i in range(count))
    return reduce(or_, (shift_left(convert(x, UINT32), i * bits) for i, x in enumerate(columns)))


def unpack_less(words: Value, bits: int, zero: Operand) -> Value:
    """Unsigned fields of uint32 [..., 1, 1] less a whole `zero`, as float32 [..., 2, fields].

    A field that is masked where it lies, under the right exponent, is a float: itself plus a power
    of two. That takes half the instructions of shifting and converting it.
    """
    starts = range(0, 16, bits)
    halves = shift_right(words, constant([[0], [16]], UINT32))
    masks = constant([2**bits - 1 << start for start in starts], UINT32)
    powers = optimization_barrier(constant([2.0 ** (23 - start) for start in starts], FLOAT32))
    return bitcast(halves & masks | bitcast(powers, UINT32), FLOAT32) - (powers + zero)


def unpack(words: Value, bits: int) -> Value:
    """[..., n, 1] gives int32 [..., n * fields], with a sign if the dtype of `words` has one."""
    spare = 8 * words.dtype.itemsize - bits
    above = constant(list(range(spare, -1, -bits)), words.dtype)
    fields = convert(shift_right(shift_left(words, above), spare), INT32)
    return reshape(fields, (*words.shape[:-2], words.shape[-2] * above.shape[0]))
