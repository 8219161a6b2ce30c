"""Reads weights that lie in quantised blocks."""

from collections.abc import Callable
from typing import Any

from pumice.core import algebra
from pumice.core.algebra import Term, divide
from pumice.core.blocks import ALL_FORMATS, Block, Quad
from pumice.kernels.formula import Load
from pumice.lang import bare as pl
from pumice.lang.math.random import KERNEL
from pumice.lang.value import IrValue


class BlockReader(Block):
    """Of the block that holds the element `offset`. `emit` computes a term."""

    kit = KERNEL

    def __init__(
        self,
        words: pl.GlobalTensor,
        load: Load,
        offset: Term,
        emit: Callable[[Term], IrValue],
        mask: IrValue,
    ) -> None:
        self._words, self._format, self._emit, self._mask = (
            words,
            ALL_FORMATS[load.format],
            emit,
            mask,
        )
        self._first: Term = 0
        self._stride = 1
        if load.interleaved:
            row, offset = divide(offset, load.interleaved)
            self._stride = pl.features().lanes
            strip, lane = divide(row, self._stride)
            self._first = strip * self._format.words(load.interleaved) * self._stride + lane
        number, self._element = divide(offset, self._format.elements)
        self._start = number * self._format.length

    def quad(self) -> Quad:
        """That which holds the element."""
        return self._format.decode(self, divide(self._element, 4)[0])

    def values(self) -> list[IrValue]:
        """Those of the quad. They are 0 where the mask is false."""
        quad = self.quad()
        scale = pl.select(self._mask, quad.scale, 0.0)
        if quad.offset is None:
            return [code * scale for code in self.floats(quad)]
        offset = pl.select(self._mask, quad.offset, 0.0)
        return [pl.fma(code, scale, offset) for code in self.floats(quad)]

    def number(self, term: Term) -> IrValue:
        return self._emit(term)

    def word(self, at: Term) -> Any:
        index, skipped = self._split(at)
        if skipped == 0:
            return self._load(index)
        shift = self._emit(skipped * 8)
        return self._load(index) >> shift | self._load(index + 1) << 1 << 31 - shift

    def rest(self, at: Term) -> Any:
        index, skipped = self._split(at)
        return self._load(index) >> self._emit(skipped * 8)

    def _split(self, at: Term) -> tuple[Term, Term]:
        """Its word and its byte in that. Neighbours' words differ by a constant, and are shared."""
        whole = self._start + at
        words = sum(scale for factors, scale in algebra.terms(whole) if not factors) // 4
        index, skipped = divide(whole - 4 * words, 4)
        return index + words, skipped

    def _load(self, index: Term) -> IrValue:
        """It takes the widest vector in which the word has a known place."""
        if pl.features().lanes:
            return self._words.load(self._emit(self._first + index * self._stride), 1, self._mask)[
                0
            ]
        for width in (4, 2, 1):
            vector, place = divide(index, width)
            if isinstance(place, int) and (width == 1 or self._format.length % (4 * width) == 0):
                return self._words.load(pl.select(self._mask, self._emit(vector), 0), width)[place]
        raise AssertionError("a word is a vector of one")
