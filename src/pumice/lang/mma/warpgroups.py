"""The tile matmul on warpgroups: four subgroups multiply K-tiles that stay in shared memory.

The threads go on meanwhile, and fill later stages of the shared tiles, which form a ring.
"""

from pumice.core.dtypes import BFLOAT16, DType
from pumice.ir.kernel import Op, WarpgroupMma
from pumice.ir.types import VECTOR_BYTES
from pumice.lang.memory import ScratchArray, word
from pumice.lang.mma.subgroups import HeldTile, MatrixSharedTile, Shelf, SubgroupSum
from pumice.lang.mma.tiles import Fetch, KTile, Method, Operand
from pumice.lang.threads import thread_index
from pumice.lang.tracing import builder
from pumice.lang.value import IrValue, Position, index

_ROWS, _THREADS = 64, 128
_BLOCK = 8  # vectors of a line


def stage_bytes(k_tile: KTile, itemsize: int) -> int:
    return k_tile.lines * k_tile.length * itemsize


class RingSharedTile(MatrixSharedTile):
    """Each of its stages is laid out as `WarpgroupMma` says. `stage` is the one that is in use."""

    def __init__(self, k_tile: KTile, dtype: DType, limbs: int, place: Shelf) -> None:
        super().__init__(k_tile, dtype, limbs, place)
        self.stage: Position = 0
        self._fetched: list[tuple[IrValue, IrValue, list[IrValue]]] = []

    def _start(self, limb: int) -> Position:
        blocks, rest = divmod(limb * self.per_line, _BLOCK)
        size = stage_bytes(self.k_tile, self.limbs * self.limb.itemsize) // VECTOR_BYTES
        return self.stage * size + (self.place.start + blocks * self.k_tile.lines * _BLOCK + rest)

    def _index(self, line: Position, vector: Position, limb: int) -> Position:
        vector = index(vector + limb * self.per_line)
        within = vector % _BLOCK ^ line % _BLOCK
        return self._start(0) + (vector // _BLOCK * self.k_tile.lines + line) * _BLOCK + within

    def fetch(self, read: Fetch) -> None:
        self._fetched = []
        self._each(lambda _, y, x: self._fetched.append((y, x, read(y, x))))

    def commit(self) -> None:
        for line, vector, lanes in self._fetched:
            self.put(line, vector, lanes)

    def _store(self, position: Position, words: IrValue) -> None:
        """What is stored as it was loaded need not pass through registers."""
        memory, source = self.place.array.memory, words.instruction.operands[0]
        if self.limb != BFLOAT16 and words.instruction.op is Op.BITCAST and source.op is Op.LOAD:
            builder().emit(Op.COPY, None, memory, word(position), *source.operands)
        else:
            self.place.array[position] = words

    def corner(self, offset: Position, limb: int) -> Position:
        """The vector at which the rows or columns from `offset` begin."""
        along = offset * _BLOCK if self.k_tile.k_major else offset // self.width * self.k_tile.lines
        return self._start(limb) + along


def await_commits(pending: int) -> None:
    """Ends a batch of commits. Afterwards all have arrived, but for the last `pending` batches."""
    builder().emit(Op.AWAIT_COPIES, None, attribute=pending)


class WarpgroupSum(SubgroupSum):
    """Each subgroup holds one row of matrices, across the whole tile."""

    def add(self, left: Operand, right: Operand) -> None:
        """It only starts the matmul."""
        assert isinstance(left, RingSharedTile | HeldTile) and isinstance(right, RingSharedTile)
        k_tile, row = right.k_tile, thread_index() // _THREADS * _ROWS
        own = k_tile if isinstance(left, HeldTile) else left.k_tile
        steps = k_tile.k_size // (2 * right.width)
        how = WarpgroupMma(left.limb, steps, own.lines, own.k_major, k_tile.lines, k_tile.k_major)
        for m, n in self.pairs(left, right):
            a = left.arrays[m].memory if isinstance(left, HeldTile) else word(left.corner(row, m))
            operands = (self.totals.memory, right.place.array.memory, a, word(right.corner(0, n)))
            builder().emit(Op.WARPGROUP_PRODUCT, None, *operands, attribute=how)

    def settle(self, pending: int = 0) -> None:
        """Wait for all but the last `pending` calls of `add`."""
        products = pending * (3 if self.tiling.method is Method.BF16X3 else 1)
        builder().emit(Op.AWAIT_MMA, None, self.totals.memory, attribute=products)

    def set_aside(self, aside: ScratchArray) -> None:
        self.settle()
        super().set_aside(aside)
