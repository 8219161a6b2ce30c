"""The tile matmul: a group multiplies strips of two matrices, on tensor cores where it can."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT16, UINT32, DType
from pumice.core.errors import CompileError
from pumice.lang import threads
from pumice.lang.frontend.decorators import function, rolled
from pumice.lang.frontend.frames import Visits
from pumice.lang.mma import staging, subgroups
from pumice.lang.mma.tiles import Method, SharedTile, Sum, Tiling
from pumice.lang.tracing import features
from pumice.lang.user.context import context, group_size, signed
from pumice.lang.user.scalars import bare, common, wrap
from pumice.lang.user.tensors import Tensor
from pumice.lang.value import IrValue, Position, index

_ALONG_DEPTH = (True, False)  # row-major operands
_MOST_SUMS = 128  # of a thread


def _tiling(rows: int, columns: int, dtype: DType) -> Tiling:
    count, shape = group_size(), features().subgroup_matrix
    ways = [(Method.REGISTERS, 16, 1, 4, 4)]
    if shape and dtype == FLOAT16:
        ways.insert(0, (Method.FP16, 32, shape.threads, shape.rows, subgroups.least_strip(shape)))
    for method, k_size, team, height, width in ways:
        parts = itertools.product(range(height, rows + 1, height), range(width, columns + 1, width))
        for down, across in sorted(parts, key=sum):
            is_whole = rows % down == 0 == columns % across
            if is_whole and down * across * count == rows * columns * team:
                return Tiling(method, rows, columns, k_size, count, down, across)
    raise CompileError(f"{count} threads cannot share a tile of {rows}x{columns} in blocks of 4x4")


def tile_product(
    left: Tensor, right: Tensor, row: Any, column: Any, shape: tuple[int, int]
) -> Iterable[tuple[Any, Any, Any]]:
    """The tile of `left @ right` that begins at `row` and `column`, for a `for` to go over.

    Each thread gets its share as `(i, j, value)`, with nothing from beyond the matmul's edges.
    """
    if not all(isinstance(x, Tensor) and x.ndim == 2 for x in (left, right)):
        raise CompileError("a tile matmul takes two matrices that are `pl.Tensor`s")
    if not all(isinstance(size, int) and size > 0 for size in shape):
        raise CompileError("the shape of a tile is two positive ints, known while compiling")
    if shape[0] * shape[1] > _MOST_SUMS * group_size():
        raise CompileError(f"a tile has at most {_MOST_SUMS} elements for each thread")
    dtype = dtypes.working(left.dtype)
    if dtype != dtypes.working(right.dtype) or dtype.itemsize < 4:
        raise CompileError(f"there is no tile matmul of {left.dtype} and {right.dtype}")
    held = FLOAT16 if left.dtype == right.dtype == FLOAT16 else dtype
    corner = [bare(x, common(x)).cast(UINT32) for x in (row, column)]
    shared_tiles, total = staging.stage(tiling := _tiling(*shape, held), _ALONG_DEPTH, held)
    context().check(index(left.extent(1)) == right.extent(0), f"{left.name} @ {right.name}")
    _multiply(tiling, (left, right), corner, shared_tiles, total)

    def visit(body: Callable[[Any], None]) -> None:
        total.drain(partial(_hand_out, body, corner, (left.extent(0), right.extent(1))), 4)

    return Visits(visit)


@function
def _multiply(
    tiling: Tiling,
    operands: Sequence[Tensor],
    corner: Sequence[IrValue],
    shared_tiles: Sequence[SharedTile],
    total: Sum,
) -> None:
    total.clear()
    for start in rolled(0, operands[0].extent(1), tiling.k_size):
        origins = (corner[0], start), (start, corner[1])
        for x, shared_tile, origin in zip(operands, shared_tiles, origins, strict=True):
            shared_tile.fetch(partial(_vector, x, origin, shared_tile.width))
        threads.barrier()
        for shared_tile in shared_tiles:
            shared_tile.commit()
        threads.barrier()
        total.add(*shared_tiles)
    threads.barrier()


def _vector(
    x: Tensor, origin: Sequence[Position], width: int, line: Position, vector: Position
) -> list[IrValue]:
    i, first = origin[0] + line, origin[1] + vector * width
    return [x.or_zero(index(i), index(first + lane)) for lane in range(width)]


@function
def _hand_out(
    body: Callable[[Any], None],
    corner: Sequence[IrValue],
    extents: Sequence[Position],
    row: Position,
    vector: Position,
    sums: list[IrValue],
) -> None:
    i = corner[0] + row
    for lane, value in enumerate(sums):
        j = corner[1] + vector * len(sums) + lane
        if i < extents[0] and j < extents[1]:
            body((signed(i), signed(j), wrap(value)))
