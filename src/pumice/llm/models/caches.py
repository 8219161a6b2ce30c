"""What a layer remembers of earlier tokens, and how a call reads and extends that.

Keys and values lie in pages, which a table lends to sequences. A delta layer has a state in each
slot, and a sequence holds one slot.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pumice import ops
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, DType
from pumice.graph.value import Value
from pumice.llm.checkpoint import Attention, Config
from pumice.ops.arithmetic import absolute, coded, remainder
from pumice.ops.indexing import arange, scatter
from pumice.ops.nn.attention import attention, join_heads
from pumice.ops.shaping import stack

PAGE = 64
"""The tokens of a page."""
DTYPES = {"float16": FLOAT16, "int8": INT8, "float32": FLOAT32}
_HALF = float(np.finfo(FLOAT16).max)


class Pool(NamedTuple):
    """A tensor whose first axis counts pages, or else slots."""

    is_paged: bool
    entry: tuple[int, ...]
    dtype: DType


def pools_of(config: Config, number: int, dtype: DType) -> list[Pool]:
    if isinstance(layer := config.layers[number], Attention):
        heads = (PAGE, 2, config.kv_heads)
        scales = [Pool(True, (*heads, 1), FLOAT32)] * (dtype == INT8)
        return [Pool(True, (*heads, config.head_size), dtype), *scales]
    channels = 2 * layer.key_heads * layer.key_size + layer.value_heads * layer.value_size
    return [
        Pool(False, (layer.taps - 1, channels), FLOAT32),
        Pool(False, (layer.value_heads, layer.key_size, layer.value_size), FLOAT32),
    ]


@dataclass(frozen=True)
class Places:
    """Where the tokens of a call belong. Each tensor has a row for each sequence."""

    positions: Value
    slots: Value
    pages: Value

    @staticmethod
    def of(table: Value, tokens: Value) -> "Places":
        """A row of `table` has the position of the first token, the slot, and then the pages."""
        starts, slots = (ops.slice_axis(table, 1, i, i + 1) for i in (0, 1))
        pages = ops.slice_axis(table, 1, 2, table.shape[1])
        return Places(starts + arange(tokens.shape[1]), ops.squeeze(slots, [1]), pages)


@dataclass
class Cache:
    """That of one layer. Writing replaces its pools."""

    places: Places
    pools: list[Value]

    def attend(
        self, queries: Value, keys: Value, values: Value, scale: float, window: int | None
    ) -> Value:
        """Over these and all earlier keys. Each is [sequences, tokens, heads, features]."""
        self._append(stack([keys, values], 2))
        keys, values = self._read(0), self._read(1)
        queries = ops.convert(ops.permute(queries, (0, 2, 1, 3)), keys.dtype)
        own, others = ops.expand_dims(self.places.positions, [1, 3]), arange(keys.shape[2])
        is_seen = (others <= own) & (others > own - window) if window else others <= own
        result = attention(queries, keys, values, [is_seen], scale=scale, narrows=True).result
        return ops.convert(join_heads(result), FLOAT32)

    def _append(self, entries: Value) -> None:
        """Clipped, since a weight of 0 would not hide an infinity from a page's next user."""
        positions, dtype = self.places.positions, self.pools[0].dtype
        if dtype == INT8:
            scales = ops.reduce("maximum", absolute(entries), [-1]) / 127
            codes = ops.elementwise("round", entries / ops.where(scales > 0, scales, 1))
            parts = [ops.cast(codes, INT8), ops.minimum(scales, _HALF / 127)]
        else:
            most = float(np.finfo(dtype).max)
            parts = [ops.cast(ops.clip(entries, -most, most), dtype)]
        at = [
            ops.take_along_axis(self.places.pages, positions / PAGE, 1),
            remainder(positions, PAGE),
        ]
        self.pools = [scatter(x, at, part) for x, part in zip(self.pools, parts, strict=True)]

    def _read(self, which: int) -> Value:
        """The keys or the values, as [sequences, heads, positions, features]."""
        halves = (ops.slice_axis(coded(pool), 2, which, which + 1) for pool in self.pools)
        paged, *scales = (ops.gather(half, [self.places.pages]) for half in halves)
        if scales:
            paged = ops.convert(ops.convert(paged, FLOAT32) * scales[0], FLOAT16)
        count, pages, _, _, heads, features = paged.shape
        return ops.permute(ops.reshape(paged, (count, pages * PAGE, heads, features)), (0, 2, 1, 3))

    def state(self, which: int) -> Value:
        """It is 0 for a sequence that begins."""
        held = ops.gather(self.pools[which], [self.places.slots])
        starts = ops.slice_axis(self.places.positions, 1, 0, 1)
        return ops.where(ops.expand_dims(starts, range(2, held.ndim)) > 0, held, 0)

    def keep(self, which: int, state: Value) -> None:
        self.pools[which] = scatter(self.pools[which], [self.places.slots], state)
