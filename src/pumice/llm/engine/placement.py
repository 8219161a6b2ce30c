"""Deals a model's layers out to its devices, and finds how much cache fits beside them."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pumice.core.blocks import FORMATS
from pumice.core.dtypes import DType
from pumice.core.errors import OutOfMemoryError
from pumice.core.text import format_bytes
from pumice.execution.executor.interface import DeviceExecutor
from pumice.llm.checkpoint import Checkpoint
from pumice.llm.engine.stages import entry_bytes
from pumice.llm.models.caches import PAGE, pools_of

CHUNK = 512
"""The most tokens of a prompt that one call takes."""
_MOST_LOGITS = 1 << 23  # of one call that gives them for every token
_LEAST_CONTEXT = 2048  # the default is the longest that fits, if this does
_SPARE_PAGES = 2  # for the token that is queued ahead, and for a pool's least size
_LARGEST_POOL = 2**32 - 1  # in bytes, so that 32 bits count its elements


class Placement(NamedTuple):
    layers: list[range]
    """For each device. The first that have room take them all."""
    pages: int
    """The most that the cache may grow to."""
    context: int


def logit_rows(vocabulary: int) -> int:
    return max(2, _MOST_LOGITS // vocabulary)


class _Costs:
    def __init__(self, checkpoint: Checkpoint, dtype: DType, batch: int, largest: int) -> None:
        config, weights = checkpoint.config, checkpoint.weights
        pools = [pools_of(config, number, dtype) for number in range(len(config.layers))]
        self.page = [entry_bytes(own, paged=True) for own in pools]
        self.fixed = [batch * entry_bytes(own, paged=False) for own in pools]
        for name, weight in weights.items():
            if name.startswith("blk."):
                self.fixed[int(name.split(".")[1])] += weight.data.nbytes
        self.embedding = weights["token_embd.weight"].data.nbytes
        self.is_tied = "output.weight" not in weights
        self.head = self.embedding if self.is_tied else weights["output.weight"].data.nbytes
        widest = max(max(x.shape) for name, x in weights.items() if name.startswith("blk."))
        used = config.experts.used if config.experts else 1
        rows = min(CHUNK, config.context)
        logits = config.vocabulary * max(8 * batch, min(rows, logit_rows(config.vocabulary)))
        self.working = 4 * (4 * rows * used * widest + logits)
        """An estimate, for a chunk of a prompt and for sampling."""
        entries = (entry_bytes([pool], paged=True) for own in pools for pool in own)
        self.most_pages = largest // max(1, *entries)

    def need(self, layers: range, pages: int) -> int:
        is_first, is_last = layers.start == 0, layers.stop == len(self.fixed)
        ends = self.embedding * is_first + self.head * (is_last and not (is_first and self.is_tied))
        growing = max(self.page[i] for i in layers)  # a pool that grows is held twice
        cache = pages * (sum(self.page[i] for i in layers) + growing)
        return self.working + ends + sum(self.fixed[i] for i in layers) + cache

    def deal(self, rooms: Sequence[float], pages: int) -> list[range] | None:
        dealt, start = [], 0
        for room in rooms:
            stops = range(start + 1, len(self.fixed) + 1)
            stop = max(
                (x for x in stops if self.need(range(start, x), pages) <= room), default=start
            )
            dealt.append(range(start, stop))
            start = stop
        return dealt if start == len(self.fixed) else None


def _greatest(fits: Callable[[int], object], most: int) -> int:
    """The greatest number up to `most` that fits, or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))


def place(
    checkpoint: Checkpoint,
    executors: Sequence[DeviceExecutor],
    dtype: DType,
    context: int | None,
    batch: int,
) -> Placement:
    rooms = {x.info.id: x.capacity() for x in executors}
    largest = min(
        [_LARGEST_POOL, *(x.device.features.max_allocation for x in executors if x.device)]
    )
    costs, free = _Costs(checkpoint, dtype, batch, largest), list(rooms.values())
    wanted = context or checkpoint.config.context
    pages = min(-(-wanted // PAGE) + _SPARE_PAGES, costs.most_pages)
    pages = _greatest(lambda count: costs.deal(free, count), pages)
    fitting = min(wanted, max(0, pages - _SPARE_PAGES) * PAGE)
    if fitting < (context or min(wanted, _LEAST_CONTEXT)):
        raise _refusal(checkpoint, costs, rooms, context or min(wanted, _LEAST_CONTEXT), fitting)
    layers = costs.deal(free, pages) or []

    def fits(count: int) -> bool:
        return all(costs.need(x, count) <= room for x, room in zip(layers, free, strict=True) if x)

    return Placement(layers, _greatest(fits, min(batch * pages, costs.most_pages)), fitting)


def _refusal(
    checkpoint: Checkpoint, costs: _Costs, rooms: dict[str, float], context: int, fitting: int
) -> OutOfMemoryError:
    need = costs.need(range(len(costs.fixed)), -(-context // PAGE) + _SPARE_PAGES)
    weights, room = checkpoint.weights.values(), sum(rooms.values())
    stored, count = sum(x.data.nbytes for x in weights), sum(math.prod(x.shape) for x in weights)
    remedies = [f"context={fitting}"] * (fitting > 0)
    for name in ("q8_0", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k"):
        elements, length, *_ = FORMATS[name]
        if need - stored + (smaller := count * length // elements) <= room:
            remedies.append(f"weights in {name} ({format_bytes(smaller)})")
            break
    remedies += [f'more devices, as in device=["{next(iter(rooms))}", "cpu"]'] * (
        "cpu" not in rooms
    )
    listed = ", or ".join(remedies) or "a smaller model"
    has = ", and ".join(f"{x} has {format_bytes(int(min(n, 2**62)))}" for x, n in rooms.items())
    return OutOfMemoryError(
        f"the model needs {format_bytes(need)} with a context of {context}, {format_bytes(stored)} "
        f"of it for weights, but {has}. What would fit: {listed}"
    )
