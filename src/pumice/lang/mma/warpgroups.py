"""The tile product on warpgroups: four subgroups multiply slabs that stay in shared memory.

The threads go on meanwhile, and fill later stages of the panels, which form a ring.
"""

from pumice.core.dtypes import FLOAT16, DType
from pumice.ir.kernel import Op, Product
from pumice.ir.types import VECTOR_BYTES
from pumice.lang.memory import Array, word
from pumice.lang.mma.subgroups import WIDTH, MatrixPanel, Shelf, SubgroupSum
from pumice.lang.mma.tiles import Fetch, Method, Panel, Slab
from pumice.lang.threads import thread_index
from pumice.lang.tracing import builder
from pumice.lang.value import Position, Value, index

_ROWS, _THREADS = 64, 128
_BLOCK = 8  # vectors of a line


def stage_bytes(slab: Slab, pieces: int) -> int:
    return slab.lines * pieces * slab.length // WIDTH * VECTOR_BYTES


class RingPanel(MatrixPanel):
    """Each of its stages is laid out as `Product` says. `stage` is the one that is in use."""

    def __init__(self, slab: Slab, dtype: DType, pieces: int, place: Shelf) -> None:
        super().__init__(slab, dtype, pieces, place)
        self.stage: Position = 0
        self._fetched: list[tuple[Value, Value, list[Value]]] = []

    def _start(self, piece: int) -> Position:
        blocks, rest = divmod(piece * self.per_line, _BLOCK)
        size = stage_bytes(self.slab, self.pieces) // VECTOR_BYTES
        return self.stage * size + (self.place.start + blocks * self.slab.lines * _BLOCK + rest)

    def _index(self, line: Position, vector: Position, piece: int) -> Position:
        vector = index(vector + piece * self.per_line)
        within = vector % _BLOCK ^ line % _BLOCK
        return self._start(0) + (vector // _BLOCK * self.slab.lines + line) * _BLOCK + within

    def fetch(self, read: Fetch) -> None:
        self._fetched = []
        self._each(lambda _, y, x: self._fetched.append((y, x, read(y, x))))

    def commit(self) -> None:
        for line, vector, lanes in self._fetched:
            self.put(line, vector, lanes)

    def _store(self, position: Position, words: Value) -> None:
        """What is stored as it was loaded need not pass through registers."""
        memory, source = self.place.array.memory, words.instruction.operands[0]
        if self.piece == FLOAT16 and words.instruction.op is Op.BITCAST and source.op is Op.LOAD:
            builder().emit(Op.COPY, None, memory, word(position), *source.operands)
        else:
            self.place.array[position] = words

    def corner(self, offset: Position, piece: int) -> Position:
        """The vector at which the rows or columns from `offset` begin."""
        along = offset * _BLOCK if self.slab.along_depth else offset // WIDTH * self.slab.lines
        return self._start(piece) + along


def await_commits(pending: int) -> None:
    """Ends a batch of commits. Afterwards all have arrived, but for the last `pending` batches."""
    builder().emit(Op.AWAIT_COPIES, None, attribute=pending)


class WarpgroupSum(SubgroupSum):
    """Each subgroup holds one row of matrices, across the whole tile."""

    def add(self, left: Panel, right: Panel) -> None:
        """It only starts the product."""
        assert isinstance(left, RingPanel) and isinstance(right, RingPanel)
        how = Product(left.piece, left.slab.depth, left.slab.along_depth, right.slab.along_depth)
        row = thread_index() // _THREADS * _ROWS
        for m, n in self.pairs(left, right):
            corners = (word(left.corner(row, m)), word(right.corner(0, n)))
            memories = (self._totals.memory, left.place.array.memory)
            builder().emit(Op.WARPGROUP_PRODUCT, None, *memories, *corners, attribute=how)

    def settle(self, pending: int = 0) -> None:
        """Wait for all but the last `pending` calls of `add`."""
        products = pending * (3 if self._tiling.method is Method.PIECES else 1)
        builder().emit(Op.AWAIT_PRODUCTS, None, self._totals.memory, attribute=products)

    def set_aside(self, aside: Array) -> None:
        self.settle()
        super().set_aside(aside)
