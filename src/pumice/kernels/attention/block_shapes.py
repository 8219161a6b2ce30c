"""The blocks of queries and keys in which attention works, and which of them a device holds."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.core.features import Features
from pumice.kernels.matmul import tile_shapes
from pumice.lang.mma import registers, staging, subgroups
from pumice.lang.mma.tiles import Method, Slab, Tiling

_MOST_DEPTH = 128
_ON_MATRICES = ((4, 4), (4, 2), (2, 4), (2, 2))  # queries and keys, counted in a matrix's columns
_ON_REGISTERS = ((64, 32), (32, 32), (16, 32), (32, 64))
_SLICE = 32
_SPARE_REGISTERS = 48  # for addresses, one step's operands, and the rows' tops and weights


@dataclass(frozen=True)
class Blocks:
    method: Method
    weighing: Method
    """That of the weights. On registers they are float16 if it is `HALVES`."""
    queries: int
    keys: int
    depth: int
    threads: int
    team: int = 0
    """The threads that share a row, on registers. More of them each hold fewer sums."""
    slices: int = 1
    """A head that crowds registers or shared memory goes through them in several."""
    is_paired: bool = False
    split: bool = False
    """Whether several workgroups share the keys, and a second kernel joins their sums."""

    def __str__(self) -> str:
        shape = f"{self.queries} queries by {self.keys} keys on {self.method.value}"
        shape += f", {self.slices} slices" * (self.slices > 1) + ", paired" * self.is_paired
        return shape + ", split" * self.split

    @property
    def step(self) -> int:
        """The features of queries and keys that are multiplied at a time."""
        return self.depth if self.slices == 1 else _SLICE

    @property
    def slice(self) -> int:
        """The same, of values."""
        return self.depth // self.slices

    def tiling(self, columns: int, depth: int, device: Features) -> Tiling:
        if self.method is Method.REGISTERS or device.subgroup_matrix is None:
            part = (registers.WIDTH, columns // self.team)
        else:
            part = (device.subgroup_matrix.rows, columns)
        return Tiling(self.method, self.queries, columns, depth, self.threads, *part)

    def slabs(self, along_depth: Sequence[bool]) -> list[Slab]:
        """Those of the queries, the keys, the values and the weights."""
        sizes = [(self.queries, self.step), (self.keys, self.step), (self.slice, self.keys)]
        pairs = zip(sizes, along_depth, strict=True)
        is_narrow = self.is_paired and self.weighing is Method.HALVES
        weights = Slab(self.queries, self.keys, True, is_narrow)
        return [*(Slab(*size, along, self.is_paired) for size, along in pairs), weights]


def _padded(depth: int, unit: int) -> int:
    return -(-depth // unit) * unit


def _on_matrices(device: Features, method: Method, weighing: Method, depth: int) -> list[Blocks]:
    shape = device.subgroup_matrix
    if shape is None or method is Method.REGISTERS or not tile_shapes.offers(device, method):
        return []
    unit = max(subgroups.least_strip(shape), shape.depth)
    padded = _padded(depth, unit)
    sizes = ((down * shape.columns, across * unit) for down, across in _ON_MATRICES)
    return [
        Blocks(method, weighing, queries, keys, padded, queries // shape.rows * shape.threads)
        for queries, keys in sizes
    ]


def _on_registers(device: Features, method: Method, weighing: Method, depth: int) -> list[Blocks]:
    is_paired = method is Method.HALVES and registers.pairs_halves(device)
    weighing = weighing if is_paired and device.half_dots else Method.REGISTERS
    found = []
    for queries, keys in _ON_REGISTERS:
        team = keys // registers.WIDTH
        sizes = (queries, keys, _padded(depth, keys), queries // registers.WIDTH * team, team)
        found.append(Blocks(Method.REGISTERS, weighing, *sizes, is_paired=is_paired))
    return found


def _sliced(blocks: Blocks) -> Blocks:
    width = max(_SLICE, blocks.team * registers.WIDTH)
    depth = _padded(blocks.depth, width)
    return replace(blocks, depth=depth, slices=depth // width)


def board_bytes(blocks: Blocks, device: Features) -> int:
    if blocks.method is Method.REGISTERS or (shape := device.subgroup_matrix) is None:
        return 0
    return subgroups.board_bytes(blocks.threads, subgroups.least_strip(shape), shape)


def _shared_bytes(blocks: Blocks, along_depth: Sequence[bool], device: Features) -> int:
    last = blocks.method if blocks.method is Method.REGISTERS else blocks.weighing
    panels = sum(map(staging.panel_bytes, blocks.slabs(along_depth), [*[blocks.method] * 3, last]))
    # Without shuffles, each reduction over a row's team takes a number for each thread.
    shuffles = (
        device.subgroup_size >= max(blocks.team, 1) and blocks.threads % device.subgroup_size == 0
    )
    reductions = 0 if shuffles else 2 * registers.WIDTH * 4 * blocks.threads
    return panels + board_bytes(blocks, device) + reductions


def _registers(blocks: Blocks, device: Features) -> float:
    """About what a thread needs: for the running sums, one product, and what it has fetched."""
    each = 1 if blocks.method is Method.REGISTERS else device.performance.matrix_registers
    sums = blocks.queries * (blocks.depth + max(blocks.slice, blocks.keys) * each) / blocks.threads
    if blocks.slices > 1:
        return sums + _SPARE_REGISTERS
    is_narrow = blocks.is_paired or blocks.method is Method.HALVES
    return sums + (2 * blocks.keys * blocks.depth >> is_narrow) / blocks.threads + _SPARE_REGISTERS


def _fits(blocks: Blocks, along_depth: Sequence[bool], device: Features) -> bool:
    needed = _shared_bytes(blocks, along_depth, device)
    return needed <= device.shared_bytes and blocks.threads <= device.max_threads


def _suits(blocks: Blocks, along_depth: Sequence[bool], device: Features) -> bool:
    """Whether it stays in registers, and leaves a core room for a second workgroup."""
    own, needed = device.performance, _shared_bytes(blocks, along_depth, device)
    return _registers(blocks, device) <= own.registers and 2 * needed <= own.shared_bytes


@functools.cache
def can_fuse(device: Features, depth: int) -> bool:
    """Whether some blocks fit, however the operands lie."""
    family = _on_registers(device, Method.REGISTERS, Method.REGISTERS, depth)
    least = _sliced(min(family, key=lambda blocks: blocks.queries))
    layouts = itertools.product((False, True), repeat=3)
    return depth <= _MOST_DEPTH and all(_fits(least, layout, device) for layout in layouts)


@functools.cache
def fitting(
    device: Features, method: Method, weighing: Method, depth: int, along_depth: tuple[bool, ...]
) -> list[list[Blocks]]:
    """Those on matrices and those on registers: for the most queries, and for the fewest.

    Each has whole heads if it can, and then the most keys.
    """
    found = []
    for family in (_on_matrices, _on_registers):
        whole = family(device, method, weighing, depth)
        ways = sorted([*whole, *map(_sliced, whole)], key=lambda blocks: blocks.team)
        possible = [x for x in ways if _fits(x, along_depth, device)]
        suited = [x for x in possible if _suits(x, along_depth, device)]
        if family is _on_matrices:  # they outrun the extra reads of slices
            suited = [x for x in suited if x.slices == 1] or suited
        best: dict[int, Blocks] = {}
        for blocks in suited:
            best.setdefault(blocks.queries, blocks)
        if not best and family is _on_registers:
            best[0] = min(possible, key=lambda blocks: _registers(blocks, device))
        found.append([best[n] for n in sorted(best, reverse=True) if n in (min(best), max(best))])
    return found
