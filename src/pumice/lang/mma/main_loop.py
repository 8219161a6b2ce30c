"""The main loop of a tile matmul, in which later K-tiles are read while one is multiplied."""

from collections.abc import Callable, Sequence

from pumice.lang.frontend.decorators import function, rolled, static
from pumice.lang.mma.subgroups import SubgroupSum
from pumice.lang.mma.tiles import SharedTile, Sum, Tiling
from pumice.lang.mma.warpgroups import RingSharedTile, WarpgroupSum, await_commits
from pumice.lang.threads import barrier
from pumice.lang.value import Position, index, select

KTiles = tuple[Position, Position]
"""The first, and the one after the last. There is at least one."""
FetchKTile = Callable[[Position], None]


def accumulate(
    tiling: Tiling,
    shared_tiles: Sequence[SharedTile],
    total: Sum,
    fetch: FetchKTile,
    k_tiles: KTiles,
    period: int,
) -> None:
    """Sum over `k_tiles`. Sums on matrices are set aside each `period` K-tiles, if any."""
    drifting = total if period and isinstance(total, SubgroupSum) else None
    aside = drifting.reserve() if drifting else None

    @function
    def steady(k_tile: Position) -> None:
        if drifting and aside and index(k_tile) % period == 0:
            drifting.set_aside(aside)

    total.clear()
    if isinstance(total, WarpgroupSum):
        _in_a_ring(tiling.stages, shared_tiles, total, fetch, k_tiles, steady)
    else:
        _in_turns(shared_tiles, total, fetch, k_tiles, steady)
    barrier()
    if drifting and aside:
        drifting.take_back(aside)


def _commit(shared_tiles: Sequence[SharedTile]) -> None:
    for shared_tile in shared_tiles:
        shared_tile.commit()


@function
def _in_turns(
    shared_tiles: Sequence[SharedTile],
    total: Sum,
    fetch: FetchKTile,
    k_tiles: KTiles,
    steady: FetchKTile,
) -> None:
    first, stop = k_tiles
    fetch(first)
    _commit(shared_tiles)
    barrier()
    for k_tile in rolled(first + 1, stop):
        fetch(k_tile)
        total.add(*shared_tiles)
        barrier()
        _commit(shared_tiles)
        steady(k_tile)
        barrier()
    total.add(*shared_tiles)


def _turned(shared_tiles: Sequence[SharedTile], stage: Position) -> Sequence[SharedTile]:
    for shared_tile in shared_tiles:
        assert isinstance(shared_tile, RingSharedTile)
        shared_tile.stage = stage
    return shared_tiles


@function
def _in_a_ring(
    stages: int,
    shared_tiles: Sequence[SharedTile],
    total: WarpgroupSum,
    fetch: FetchKTile,
    k_tiles: KTiles,
    steady: FetchKTile,
) -> None:
    """Two stages are being multiplied at any time, and the others filled."""
    (first, stop), lead = k_tiles, stages - 2
    for ahead in static(range(lead)):
        if ahead:
            await_commits(lead)
        if first + ahead < stop:
            fetch(first + ahead)
            _commit(_turned(shared_tiles, (first + ahead) % stages))
    for k_tile in rolled(first, stop):
        fetch(select(k_tile + lead < stop, k_tile + lead, k_tile))
        await_commits(lead - 1)
        barrier()
        total.add(*_turned(shared_tiles, k_tile % stages))
        if k_tile + lead < stop:
            _commit(_turned(shared_tiles, (k_tile + lead) % stages))
        total.settle(1)
        steady(k_tile + 1)
    total.settle()
