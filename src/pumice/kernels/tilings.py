"""The tilings of a product, and the rule that picks one from its sizes and the device."""

import functools
import math
from dataclasses import dataclass, replace

from pumice.core.features import Features, MatrixShape
from pumice.lang.tiles import Method, Tiling


@dataclass(frozen=True)
class Candidate:
    tiling: Tiling
    rate: float
    """Multiply-adds a clock, on a multiprocessor that is kept full."""
    latency: float
    """Clocks for one slab, on a multiprocessor that has nothing else to do."""
    splits: bool = False
    """Whether it is worth a second kernel that splits the depth over workgroups."""


_REGISTERS, _SUBGROUP, _WORKGROUP = Method.REGISTERS, Method.SUBGROUP, Method.WORKGROUP

# Rates and latencies come from a fit of `estimate` to an H100's times for the products and
# convolutions of ResNet-50 and BERT, adjusted so that near ties fall as they were measured.
# On other cards only their ratios matter.
_CANDIDATES = (
    Candidate(Tiling(_WORKGROUP, 128, 256, 64, 256), 530, 1000),
    Candidate(Tiling(_WORKGROUP, 64, 64, 64, 128), 345, 550),
    Candidate(Tiling(_SUBGROUP, 128, 128, 32, 256, 64, 32), 400, 300),
    Candidate(Tiling(_SUBGROUP, 64, 64, 64, 128, 32, 32), 295, 300, splits=True),
    Candidate(Tiling(_SUBGROUP, 64, 64, 32, 128, 32, 32), 260, 400),
    Candidate(Tiling(_SUBGROUP, 32, 32, 64, 128, 16, 16), 170, 340, splits=True),
    Candidate(Tiling(_REGISTERS, 128, 128, 16, 256, 8, 8), 101, 900),
    Candidate(Tiling(_REGISTERS, 64, 128, 8, 128, 8, 8), 98, 610, splits=True),
    Candidate(Tiling(_REGISTERS, 128, 64, 8, 128, 8, 8), 94, 610),
    Candidate(Tiling(_REGISTERS, 32, 64, 32, 128, 4, 4), 54, 290, splits=True),
)
_JOIN_CLOCKS = 4500  # one more dispatch, and its barrier
_PARKING_CLOCKS = 0.5  # for each partial sum, on one multiprocessor
_FIXED_DEPTH = 32  # starting and storing a tile cost as much as this much more depth
_PARTS = (2, 4, 8, 16)


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    split: bool

    def __str__(self) -> str:
        tiling = self.candidate.tiling
        shape = f"{tiling.rows}x{tiling.columns}x{tiling.depth}"
        return f"{shape} on {tiling.method.value}" + ", split" * self.split


@functools.cache
def candidates(
    device: Features, method: Method, along_depth: tuple[bool, bool] | None
) -> list[Candidate]:
    """Those that the device can run, largest first. `along_depth` is None if nothing is staged."""
    found = []
    for candidate in _CANDIDATES:
        tiling = candidate.tiling
        if tiling.method is not method:
            continue
        if method is _SUBGROUP:
            if device.subgroup_matrix is None:
                continue
            tiling = _scaled(tiling, device.subgroup_matrix)
        staged = sum(map(tiling.panel_bytes, (tiling.rows, tiling.columns), along_depth or ()))
        fits = staged + tiling.sum_bytes(device) <= device.shared_bytes
        if fits and tiling.threads <= device.max_threads and _is_offered(tiling, device):
            found.append(replace(candidate, tiling=tiling))
    return found


def _scaled(tiling: Tiling, shape: MatrixShape) -> Tiling:
    """The same number of matrices for each subgroup, where they are not 16x16x16 on 32 threads."""
    return Tiling(
        tiling.method,
        tiling.rows // 16 * shape.rows,
        tiling.columns // 16 * shape.columns,
        tiling.depth // 16 * shape.depth,
        tiling.threads // 32 * shape.threads,
        tiling.part_rows // 16 * shape.rows,
        tiling.part_columns // 16 * shape.columns,
    )


def _is_offered(tiling: Tiling, device: Features) -> bool:
    if tiling.method is not _WORKGROUP:
        return True
    return any(
        shape.threads == tiling.threads
        and tiling.rows % shape.rows == tiling.columns % shape.columns == 0
        and tiling.depth % shape.depth == 0
        for shape in device.workgroup_matrices
    )


def estimate(choice: Choice, sizes: tuple[int, ...], device: Features) -> tuple[float, int]:
    """The clocks that a product of (batch, rows, columns, depth) takes, and in how many parts."""
    batch, rows, columns, depth = sizes
    candidate, tiling = choice.candidate, choice.candidate.tiling
    tiles = batch * -(-rows // tiling.rows) * -(-columns // tiling.columns)
    slabs, cores = -(-depth // tiling.depth), device.multiprocessors

    def clocks(parts: int) -> float:
        busy = -(-tiles * parts // cores) * tiling.rows * tiling.columns * tiling.depth
        slab = math.hypot(busy / candidate.rate, candidate.latency)
        joining = _JOIN_CLOCKS + _PARKING_CLOCKS * parts * batch * rows * columns / cores
        return (-(-slabs // parts) + _FIXED_DEPTH / tiling.depth) * slab + joining * choice.split

    options = [parts for parts in _PARTS if 2 * parts <= slabs] if choice.split else [1]
    return min(((clocks(parts), parts) for parts in options), default=(math.inf, 1))
