"""The loop of a tile product, in which later slabs are read while one is multiplied."""

from collections.abc import Callable, Sequence

from pumice.lang.frontend.decorators import function, rolled, static
from pumice.lang.mma.subgroups import SubgroupSum
from pumice.lang.mma.tiles import Panel, Sum, Tiling
from pumice.lang.mma.warpgroups import RingPanel, WarpgroupSum, await_commits
from pumice.lang.threads import barrier
from pumice.lang.value import Position, index, select

Slabs = tuple[Position, Position]
"""The first, and the one after the last. There is at least one."""
FetchSlab = Callable[[Position], None]


def sweep(
    tiling: Tiling, panels: Sequence[Panel], total: Sum, fetch: FetchSlab, slabs: Slabs, period: int
) -> None:
    """Sum the products of `slabs`. Sums on matrices are set aside each `period` slabs, if any."""
    drifting = total if period and isinstance(total, SubgroupSum) else None
    aside = drifting.reserve() if drifting else None

    @function
    def steady(slab: Position) -> None:
        if drifting and aside and index(slab) % period == 0:
            drifting.set_aside(aside)

    total.clear()
    if isinstance(total, WarpgroupSum):
        _in_a_ring(tiling.stages, panels, total, fetch, slabs, steady)
    else:
        _in_turns(panels, total, fetch, slabs, steady)
    barrier()
    if drifting and aside:
        drifting.take_back(aside)


def _commit(panels: Sequence[Panel]) -> None:
    for panel in panels:
        panel.commit()


@function
def _in_turns(
    panels: Sequence[Panel], total: Sum, fetch: FetchSlab, slabs: Slabs, steady: FetchSlab
) -> None:
    first, stop = slabs
    fetch(first)
    _commit(panels)
    barrier()
    for slab in rolled(first + 1, stop):
        fetch(slab)
        total.add(*panels)
        barrier()
        _commit(panels)
        steady(slab)
        barrier()
    total.add(*panels)


def _turned(panels: Sequence[Panel], stage: Position) -> Sequence[Panel]:
    for panel in panels:
        assert isinstance(panel, RingPanel)
        panel.stage = stage
    return panels


@function
def _in_a_ring(
    stages: int,
    panels: Sequence[Panel],
    total: WarpgroupSum,
    fetch: FetchSlab,
    slabs: Slabs,
    steady: FetchSlab,
) -> None:
    """Two stages are being multiplied at any time, and the others filled."""
    (first, stop), lead = slabs, stages - 2
    for ahead in static(range(lead)):
        if ahead:
            await_commits(lead)
        if first + ahead < stop:
            fetch(first + ahead)
            _commit(_turned(panels, (first + ahead) % stages))
    for slab in rolled(first, stop):
        fetch(select(slab + lead < stop, slab + lead, slab))
        await_commits(lead - 1)
        barrier()
        total.add(*_turned(panels, slab % stages))
        if slab + lead < stop:
            _commit(_turned(panels, (slab + lead) % stages))
        total.settle(1)
        steady(slab + 1)
    total.settle()
