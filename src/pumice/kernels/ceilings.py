"""Kernels that do nothing but copy or multiply, to find what a device can reach."""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from pumice.core.dtypes import FLOAT16, FLOAT32
from pumice.core.features import Features
from pumice.kernels.matmul import tile_shapes
from pumice.kernels.template import KernelPass, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.mma import staging
from pumice.lang.mma.tiles import Method, Tiling
from pumice.lang.mma.warpgroups import WarpgroupSum, await_commits
from pumice.lang.value import IrValue, Position

_THREADS = 128
_COPIED = 4 << 20  # for each multiprocessor: far more than its share of any cache
_GROUPS = 16
_CHAINS, _STEPS, _TURNS = 16, 16, 256


@dataclass(frozen=True)
class Probe:
    launch: KernelPass
    bytes: int
    """Of each of its buffers."""
    amount: int
    """The bytes that it moves, or its floating-point operations."""


def copying(device: Features) -> Probe:
    size = min(_COPIED * device.performance.cores, device.max_allocation // _COPIED * _COPIED)

    def body(group: IrValue) -> None:
        index = group * _THREADS + pl.thread_index()
        pl.tensor("target", FLOAT32).store(index, pl.tensor("source", FLOAT32).load(index, 4))

    return Probe(launch("copy", _THREADS, size // 16 // _THREADS, device, body), size, 2 * size)


def multiplying(device: Features) -> Probe:
    groups = _GROUPS * device.performance.cores
    work = groups * _THREADS * _CHAINS * _STEPS * _TURNS
    return Probe(launch("fma", _THREADS, groups, device, _chains), 4 * groups * _THREADS, 2 * work)


@pl.function
def _chains(group: IrValue) -> None:
    factor = pl.thread_index().cast(FLOAT32) / (2.0 * _THREADS)
    totals = [factor + float(chain) for chain in range(_CHAINS)]
    for _ in rolled(0, _TURNS):
        for _step in pl.static(range(_STEPS)):
            totals = [pl.fma(total, factor, factor) for total in totals]
    pl.tensor("target", FLOAT32).store(group * _THREADS + pl.thread_index(), [reduce(add, totals)])


def multiplying_matrices(device: Features) -> Probe | None:
    """On matrices, whose operands never leave the multiprocessor."""
    tiling = tile_shapes.candidates(device, Method.FP16, (True, True))[0].tiling
    if tiling.method is not Method.FP16:
        return None
    groups = _GROUPS * device.performance.cores
    started = launch("mma", tiling.threads, groups, device, partial(_tile, tiling))
    work = groups * tiling.rows * tiling.columns * tiling.k_size * _TURNS
    return Probe(started, 4 * tiling.rows * tiling.columns * groups, 2 * work)


@pl.function
def _tile(tiling: Tiling, group: IrValue) -> None:
    (left, right), total = staging.stage(tiling, (True, True), FLOAT16)
    for shared_tile in (left, right):
        shared_tile.fetch(partial(_pattern, shared_tile.width))
        shared_tile.commit()
    if isinstance(total, WarpgroupSum):
        await_commits(0)
    pl.barrier()
    total.clear()
    for _ in rolled(0, _TURNS):
        total.add(left, right)
        if isinstance(total, WarpgroupSum):
            total.settle(1)
    if isinstance(total, WarpgroupSum):
        total.settle()
    pl.barrier()
    total.drain(partial(_store, tiling, group), 4)


def _pattern(width: int, line: Position, vector: Position) -> list[IrValue]:
    return [pl.index(line + vector).cast(FLOAT32) / 256.0] * width


def _store(
    tiling: Tiling, group: IrValue, row: Position, vector: Position, sums: list[IrValue]
) -> None:
    index = (group * tiling.rows + row) * tiling.columns + vector * len(sums)
    pl.tensor("target", FLOAT32).store(index, [reduce(add, sums)])
