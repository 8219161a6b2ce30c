"""The blocks of queries and keys in which attention works, and which of them a device holds."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.core.features import Features
from pumice.kernels.matmul import tile_shapes
from pumice.lang.mma import registers, staging, subgroups
from pumice.lang.mma.tiles import KTile, Method, Tiling

_MOST_HEAD_SIZE = 128
_ON_MATRICES = ((4, 4), (4, 2), (2, 4), (2, 2))  # queries and keys, counted in a matrix's columns
_ON_REGISTERS = ((64, 32), (32, 32), (16, 32), (32, 64))
_SLICE = 32
_SPARE_REGISTERS = 48  # for addresses, one step's operands, and the rows' tops and weights


@dataclass(frozen=True)
class BlockShape:
    method: Method
    weighing: Method
    """That of the weights. On registers they are float16 if it is `FP16`."""
    queries: int
    keys: int
    head_size: int
    threads: int
    team: int = 0
    """The threads that share a row, on registers. More of them each hold fewer sums."""
    slices: int = 1
    """A head that crowds registers or shared memory goes through them in several."""
    is_paired: bool = False
    split: bool = False
    """Whether several workgroups share the keys, and a second kernel combines their sums."""

    def __str__(self) -> str:
        shape = f"{self.queries} queries by {self.keys} keys on {self.method.value}"
        shape += f", {self.slices} slices" * (self.slices > 1) + ", paired" * self.is_paired
        return shape + ", split" * self.split

    @property
    def step(self) -> int:
        """The features of queries and keys that are multiplied at a time."""
        return self.head_size if self.slices == 1 else _SLICE

    @property
    def slice(self) -> int:
        """The same, of values."""
        return self.head_size // self.slices

    def tiling(self, columns: int, k_size: int, device: Features) -> Tiling:
        if self.method is Method.REGISTERS or device.subgroup_matrix is None:
            part = (registers.WIDTH, columns // self.team)
        else:
            part = (device.subgroup_matrix.rows, columns)
        return Tiling(self.method, self.queries, columns, k_size, self.threads, *part)

    def k_tiles(self, k_major: Sequence[bool]) -> list[KTile]:
        """Those of the queries, the keys, the values and the weights."""
        sizes = [(self.queries, self.step), (self.keys, self.step), (self.slice, self.keys)]
        pairs = zip(sizes, k_major, strict=True)
        is_narrow = self.is_paired and self.weighing is Method.FP16
        weights = KTile(self.queries, self.keys, True, is_narrow)
        return [*(KTile(*size, along, self.is_paired) for size, along in pairs), weights]


def _padded(head_size: int, unit: int) -> int:
    return -(-head_size // unit) * unit


def _on_matrices(
    device: Features, method: Method, weighing: Method, head_size: int
) -> list[BlockShape]:
    shape = device.subgroup_matrix
    if shape is None or method is Method.REGISTERS or not tile_shapes.offers(device, method):
        return []
    unit = max(subgroups.least_strip(shape), shape.k_size)
    padded = _padded(head_size, unit)
    sizes = ((down * shape.columns, across * unit) for down, across in _ON_MATRICES)
    return [
        BlockShape(method, weighing, queries, keys, padded, queries // shape.rows * shape.threads)
        for queries, keys in sizes
    ]


def _on_registers(
    device: Features, method: Method, weighing: Method, head_size: int
) -> list[BlockShape]:
    is_paired = method is Method.FP16 and registers.pairs_float16(device)
    weighing = weighing if is_paired and device.half_dots else Method.REGISTERS
    found = []
    for queries, keys in _ON_REGISTERS:
        team = keys // registers.WIDTH
        sizes = (queries, keys, _padded(head_size, keys), queries // registers.WIDTH * team, team)
        found.append(BlockShape(Method.REGISTERS, weighing, *sizes, is_paired=is_paired))
    return found


def _sliced(blocks: BlockShape) -> BlockShape:
    width = max(_SLICE, blocks.team * registers.WIDTH)
    head_size = _padded(blocks.head_size, width)
    return replace(blocks, head_size=head_size, slices=head_size // width)


def board_bytes(blocks: BlockShape, device: Features) -> int:
    if blocks.method is Method.REGISTERS or (shape := device.subgroup_matrix) is None:
        return 0
    return subgroups.board_bytes(blocks.threads, subgroups.least_strip(shape), shape)


def _shared_bytes(blocks: BlockShape, k_major: Sequence[bool], device: Features) -> int:
    last = blocks.method if blocks.method is Method.REGISTERS else blocks.weighing
    shared_tiles = sum(
        map(staging.shared_tile_bytes, blocks.k_tiles(k_major), [*[blocks.method] * 3, last])
    )
    # Without shuffles, each reduction over a row's team takes a number for each thread.
    shuffles = (
        device.subgroup_size >= max(blocks.team, 1) and blocks.threads % device.subgroup_size == 0
    )
    reductions = 0 if shuffles else 2 * registers.WIDTH * 4 * blocks.threads
    return shared_tiles + board_bytes(blocks, device) + reductions


def _registers(blocks: BlockShape, device: Features) -> float:
    """About what a thread needs: for the running sums, one matmul, and what it has fetched."""
    each = 1 if blocks.method is Method.REGISTERS else device.performance.matrix_registers
    sums = (
        blocks.queries * (blocks.head_size + max(blocks.slice, blocks.keys) * each) / blocks.threads
    )
    if blocks.slices > 1:
        return sums + _SPARE_REGISTERS
    is_narrow = blocks.is_paired or blocks.method is Method.FP16
    return (
        sums + (2 * blocks.keys * blocks.head_size >> is_narrow) / blocks.threads + _SPARE_REGISTERS
    )


def _fits(blocks: BlockShape, k_major: Sequence[bool], device: Features) -> bool:
    needed = _shared_bytes(blocks, k_major, device)
    return needed <= device.shared_bytes and blocks.threads <= device.max_threads


def _suits(blocks: BlockShape, k_major: Sequence[bool], device: Features) -> bool:
    """Whether it stays in registers, and leaves a core room for a second workgroup."""
    own, needed = device.performance, _shared_bytes(blocks, k_major, device)
    return _registers(blocks, device) <= own.registers and 2 * needed <= own.shared_bytes


@functools.cache
def can_fuse(device: Features, head_size: int) -> bool:
    """Whether some blocks fit, however the operands lie."""
    family = _on_registers(device, Method.REGISTERS, Method.REGISTERS, head_size)
    least = _sliced(min(family, key=lambda blocks: blocks.queries))
    layouts = itertools.product((False, True), repeat=3)
    return head_size <= _MOST_HEAD_SIZE and all(_fits(least, layout, device) for layout in layouts)


@functools.cache
def fitting(
    device: Features, method: Method, weighing: Method, head_size: int, k_major: tuple[bool, ...]
) -> list[list[BlockShape]]:
    """Those on matrices and those on registers: for the most queries, and for the fewest.

    Each has whole heads if it can, and then the most keys.
    """
    found = []
    for family in (_on_matrices, _on_registers):
        whole = family(device, method, weighing, head_size)
        ways = sorted([*whole, *map(_sliced, whole)], key=lambda blocks: blocks.team)
        possible = [x for x in ways if _fits(x, k_major, device)]
        suited = [x for x in possible if _suits(x, k_major, device)]
        if family is _on_matrices:  # they outrun the extra reads of slices
            suited = [x for x in suited if x.slices == 1] or suited
        best: dict[int, BlockShape] = {}
        for blocks in suited:
            best.setdefault(blocks.queries, blocks)
        if not best and family is _on_registers:
            best[0] = min(possible, key=lambda blocks: _registers(blocks, device))
        found.append([best[n] for n in sorted(best, reverse=True) if n in (min(best), max(best))])
    return found
