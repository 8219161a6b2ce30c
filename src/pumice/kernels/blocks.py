"""The blocks of queries and keys in which attention works, and which of them a device holds."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pumice.core.features import Features
from pumice.kernels import tilings
from pumice.lang import registers, staging, subgroups
from pumice.lang.tiles import Method, Slab, Tiling

_MOST_DEPTH = 128
_ON_MATRICES = ((4, 4), (4, 2), (2, 4), (2, 2))  # queries and keys, counted in matrices
_ON_REGISTERS = ((64, 32), (16, 32))
_TEAM = 8  # the threads that share a row, on registers


@dataclass(frozen=True)
class Blocks:
    method: Method
    queries: int
    keys: int
    depth: int
    threads: int
    split: bool = False
    """Whether several workgroups share the keys, and a second kernel joins their sums."""

    def __str__(self) -> str:
        shape = f"{self.queries} queries by {self.keys} keys on {self.method.value}"
        return shape + ", split" * self.split

    def tiling(self, columns: int, depth: int, device: Features) -> Tiling:
        if self.method is Method.REGISTERS or device.subgroup_matrix is None:
            part = (registers.WIDTH, columns // _TEAM)
        else:
            part = (device.subgroup_matrix.rows, columns)
        return Tiling(self.method, self.queries, columns, depth, self.threads, *part)

    def slabs(self, along_depth: Sequence[bool]) -> list[Slab]:
        """Those of the queries, the keys, the values and the weights."""
        sizes = [(self.queries, self.depth), (self.keys, self.depth), (self.depth, self.keys)]
        pairs = zip([*sizes, (self.queries, self.keys)], [*along_depth, True], strict=True)
        return [Slab(*size, along) for size, along in pairs]


def _on_matrices(device: Features, method: Method, depth: int) -> list[Blocks]:
    shape = device.subgroup_matrix
    if shape is None or method is Method.REGISTERS or not tilings.offers(device, method):
        return []
    unit = max(subgroups.least_strip(shape), shape.depth)
    padded = -(-depth // unit) * unit
    return [
        Blocks(method, down * shape.rows, across * unit, padded, down * shape.threads)
        for down, across in _ON_MATRICES
    ]


def _on_registers(depth: int) -> list[Blocks]:
    unit = _TEAM * registers.WIDTH
    padded = -(-depth // unit) * unit
    return [
        Blocks(Method.REGISTERS, queries, keys, padded, queries // registers.WIDTH * _TEAM)
        for queries, keys in _ON_REGISTERS
    ]


def board_bytes(blocks: Blocks, device: Features) -> int:
    if blocks.method is Method.REGISTERS or (shape := device.subgroup_matrix) is None:
        return 0
    return subgroups.board_bytes(blocks.threads, subgroups.least_strip(shape), shape)


def _fits(blocks: Blocks, along_depth: Sequence[bool], weighing: Method, device: Features) -> bool:
    methods = [
        *[blocks.method] * 3,
        blocks.method if blocks.method is Method.REGISTERS else weighing,
    ]
    panels = sum(map(staging.panel_bytes, blocks.slabs(along_depth), methods))
    # Without shuffles, each reduction over a row's team takes a number for each thread.
    reductions = 0 if device.subgroup_size >= _TEAM else 2 * registers.WIDTH * 4 * blocks.threads
    needed = panels + board_bytes(blocks, device) + reductions
    return needed <= device.shared_bytes and blocks.threads <= device.max_threads


@functools.cache
def can_fuse(device: Features, depth: int, *, halves: bool) -> bool:
    """Whether some blocks fit, however the operands lie. `halves` says that they are float16."""
    found = [*_on_registers(depth), *_on_matrices(device, Method.HALVES, depth) * halves]
    layouts = list(itertools.product((False, True), repeat=3))
    return depth <= _MOST_DEPTH and any(
        all(_fits(blocks, layout, Method.PIECES, device) for layout in layouts) for blocks in found
    )


def fitting(
    device: Features, method: Method, weighing: Method, depth: int, along_depth: Sequence[bool]
) -> list[list[Blocks]]:
    """Those on matrices and those on registers: for each number of queries, the most keys."""
    found = []
    for family in (_on_matrices(device, method, depth), _on_registers(depth)):
        best: dict[int, Blocks] = {}
        for blocks in family:
            if _fits(blocks, along_depth, weighing, device):
                best.setdefault(blocks.queries, blocks)
        found.append(list(best.values()))
    return found
