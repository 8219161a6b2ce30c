"""The tilings of a product, and the rule that picks one from its sizes and the device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.core.features import Features, MatrixShape
from pumice.lang import subgroups
from pumice.lang.staging import shared_bytes
from pumice.lang.tiles import Method, Tiling


@dataclass(frozen=True)
class Candidate:
    tiling: Tiling
    rate: float
    """Multiply-adds a clock, on a multiprocessor that is kept full."""
    latency: float
    """Clocks for one slab, on a multiprocessor that has nothing else to do."""
    fixed: float
    """Starting and storing a tile cost as much as this much more depth."""
    resident: int
    """The workgroups that a multiprocessor runs at once."""
    splits: bool = False
    """Whether it is worth a second kernel that splits the depth over workgroups."""


_REGISTERS, _HALVES, _PIECES = Method.REGISTERS, Method.HALVES, Method.PIECES

# The figures are a fit of `estimate` to an H100's times for 27 products and convolutions, from
# ResNet-50, MobileNetV2 and transformers. On other cards only their ratios matter.
_CANDIDATES = (
    Candidate(Tiling(_HALVES, 128, 128, 64, 128, 64, 64), 760, 980, 160, 2, splits=True),
    Candidate(Tiling(_HALVES, 192, 128, 64, 384, 32, 64), 640, 160, 150, 1),
    Candidate(Tiling(_HALVES, 64, 64, 64, 128, 32, 32), 550, 1220, 110, 4, splits=True),
    Candidate(Tiling(_HALVES, 32, 32, 256, 128, 16, 16), 275, 1680, 165, 3),
    Candidate(Tiling(_PIECES, 128, 128, 32, 256, 64, 32), 205, 950, 70, 6, splits=True),
    Candidate(Tiling(_PIECES, 64, 64, 32, 128, 32, 32), 190, 1560, 45, 3),
    Candidate(Tiling(_PIECES, 64, 64, 64, 256, 16, 32), 180, 1890, 60, 2, splits=True),
    Candidate(Tiling(_PIECES, 32, 32, 128, 128, 16, 16), 96, 2740, 24, 4),
    Candidate(Tiling(_REGISTERS, 128, 64, 16, 128, 8, 8), 113, 1820, 22, 3, splits=True),
    Candidate(Tiling(_REGISTERS, 64, 64, 16, 128, 4, 8), 87, 1325, 11, 4),
    Candidate(Tiling(_REGISTERS, 32, 64, 32, 128, 4, 4), 55, 1310, 3, 4, splits=True),
)
_ON_WARPGROUPS = (  # fitted to seven products
    Candidate(Tiling(_HALVES, 128, 256, 64, 256, 16, 256, 4), 1530, 400, 300, 1),
    Candidate(Tiling(_HALVES, 128, 128, 64, 256, 16, 128, 3), 1300, 1070, 110, 2, splits=True),
    Candidate(Tiling(_HALVES, 64, 64, 64, 128, 16, 64, 4), 850, 420, 110, 3, splits=True),
    Candidate(Tiling(_PIECES, 128, 128, 32, 256, 16, 128, 3), 350, 1500, 30, 1, splits=True),
    Candidate(Tiling(_PIECES, 64, 64, 32, 128, 16, 64, 3), 190, 1100, 60, 3, splits=True),
)
_SMALLEST_ON_WARPGROUPS = 64
_DISPATCH_CLOCKS = 4500  # one more, and its barrier
_PARKING, _PACKING = 0.5, 0.25  # clocks of one multiprocessor, for a partial sum and for a byte
_JOINING = 200  # for each of many parts, which one thread reads in turn
_SLOW_OPERAND = {_REGISTERS: 0.2, _HALVES: 0.7, _PIECES: 0.4}  # what each adds to a slab's time
_MOST_SUMS = 64  # the registers that a thread can spare for them
_LEAST_IN_PIECES = 1 << 22
_SPLIT_MARGIN = 1.05  # the last of many waves costs less than `estimate` says
_PARTS = (2, 3, 4, 6, 8, 16, 26, 44, 64, 128, 256)


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    split: bool = False
    packed: bool = False

    def __str__(self) -> str:
        tiling = self.candidate.tiling
        shape = f"{tiling.rows}x{tiling.columns}x{tiling.depth} on {tiling.method.value}"
        shape += f", {tiling.stages} stages" * (tiling.stages > 1)
        return shape + ", split" * self.split + ", packed" * self.packed

    def parts(self, depth: int) -> list[int]:
        slabs = -(-depth // self.candidate.tiling.depth)
        return [parts for parts in _PARTS if 2 * parts <= slabs] if self.split else [1]


def offers(device: Features, method: Method) -> bool:
    has_matrices = device.subgroup_matrix is not None
    return method is _REGISTERS or (
        has_matrices and (method is _HALVES or bool(device.matrix_pieces))
    )


def is_worthwhile(method: Method, extents: Sequence[int]) -> bool:
    """Pieces are less exact than registers, and so are used only where there is time to gain."""
    return method is not _PIECES or math.prod(extents) >= _LEAST_IN_PIECES


@functools.cache
def candidates(
    device: Features, method: Method, along_depth: tuple[bool, bool], words: int = 1
) -> list[Candidate]:
    """Those of `method`, or else on registers, that the device runs. The first is for bulk.

    Each number takes `words` registers.
    """
    has_warpgroups = device.warpgroup_bytes and offers(device, method)
    found = [x for x in _ON_WARPGROUPS if has_warpgroups and x.tiling.method is method]
    most_rows = _SMALLEST_ON_WARPGROUPS - 1 if found else math.inf
    for candidate in _CANDIDATES:
        tiling = candidate.tiling
        if tiling.method is not method or not offers(device, method) or tiling.rows > most_rows:
            continue
        if method is _REGISTERS and tiling.part_rows * tiling.part_columns * words > _MOST_SUMS:
            continue
        if method is not _REGISTERS and device.subgroup_matrix:
            tiling = _scaled(tiling, device.subgroup_matrix)
        while shared_bytes(tiling, along_depth) * words > device.shared_bytes:
            tiling = replace(tiling, depth=tiling.depth // 2)
        if tiling.threads <= device.max_threads and _is_whole(tiling, device):
            found.append(replace(candidate, tiling=tiling))
    return found or candidates(device, _REGISTERS, along_depth)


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


def _is_whole(tiling: Tiling, device: Features) -> bool:
    if tiling.method is _REGISTERS or (shape := device.subgroup_matrix) is None:
        return True
    strip = subgroups.least_strip(shape)
    fits = subgroups.board_bytes(tiling.threads, strip, shape) <= device.shared_bytes
    return fits and tiling.depth >= shape.depth and tiling.part_columns >= strip


def estimate(
    choice: Choice, parts: int, sizes: tuple[int, ...], slow: int, packed: int, device: Features
) -> float:
    """The clocks that a product of (batch, rows, columns, depth) takes.

    It reads `slow` operands that are not plain, after packing others into `packed` bytes.
    """
    batch, rows, columns, depth = sizes
    candidate, tiling, cores = choice.candidate, choice.candidate.tiling, device.multiprocessors
    tiles = batch * -(-rows // tiling.rows) * -(-columns // tiling.columns)
    turns = -(-tiles * parts // cores)
    busy = turns * tiling.rows * tiling.columns * tiling.depth / candidate.rate
    slab = math.hypot(busy, -(-turns // candidate.resident) * candidate.latency)
    slowness = 1 + slow * _SLOW_OPERAND[tiling.method]
    clocks = (
        -(-depth // (tiling.depth * parts)) * slowness + candidate.fixed / tiling.depth
    ) * slab
    if choice.split:
        parked = parts * batch * rows * columns
        joining = _DISPATCH_CLOCKS + _PARKING * parked / cores + _JOINING * max(parts - 16, 0)
        return clocks * _SPLIT_MARGIN + joining
    return clocks + choice.packed * (_DISPATCH_CLOCKS + _PACKING * packed / cores)
