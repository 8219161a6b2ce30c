"""Lays a product's panels out in shared memory, for each method."""

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT16, DType
from pumice.lang.mma import registers, subgroups, warpgroups
from pumice.lang.mma.tiles import Method, Panel, Slab, Sum, Tiling
from pumice.lang.tracing import features


def _slabs(tiling: Tiling, along_depth: tuple[bool, bool]) -> list[Slab]:
    pairs = zip((tiling.rows, tiling.columns), along_depth, strict=True)
    return [Slab(extent, tiling.depth, along, tiling.is_paired) for extent, along in pairs]


def pieces(method: Method) -> int:
    return 2 if method is Method.PIECES else 1


def panel_bytes(slab: Slab, method: Method) -> int:
    if method is Method.REGISTERS:
        return registers.panel_bytes(slab)
    return subgroups.panel_bytes(slab, pieces(method))


def shared_bytes(tiling: Tiling, along_depth: tuple[bool, bool]) -> int:
    return sum(_all_stages(slab, tiling) for slab in _slabs(tiling, along_depth))


def _all_stages(slab: Slab, tiling: Tiling) -> int:
    if tiling.stages == 1:
        return panel_bytes(slab, tiling.method)
    return tiling.stages * warpgroups.stage_bytes(slab, pieces(tiling.method))


def piece_dtype(method: Method) -> DType:
    return (features().matrix_pieces or FLOAT16) if method is Method.PIECES else FLOAT16


def stage(
    tiling: Tiling, along_depth: tuple[bool, bool], dtype: DType
) -> tuple[tuple[Panel, Panel], Sum]:
    """The panels of operands of `dtype`, and their sum. That drains through their memory."""
    method, (left, right) = tiling.method, _slabs(tiling, along_depth)
    if method is Method.REGISTERS or (shape := features().subgroup_matrix) is None:
        total = registers.RegisterSum(tiling, dtypes.working(dtype))
        return (registers.panel(left, dtype), registers.panel(right, dtype)), total
    board = subgroups.board_bytes(tiling.threads, subgroups.least_strip(shape), shape)
    shelf = subgroups.shelf(max(board, shared_bytes(tiling, along_depth)))
    kind = (piece_dtype(method), pieces(method))
    is_ring = tiling.stages > 1
    panel = warpgroups.RingPanel if is_ring else subgroups.MatrixPanel
    panels = panel(left, *kind, shelf), panel(right, *kind, shelf.after(_all_stages(left, tiling)))
    return panels, (warpgroups.WarpgroupSum if is_ring else subgroups.SubgroupSum)(tiling, shelf)
