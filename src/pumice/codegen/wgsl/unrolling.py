"""WGSL has no hint to unroll, so the emitter spells loops out.

NVIDIA's driver takes minutes over a long stretch of code that reads and writes an array. So a local
array whose indices are then fixed becomes separate variables.
"""

import functools
from collections.abc import Mapping, Sequence

from pumice.ir.builder import UNSIGNED_FOLDS
from pumice.ir.kernel import Instruction, Op


def turns(loop: Instruction) -> range | None:
    """None unless it should be unrolled, and can be."""
    fixed = [bound.attribute for bound in loop.operands if bound.op is Op.CONSTANT]
    is_plain = len(fixed) == 3 and all(x.op is not Op.BREAK for x in loop.blocks[0])
    return range(*fixed) if loop.attribute and is_plain else None


def in_registers(accesses: Mapping[Instruction, Sequence[Instruction]]) -> set[Instruction]:
    """The local arrays whose every index has a `value`."""

    @functools.cache
    def is_fixed(x: Instruction) -> bool:
        if x.op is Op.FOR:
            return turns(x) is not None
        if x.op in (Op.DIVIDE, Op.REMAINDER) and not _is_divisor(x.operands[1]):
            return False
        return x.op is Op.CONSTANT or (x.op in UNSIGNED_FOLDS and all(map(is_fixed, x.operands)))

    arrays = (memory for memory in accesses if memory.op is Op.LOCAL)
    return {x for x in arrays if all(is_fixed(access.operands[1]) for access in accesses[x])}


def _is_divisor(x: Instruction) -> bool:
    return x.op is Op.CONSTANT and bool(x.attribute)


def value(x: Instruction, counters: Mapping[Instruction, int]) -> int:
    if fold := UNSIGNED_FOLDS.get(x.op):
        return fold(*(value(operand, counters) for operand in x.operands)) % 2**32
    return counters[x] if x.op is Op.FOR else int(x.attribute)
