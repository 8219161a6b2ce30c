"""Lays a matmul's shared tiles out in shared memory, for each method."""

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT16, INT8, INT32, DType
from pumice.lang.mma import registers, subgroups, warpgroups
from pumice.lang.mma.tiles import KTile, Method, SharedTile, Sum, Tiling
from pumice.lang.tracing import features

ITEMSIZE = {Method.INT8: 1, Method.FP16: 2, Method.BF16X3: 4}
"""The bytes of an operand's element on matrices, with all its limbs."""


def _k_tiles(tiling: Tiling, k_major: tuple[bool, bool]) -> list[KTile]:
    pairs = zip((tiling.rows, tiling.columns), k_major, strict=True)
    return [KTile(extent, tiling.k_size, along, tiling.packing) for extent, along in pairs]


def limbs(method: Method) -> int:
    return 2 if method is Method.BF16X3 else 1


def limb_dtype(method: Method) -> DType:
    if method is Method.BF16X3:
        return features().limb_dtype or FLOAT16
    return INT8 if method is Method.INT8 else FLOAT16


def shared_tile_bytes(k_tile: KTile, method: Method, stages: int = 0) -> int:
    """Only on warpgroups are there `stages`."""
    if method is Method.REGISTERS:
        return registers.shared_tile_bytes(k_tile)
    if stages:
        return stages * warpgroups.stage_bytes(k_tile, ITEMSIZE[method])
    return subgroups.shared_tile_bytes(k_tile, ITEMSIZE[method])


def shared_bytes(tiling: Tiling, k_major: tuple[bool, bool]) -> int:
    k_tiles = _k_tiles(tiling, k_major)
    return sum(shared_tile_bytes(k_tile, tiling.method, tiling.stages) for k_tile in k_tiles)


def matrix_tile(
    k_tile: KTile, tiling: Tiling, place: subgroups.Shelf
) -> subgroups.MatrixSharedTile:
    kind = warpgroups.RingSharedTile if tiling.stages else subgroups.MatrixSharedTile
    return kind(k_tile, limb_dtype(tiling.method), limbs(tiling.method), place)


def matrix_sum(tiling: Tiling, board: subgroups.Shelf, dtype: DType) -> subgroups.SubgroupSum:
    kind = warpgroups.WarpgroupSum if tiling.stages else subgroups.SubgroupSum
    return kind(tiling, board, dtype)


def stage(
    tiling: Tiling, k_major: tuple[bool, bool], dtype: DType
) -> tuple[tuple[SharedTile, SharedTile], Sum]:
    """The shared tiles of operands of `dtype`, and their sum. That drains through their memory."""
    method, (left, right) = tiling.method, _k_tiles(tiling, k_major)
    wide = INT32 if dtype == INT8 else dtypes.working(dtype)
    if method is Method.REGISTERS or (shape := features().subgroup_matrix) is None:
        total = registers.RegisterSum(tiling, wide)
        return (registers.shared_tile(left, dtype), registers.shared_tile(right, dtype)), total
    board = subgroups.board_bytes(tiling.threads, subgroups.least_strip(shape), shape)
    shelf = subgroups.shelf(max(board, shared_bytes(tiling, k_major)))
    rest = shelf.after(shared_tile_bytes(left, method, tiling.stages))
    shared_tiles = matrix_tile(left, tiling, shelf), matrix_tile(right, tiling, rest)
    return shared_tiles, matrix_sum(tiling, shelf, wide)
