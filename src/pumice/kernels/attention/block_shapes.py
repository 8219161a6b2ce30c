"""The blocks of queries and keys in which attention works, and which of them a device holds."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from pumice.core.features import Features, MatrixShape
from pumice.kernels.matmul import tile_shapes
from pumice.lang.mma import registers, rows, staging, subgroups
from pumice.lang.mma.tiles import KTile, Method, Tiling

# Queries and keys count a matrix's columns. The last number is a subgroup's rows of matrices.
_ON_MATRICES = ((8, 4, 2), (8, 4, 1), (8, 2, 1), (4, 4, 1), (4, 2, 1), (2, 4, 1), (2, 2, 1))
_ON_WARPGROUPS = ((128, 64), (64, 64))
_ON_REGISTERS = ((64, 32), (32, 32), (16, 32), (32, 64))
_WARPGROUP_SIZES = (64, 128, 256)
_STEPS = (64, 32)
_SLICING = 1.6  # what slices multiply the time by
_REGISTER_FILE = 1 << 16
_FOR_GRADIENTS = 24  # the registers for the numbers that they read for each row or column
_SPARE_REGISTERS = 40  # for addresses and one step's operands


class Operands(NamedTuple):
    """What a block shape has to suit."""

    method: Method
    weighing: Method
    head_size: int
    value_size: int
    k_major: tuple[bool, ...]
    """Of the queries and the keys of each product, and then of the values."""
    is_gradient: bool = False

    @property
    def products(self) -> int:
        return len(self.k_major) // 2


@dataclass(frozen=True)
class BlockShape:
    method: Method
    weighing: Method
    """That of the weights. On registers they are float16 if it is `FP16`."""
    queries: int
    keys: int
    head_size: int
    features: int
    """Those of the values that a workgroup sums. Others compute the same scores for the rest."""
    threads: int
    team: int = 0
    """The threads that share a row, on registers. More of them each hold fewer sums."""
    step: int = 0
    """A head that crowds registers or shared memory goes through them in slices this wide."""
    packing: int = 1
    stages: int = 0
    """Of the keys and the values, on warpgroups."""
    holds_queries: bool = False
    """In registers, and not in shared memory."""
    split: bool = False
    """Whether several workgroups share the keys, and a second kernel combines their sums."""

    def __str__(self) -> str:
        shape = f"{self.queries} queries by {self.keys} keys on {self.method.value}"
        shape += f", {self.features} features" * (self.features != self.head_size)
        shape += f", {self.stages} stages" * bool(self.stages) + registers.PACKINGS[self.packing]
        return shape + f", slices of {self.step}" * bool(self.step) + ", split" * self.split

    @property
    def sums_apart(self) -> bool:
        """Whether each block is summed from 0. One long sum is exact enough only for float16."""
        return self.method is not Method.FP16 or self.step > 0

    def tiling(self, columns: int, k_size: int, device: Features) -> Tiling:
        if self.method is Method.REGISTERS or (shape := device.subgroup_matrix) is None:
            part = (registers.WIDTH, columns // self.team)
        else:
            part = (self.queries * shape.threads // self.threads, columns)
        return Tiling(self.method, self.queries, columns, k_size, self.threads, *part, self.stages)

    def k_tiles(self, k_major: tuple[bool, ...]) -> list[KTile]:
        depth = self.step or self.head_size
        sizes = [(self.queries, depth), (self.keys, depth)] * (len(k_major) // 2)
        pairs = zip([*sizes, (self.step or self.features, self.keys)], k_major, strict=True)
        return [KTile(*size, along, self.packing) for size, along in pairs]

    @property
    def weights(self) -> KTile:
        packing = self.packing if self.weighing is Method.FP16 else 1
        return KTile(self.queries, self.keys, True, packing)

    def places(self, k_major: tuple[bool, ...]) -> list[range]:
        """The bytes of shared memory that each K-tile takes. Held queries only pass through."""
        found, k_tiles, end = {}, self.k_tiles(k_major), 0
        queries = range(0, len(k_tiles) - 1, 2)
        for i in sorted(range(len(k_tiles)), key=queries.__contains__):
            start = 0 if i == 0 and self.holds_queries else end
            stages = min(self.stages, 1) if i in queries else self.stages
            end = start + staging.shared_tile_bytes(k_tiles[i], self.method, stages)
            found[i] = range(start, end)
        return [found[i] for i in sorted(found)]

    def shelf_bytes(self, k_major: tuple[bool, ...], device: Features) -> int:
        """For the K-tiles, and afterwards for the board through which sums leave."""
        most = max(place.stop for place in self.places(k_major))
        if self.method is Method.REGISTERS or (shape := device.subgroup_matrix) is None:
            return most
        return max(most, subgroups.board_bytes(self.threads, subgroups.least_strip(shape), shape))


def _padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _ways(blocks: BlockShape, value_size: int, unit: int) -> Iterator[BlockShape]:
    """With all the values' features, with half of them and so on; each whole, and in slices."""
    for count in (1 << bit for bit in range(max(value_size // _STEPS[-1], 1).bit_length())):
        features = -(-value_size // count)
        yield replace(blocks, features=_padded(features, unit))
        for step in _STEPS if blocks.method is Method.FP16 else [max(unit, _STEPS[-1])]:
            head_size, features = _padded(blocks.head_size, step), _padded(features, step)
            yield replace(blocks, head_size=head_size, features=features, step=step)


def _on_warpgroups(operands: Operands) -> Iterator[BlockShape]:
    head_size, features = (
        next((x for x in _WARPGROUP_SIZES if x >= size), 0) for size in operands[2:4]
    )
    for queries, keys in _ON_WARPGROUPS if head_size and features else ():
        yield BlockShape(*operands[:2], queries, keys, head_size, features, 2 * queries, stages=2)


def _on_matrices(operands: Operands, shape: MatrixShape, may_hold: bool) -> Iterator[BlockShape]:
    unit = max(subgroups.least_strip(shape), shape.k_size)
    head_size = _padded(operands.head_size, unit)
    for down, across, own in _ON_MATRICES:
        queries, keys = down * shape.columns, across * unit
        threads = queries // (own * shape.rows) * shape.threads
        blocks = BlockShape(*operands[:2], queries, keys, head_size, 0, threads)
        for way in _ways(blocks, operands.value_size, unit):
            yield from [replace(way, holds_queries=True)] * (may_hold and not way.step)
            yield way


def _on_registers(operands: Operands, device: Features) -> Iterator[BlockShape]:
    packing = registers.packing(operands.method, device)
    weighing = operands.weighing if packing > 1 and device.half_dots else Method.REGISTERS
    for queries, keys in _ON_REGISTERS:
        team, head_size = keys // registers.WIDTH, _padded(operands.head_size, keys)
        sizes = (queries, keys, head_size, 0, queries // registers.WIDTH * team, team)
        blocks = BlockShape(Method.REGISTERS, weighing, *sizes, packing=packing)
        yield from _ways(blocks, operands.value_size, keys)


def _shared_bytes(blocks: BlockShape, operands: Operands, device: Features) -> int:
    size = blocks.shelf_bytes(operands.k_major, device)
    if blocks.method is not Method.REGISTERS and (shape := device.subgroup_matrix):
        weights = rows.scattered_bytes(blocks.queries, blocks.keys, staging.limbs(blocks.weighing))
        return size + rows.layout_bytes(blocks.threads, shape) + weights * (not shape.converts)
    # Without shuffles, each reduction over a row's team takes a number for each thread.
    shuffles = device.subgroup_size >= blocks.team and blocks.threads % device.subgroup_size == 0
    reductions = 0 if shuffles else 2 * registers.WIDTH * 4 * blocks.threads
    return size + registers.shared_tile_bytes(blocks.weights) + reductions


def _registers(blocks: BlockShape, operands: Operands, device: Features) -> float:
    """About what a thread needs: for its sums, its queries, its rows, and what it has fetched."""
    shape = None if blocks.method is Method.REGISTERS else device.subgroup_matrix
    words = staging.ITEMSIZE.get(blocks.method, 4 // blocks.packing) / 4
    apart = (blocks.step or blocks.features) * blocks.sums_apart
    row: float = blocks.features + max(apart, blocks.keys * operands.products)
    row += blocks.holds_queries * blocks.head_size * operands.products * words
    if shape:
        row += 0 if shape.in_quads else 3 * shape.columns
        row += blocks.keys * staging.limbs(blocks.weighing) / 2 * bool(apart or blocks.stages)
        row *= device.performance.matrix_registers
    fetched = blocks.keys * max(blocks.head_size * operands.products, blocks.features) * words
    fetched *= not (blocks.step or blocks.stages)
    spare = (
        _SPARE_REGISTERS
        + (0 if shape else 2 * registers.WIDTH)
        + _FOR_GRADIENTS * operands.is_gradient
    )
    return (blocks.queries * row + fetched * (1 if shape else 2)) / blocks.threads + spare


def _fits(blocks: BlockShape, operands: Operands, device: Features) -> bool:
    room = device.warpgroup_bytes if blocks.stages else device.shared_bytes
    most = device.max_threads
    if blocks.method is not Method.REGISTERS:
        most = min(most, device.subgroup_size * device.max_subgroups)
    return _shared_bytes(blocks, operands, device) <= room and blocks.threads <= most


def _suits(blocks: BlockShape, operands: Operands, device: Features) -> bool:
    """Whether it stays in registers, and leaves a core room for a second workgroup."""
    own, needed = device.performance, _shared_bytes(blocks, operands, device)
    registers = _registers(blocks, operands, device)
    if blocks.stages:  # a workgroup's softmax overlaps only with another's matmuls
        return registers <= min(own.registers, _REGISTER_FILE / blocks.threads / 2)
    return registers <= own.registers and 2 * needed <= own.shared_bytes


def _work(blocks: BlockShape, operands: Operands) -> float:
    """For each score. Warpgroups are about twice as fast."""
    once = blocks.head_size * operands.products + blocks.features
    total = once * -(-operands.value_size // blocks.features)
    return total * (_SLICING if blocks.step else 0.5 if blocks.stages else 1)


@functools.cache
def can_fuse(device: Features, products: int) -> bool:
    """Whether some blocks fit, however the operands lie."""
    layouts = itertools.product((False, True), repeat=2 * products + 1)
    cases = (Operands(Method.REGISTERS, Method.REGISTERS, 64, 64, layout) for layout in layouts)
    return all(any(_fits(x, case, device) for x in _on_registers(case, device)) for case in cases)


def _best(family: Iterable[BlockShape], operands: Operands, device: Features) -> list[BlockShape]:
    """For each number of queries, from the most: the least work, and then the first."""
    best: dict[int, BlockShape] = {}
    for blocks in sorted(family, key=lambda x: (x.team, _work(x, operands))):
        if _fits(blocks, operands, device) and _suits(blocks, operands, device):
            best.setdefault(blocks.queries, blocks)
    return [best[queries] for queries in sorted(best, reverse=True)]


@functools.cache
def fitting(device: Features, operands: Operands) -> tuple[list[BlockShape], list[BlockShape]]:
    """Those on matrices, and those on registers. Each list ends with the fewest queries."""
    matrices, shape = [], device.subgroup_matrix
    if shape and operands.method is not Method.REGISTERS:
        has_rings = device.warpgroup_bytes and operands.method is Method.FP16
        family = [*_on_warpgroups(operands)] if has_rings else []
        family += _on_matrices(operands, shape, may_hold=device.performance.unrolled > 0)
        matrices = _best(family * tile_shapes.offers(device, operands.method), operands, device)
        # More queries share each read of the keys, but that does not repay more work.
        works = [_work(blocks, operands) for blocks in matrices]
        matrices = [x for i, x in enumerate(matrices) if works[i] == min(works[i:])]
    family = [x for x in _on_registers(operands, device) if _fits(x, operands, device)]
    exact = _best(family, operands, device)
    leanest = min(family, key=lambda blocks: _registers(blocks, operands, device))
    return matrices, [*dict.fromkeys(exact[:1] + exact[-1:])] or [leanest]
