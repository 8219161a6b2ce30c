"""Lays a matmul's shared tiles out in shared memory, for each method."""

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT16, DType
from pumice.lang.mma import registers, subgroups, warpgroups
from pumice.lang.mma.tiles import KTile, Method, SharedTile, Sum, Tiling
from pumice.lang.tracing import features


def _k_tiles(tiling: Tiling, k_major: tuple[bool, bool]) -> list[KTile]:
    pairs = zip((tiling.rows, tiling.columns), k_major, strict=True)
    return [KTile(extent, tiling.k_size, along, tiling.is_paired) for extent, along in pairs]


def limbs(method: Method) -> int:
    return 2 if method is Method.BF16X3 else 1


def shared_tile_bytes(k_tile: KTile, method: Method) -> int:
    if method is Method.REGISTERS:
        return registers.shared_tile_bytes(k_tile)
    return subgroups.shared_tile_bytes(k_tile, limbs(method))


def shared_bytes(tiling: Tiling, k_major: tuple[bool, bool]) -> int:
    return sum(_all_stages(k_tile, tiling) for k_tile in _k_tiles(tiling, k_major))


def _all_stages(k_tile: KTile, tiling: Tiling) -> int:
    if tiling.stages == 1:
        return shared_tile_bytes(k_tile, tiling.method)
    return tiling.stages * warpgroups.stage_bytes(k_tile, limbs(tiling.method))


def limb_dtype(method: Method) -> DType:
    return (features().limb_dtype or FLOAT16) if method is Method.BF16X3 else FLOAT16


def stage(
    tiling: Tiling, k_major: tuple[bool, bool], dtype: DType
) -> tuple[tuple[SharedTile, SharedTile], Sum]:
    """The shared tiles of operands of `dtype`, and their sum. That drains through their memory."""
    method, (left, right) = tiling.method, _k_tiles(tiling, k_major)
    if method is Method.REGISTERS or (shape := features().subgroup_matrix) is None:
        total = registers.RegisterSum(tiling, dtypes.working(dtype))
        return (registers.shared_tile(left, dtype), registers.shared_tile(right, dtype)), total
    board = subgroups.board_bytes(tiling.threads, subgroups.least_strip(shape), shape)
    shelf = subgroups.shelf(max(board, shared_bytes(tiling, k_major)))
    kind = (limb_dtype(method), limbs(method))
    is_ring = tiling.stages > 1
    shared_tile = warpgroups.RingSharedTile if is_ring else subgroups.MatrixSharedTile
    shared_tiles = (
        shared_tile(left, *kind, shelf),
        shared_tile(right, *kind, shelf.after(_all_stages(left, tiling))),
    )
    return shared_tiles, (warpgroups.WarpgroupSum if is_ring else subgroups.SubgroupSum)(
        tiling, shelf
    )
