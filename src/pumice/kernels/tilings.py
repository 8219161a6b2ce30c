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


_REGISTERS, _SUBGROUP, _WORKGROUP = Method.REGISTERS, Method.SUBGROUP, Method.WORKGROUP

# Measured on an H100. Other cards use only the ratios.
_CANDIDATES = (
    Candidate(Tiling(_WORKGROUP, 128, 256, 64, 256), 520, 900),
    Candidate(Tiling(_WORKGROUP, 128, 128, 64, 256), 450, 700),
    Candidate(Tiling(_WORKGROUP, 64, 64, 64, 128), 340, 500),
    Candidate(Tiling(_SUBGROUP, 128, 128, 32, 256, 64, 32), 380, 1000),
    Candidate(Tiling(_SUBGROUP, 64, 64, 32, 128, 32, 32), 260, 600),
    Candidate(Tiling(_SUBGROUP, 32, 32, 64, 128, 16, 16), 120, 500),
    Candidate(Tiling(_REGISTERS, 128, 128, 16, 256, 8, 8), 95, 2500),
    Candidate(Tiling(_REGISTERS, 128, 64, 8, 128, 8, 8), 90, 900),
    Candidate(Tiling(_REGISTERS, 64, 64, 16, 128, 8, 4), 75, 1000),
    Candidate(Tiling(_REGISTERS, 32, 32, 16, 64, 4, 4), 55, 600),
)
_JOIN_CLOCKS = 5000  # one more dispatch, and its barrier
_MOST_PARTS = 16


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
    slabs, parts, overhead = -(-depth // tiling.depth), 1, 0.0
    if choice.split:
        parts = max(1, min(_MOST_PARTS, 3 * device.multiprocessors // tiles, slabs // 4))
        overhead = _JOIN_CLOCKS + parts * batch * rows * columns / device.multiprocessors
    queued = -(-tiles * parts // device.multiprocessors)
    busy = queued * tiling.rows * tiling.columns * tiling.depth / candidate.rate
    return (-(-slabs // parts) + 2) * math.hypot(busy, candidate.latency) + overhead, parts
