"""The tilings of a matmul, and the rule that picks one from its sizes and the device."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pumice.core.dtypes import FLOAT64
from pumice.core.features import Features, MatrixShape
from pumice.core.performance import Performance
from pumice.lang.mma import registers, subgroups
from pumice.lang.mma.staging import ITEMSIZE, limbs, shared_bytes
from pumice.lang.mma.tiles import Method, Tiling


@dataclass(frozen=True)
class Candidate:
    tiling: Tiling
    rate: float
    """Multiply-adds a clock, on a multiprocessor that is kept full."""
    latency: float
    """Clocks for one K-tile, on a multiprocessor that has nothing else to do."""
    fixed: float
    """Starting and storing a tile cost as much as this much more K."""
    occupancy: int
    """The workgroups that a multiprocessor runs at once."""
    splits: bool = False
    """Whether it is worth a second kernel that splits K over workgroups."""
    decoding: int = 0
    """The further registers of a thread that decodes several blocks of weights at once."""


_REGISTERS, _FP16, _BF16X3, _INT8 = Method.REGISTERS, Method.FP16, Method.BF16X3, Method.INT8

# The figures are a fit of `estimates` to an H100's times for 27 matmuls and convolutions, from
# ResNet-50, MobileNetV2 and transformers. `_adapted` scales them to other devices.
_CANDIDATES = (
    Candidate(Tiling(_FP16, 128, 128, 64, 128, 64, 64), 760, 980, 160, 2, splits=True),
    Candidate(Tiling(_FP16, 192, 128, 64, 384, 32, 64), 640, 160, 150, 1),
    Candidate(Tiling(_FP16, 64, 64, 64, 128, 32, 32), 550, 1220, 110, 4, splits=True),
    Candidate(Tiling(_FP16, 32, 32, 256, 128, 16, 16), 275, 1680, 165, 3),
    Candidate(Tiling(_BF16X3, 128, 128, 32, 256, 64, 32), 205, 950, 70, 6, splits=True),
    Candidate(Tiling(_BF16X3, 64, 64, 32, 128, 32, 32), 190, 1560, 45, 3),
    Candidate(Tiling(_BF16X3, 64, 64, 64, 256, 16, 32), 180, 1890, 60, 2, splits=True),
    Candidate(Tiling(_BF16X3, 32, 32, 128, 128, 16, 16), 96, 2740, 24, 4),
    Candidate(Tiling(_REGISTERS, 128, 64, 16, 128, 8, 8), 113, 1820, 22, 3, splits=True),
    Candidate(Tiling(_REGISTERS, 64, 64, 16, 128, 4, 8), 87, 1325, 11, 4),
    Candidate(Tiling(_REGISTERS, 32, 64, 32, 128, 4, 4), 55, 1310, 3, 4, splits=True),
)
_FOR_BLOCKS = (  # where much of the time goes into decoding the weights
    Candidate(Tiling(_FP16, 256, 64, 64, 128, 64, 64), 810, 1000, 160, 2, splits=True),
    Candidate(Tiling(_FP16, 16, 64, 128, 128, 16, 16), 560, 900, 110, 4, splits=True, decoding=16),
)
_ON_WARPGROUPS = (  # fitted to a dozen matmuls
    Candidate(Tiling(_FP16, 128, 256, 64, 256, 16, 256, 4), 1530, 400, 300, 1),
    Candidate(Tiling(_FP16, 128, 128, 64, 256, 16, 128, 3), 1300, 1070, 110, 2, splits=True),
    Candidate(Tiling(_FP16, 128, 128, 64, 256, 16, 128, 5), 1480, 550, 240, 1),
    Candidate(Tiling(_FP16, 64, 64, 64, 128, 16, 64, 4), 850, 420, 110, 3, splits=True),
    Candidate(Tiling(_BF16X3, 128, 128, 32, 256, 16, 128, 3), 350, 1500, 30, 1, splits=True),
    Candidate(Tiling(_BF16X3, 64, 64, 32, 128, 16, 64, 3), 190, 1100, 60, 3, splits=True),
)
_DOT_RATE = 2  # of four-way dot products, where float32 has 1
_FITTED_FP32 = 128  # the H100's rate of float32
_SPARE_REGISTERS = 24  # for addresses and counters
_REGISTER_FILE = 1 << 16  # what a workgroup can count on, for all its threads
_SMALLEST_ON_WARPGROUPS, _LEAST_DEPTH = 64, 8
_STORING_PARTIAL, _PACKING = (
    0.5,
    0.25,
)  # clocks of one multiprocessor, for a partial sum and for a byte
_COMBINING_PARTIAL = 200  # for each of many parts, which one thread reads in turn
_SLOW_OPERAND = {
    _REGISTERS: 0.2,
    _FP16: 0.7,
    _BF16X3: 0.4,
    _INT8: 0.7,
}  # what each adds to a K-tile's time
_MOST_SUMS = 64  # the registers that a thread can spare for them
_LEAST_IN_BF16X3 = 1 << 22
_SPLIT_MARGIN = 1.05  # the last of many waves costs less than `estimates` says
_PARTS = (2, 3, 4, 6, 8, 16, 26, 44, 64, 128, 256)


@dataclass(frozen=True)
class MatmulVariant:
    candidate: Candidate
    split: bool = False
    packed: bool = False

    def __str__(self) -> str:
        tiling = self.candidate.tiling
        shape = f"{tiling.rows}x{tiling.columns}x{tiling.k_size} on {tiling.method.value}"
        shape += (
            f", {tiling.stages} stages" * bool(tiling.stages) + registers.PACKINGS[tiling.packing]
        )
        return shape + ", split" * self.split + ", packed" * self.packed

    def parts(self, k_size: int) -> list[int]:
        k_tiles = -(-k_size // self.candidate.tiling.k_size)
        return [parts for parts in _PARTS if 2 * parts <= k_tiles] if self.split else [1]


def offers(device: Features, method: Method) -> bool:
    if method is _REGISTERS or device.subgroup_matrix is None:
        return method is _REGISTERS
    if method is _INT8:
        return device.subgroup_matrix.byte_k_size > 0
    repays = device.performance.matrices >= 3 * device.performance.fp32
    return method is _FP16 or (bool(device.limb_dtype) and repays)


def is_worthwhile(method: Method, extents: Sequence[int]) -> bool:
    """Pieces are less exact than registers, and so are used only where there is time to gain."""
    return method is not _BF16X3 or math.prod(extents) >= _LEAST_IN_BF16X3


@functools.cache
def candidates(
    device: Features,
    method: Method,
    k_major: tuple[bool, bool],
    words: int = 1,
    *,
    has_blocks: bool = False,
) -> list[Candidate]:
    """Those of `method`, or else on registers, that the device runs. The first is for bulk.

    Each number takes `words` registers.
    """
    table = _CANDIDATES + _FOR_BLOCKS * has_blocks
    if not offers(device, method) or not (found := _on_matrices(table, device, method, k_major)):
        return on_registers(device, registers.packing(method, device), k_major, words)
    return [_adapted(candidate, k_major, device) for candidate in found]


@functools.cache
def on_registers(
    device: Features, packing: int, k_major: tuple[bool, bool], words: int = 1
) -> list[Candidate]:
    """The smallest is always among them. Emulated float64 takes too much code for any other."""
    has_room = functools.partial(_has_room, device=device, words=words)
    found = []
    for candidate in (x for x in _CANDIDATES if x.tiling.method is _REGISTERS):
        tiling = replace(
            candidate.tiling, k_size=candidate.tiling.k_size * packing, packing=packing
        )
        while shared_bytes(tiling, k_major) * words > device.shared_bytes or (
            tiling.k_size > _LEAST_DEPTH * packing and not has_room(tiling)
        ):
            tiling = _shallower(tiling)
        found.append(_adapted(replace(candidate, tiling=tiling), k_major, device))
    *larger, smallest = found
    most = 0 if words > 1 and FLOAT64 in device.emulated else _MOST_SUMS
    return [*(x for x in larger if has_room(x.tiling) and _sums(x.tiling, words) <= most), smallest]


def _of(method: Method, table: Sequence[Candidate]) -> list[Candidate]:
    """A tile of int8 moves as many bytes as one of float16, and does twice the work with them."""
    if method is not _INT8:
        return [x for x in table if x.tiling.method is method]
    return [
        replace(
            x,
            tiling=replace(x.tiling, method=_INT8, k_size=2 * x.tiling.k_size),
            rate=2 * x.rate,
            fixed=2 * x.fixed,
        )
        for x in _of(_FP16, table)
    ]


def _on_matrices(
    table: Sequence[Candidate], device: Features, method: Method, k_major: tuple[bool, bool]
) -> list[Candidate]:
    if method is _REGISTERS or (shape := device.subgroup_matrix) is None:
        return []
    rings = _of(method, _ON_WARPGROUPS) if device.warpgroup_bytes else []
    found = {candidate.tiling: candidate for candidate in rings}
    most_rows = _SMALLEST_ON_WARPGROUPS - 1 if found else math.inf
    most_threads = min(device.max_threads, shape.threads * device.max_subgroups)
    for candidate in _of(method, table):
        if candidate.tiling.rows <= most_rows:
            tiling = _scaled(candidate.tiling, shape)
            while shared_bytes(tiling, k_major) > device.shared_bytes:
                tiling = _shallower(tiling)
            has_room = functools.partial(_has_room, device=device, further=candidate.decoding)
            while not has_room(tiling) and tiling.threads <= most_threads:
                tiling = _leaner(tiling, device)
            if tiling.threads <= most_threads and _is_whole(tiling, shape, device):
                found.setdefault(tiling, replace(candidate, tiling=tiling))
    return list(found.values())


def _sums(tiling: Tiling, words: int = 1) -> int:
    """The registers that hold a thread's sums. Those of limbs have a second set aside."""
    return tiling.rows * tiling.columns // tiling.threads * words * limbs(tiling.method)


def _line_bytes(tiling: Tiling) -> int:
    """Of a K-tile's row or column."""
    return tiling.k_size * ITEMSIZE.get(tiling.method, 4 // tiling.packing)


def _registers(tiling: Tiling, device: Features, words: int = 1) -> float:
    """About what a thread needs: for its sums, the operands of one step, and the next K-tile."""
    k_tile = (tiling.rows + tiling.columns) * _line_bytes(tiling) // 4 * words // tiling.threads
    if tiling.method is _REGISTERS or (shape := device.subgroup_matrix) is None:
        unpacked = 4 if tiling.packing == 4 and not device.byte_dots else 1
        step = (tiling.part_rows + tiling.part_columns) * words * unpacked
        return _sums(tiling, words) + step + k_tile + _SPARE_REGISTERS
    step = (tiling.part_rows + shape.columns) * shape.k_size // 2 // shape.threads
    sums = _sums(tiling) * device.performance.matrix_registers
    return sums + step * limbs(tiling.method) + k_tile + _SPARE_REGISTERS


def _has_room(tiling: Tiling, device: Features, words: int = 1, further: int = 0) -> bool:
    most = min(device.performance.registers, _REGISTER_FILE / tiling.threads)
    return _registers(tiling, device, words) + further <= most


def _shallower(tiling: Tiling) -> Tiling:
    return replace(tiling, k_size=tiling.k_size // 2)


def _leaner(tiling: Tiling, device: Features) -> Tiling:
    """The same tile on twice the subgroups, unless a deep K-tile is what crowds the registers."""
    own = device.performance
    is_deep = tiling.k_size > (64 if tiling.method is _INT8 else 32)
    if _sums(tiling) * own.matrix_registers <= 0.6 * own.registers and is_deep:
        return _shallower(tiling)
    tiling = replace(tiling, threads=2 * tiling.threads)
    if tiling.part_rows > tiling.part_columns:
        return replace(tiling, part_rows=tiling.part_rows // 2)
    return replace(tiling, part_columns=tiling.part_columns // 2)


def _adapted(candidate: Candidate, k_major: tuple[bool, bool], device: Features) -> Candidate:
    """With the figures of this device. What bounds a tile on matrices is feeding them."""
    tiling, own = candidate.tiling, device.performance
    rate = candidate.rate * own.fp32 / _FITTED_FP32
    if tiling.method is not _REGISTERS:
        rate = min(rate, own.matrices * {_BF16X3: 1 / 3, _FP16: 1, _INT8: 2}[tiling.method])
    elif tiling.packing == 2 and device.half_dots:
        rate *= own.fp16 / own.fp32
    elif tiling.packing == 4 and device.byte_dots:
        rate *= _DOT_RATE
    room = max(own.shared_bytes // shared_bytes(tiling, k_major), 1)
    return replace(candidate, rate=rate, occupancy=min(candidate.occupancy, room))


def _scaled(tiling: Tiling, shape: MatrixShape) -> Tiling:
    """As many matrices across for each subgroup, where they are not 16x16x16 on 32 threads."""
    return Tiling(
        tiling.method,
        tiling.rows // 16 * shape.columns,
        tiling.columns // 16 * shape.columns,
        tiling.k_size // 16 * shape.k_size,
        tiling.threads // 32 * shape.threads,
        tiling.part_rows // 16 * shape.columns,
        tiling.part_columns // 16 * shape.columns,
    )


def _is_whole(tiling: Tiling, shape: MatrixShape, device: Features) -> bool:
    strip = subgroups.least_strip(shape)
    fits = subgroups.board_bytes(tiling.threads, strip, shape) <= device.shared_bytes
    return (
        fits
        and tiling.k_size >= (shape.byte_k_size if tiling.method is _INT8 else shape.k_size)
        and tiling.part_columns >= strip
        and tiling.part_rows >= shape.rows
    )


def _rereading(tiling: Tiling, rows: int, columns: int, device: Performance) -> float:
    """The clocks in which memory gives a core a K-tile that others have read before.

    The tiles that run at once lie in a square, and share what they read through the cache.
    """
    down, across = -(-rows // tiling.rows), -(-columns // tiling.columns)
    lines = tiling.rows * (1 - 1 / across) + tiling.columns * (1 - 1 / down)
    size = lines * _line_bytes(tiling)
    return size * math.sqrt(device.cores) * device.clock / device.bandwidth


def estimates(
    choice: MatmulVariant, sizes: tuple[int, ...], slow: int, packed: int, device: Performance
) -> Iterator[tuple[float, int]]:
    """The clocks that a matmul of (batch, rows, columns, K) takes, in each number of parts.

    It reads `slow` operands that are not plain, after packing others into `packed` bytes.
    """
    batch, rows, columns, k_size = sizes
    candidate, tiling, cores = choice.candidate, choice.candidate.tiling, device.cores
    tiles = batch * -(-rows // tiling.rows) * -(-columns // tiling.columns)
    busy = tiling.rows * tiling.columns * tiling.k_size / candidate.rate
    reading = _rereading(tiling, rows, columns, device)
    slowness, fixed = 1 + slow * _SLOW_OPERAND[tiling.method], candidate.fixed / tiling.k_size
    for parts in choice.parts(k_size):
        turns = -(-tiles * parts // cores)
        k_tile = math.hypot(turns * busy, -(-turns // candidate.occupancy) * candidate.latency)
        k_tiles = -(-k_size // (tiling.k_size * parts)) * slowness + fixed
        clocks = k_tiles * max(k_tile, turns * reading)
        if choice.split:
            storing = _STORING_PARTIAL * parts * batch * rows * columns / cores
            combining = device.dispatch + storing + _COMBINING_PARTIAL * max(parts - 16, 0)
            yield clocks * _SPLIT_MARGIN + combining, parts
        else:
            yield clocks + choice.packed * (device.dispatch + _PACKING * packed / cores), parts
