"""Picks each sequence's next token from its logits, on the device.

A draw is the greatest logit after Gumbel noise. That noise is a function of the seed, the position
and the token, so a sequence draws the same whatever runs beside it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pumice import ops
from pumice.core.dtypes import FLOAT32, INT32, UINT32, NDArray
from pumice.execution import CompiledFunction, Parameter
from pumice.execution.executor.interface import DeviceExecutor
from pumice.graph.value import Value
from pumice.ops.arithmetic import bitcast, equal, log
from pumice.ops.indexing import arange, unstack
from pumice.ops.scan import scan
from pumice.ops.sorting import sort, top_k
from pumice.runtime.arrays import Data, downloading

MOST_LOGPROBS = 20
NOT_FINITE = -1
"""In the place of a token, where a logit is NaN or infinite."""


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int
    logprobs: int | None
    """How many of the likeliest tokens to report. With 0, only the one that is picked."""


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    """By the model's own logits, before temperature and all filters."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens, each with its log-probability."""


class Draw(NamedTuple):
    sampling: Sampling
    position: int
    allowed: NDArray | None
    """A bit for each token, in int32."""


class Picked(NamedTuple):
    ids: Data
    """[sequences, 1], for the next call."""
    read: Callable[[], list[Token]]
    """It waits for these, and for no later work."""


class Sampler:
    def __init__(self, vocabulary: int, executor: DeviceExecutor) -> None:
        self._vocabulary, self._words = vocabulary, -(-vocabulary // 32)
        parameters = [
            Parameter("logits", FLOAT32, ("sequences", vocabulary)),
            Parameter("filters", FLOAT32, ("sequences", 4)),
            Parameter("keys", UINT32, ("sequences", 3)),
            Parameter("allowed", INT32, None),
        ]
        self._function = CompiledFunction(_build, parameters, executor)

    def pick(self, logits: Data, draws: Sequence[Draw]) -> Picked:
        own, most = [draw.sampling for draw in draws], self._vocabulary
        steps = {
            "mask": any(draw.allowed is not None for draw in draws),
            "draw": any(x.temperature for x in own),
            "rank": any(x.temperature and (x.top_k or x.top_p < 1) for x in own),
            "report": any(x.logprobs is not None for x in own),
        }
        filters = [(x.temperature, min(x.top_k or most, most), x.top_p, x.min_p) for x in own]
        keys = [(*divmod(draw.sampling.seed, 2**32), draw.position) for draw in draws]
        allowed = np.full((len(draws), self._words * steps["mask"]), -1, INT32)
        for row, draw in zip(allowed, draws, strict=True):
            if draw.allowed is not None:
                row[:] = draw.allowed
        inputs = [logits, np.array(filters, FLOAT32), np.array(keys, UINT32), allowed]
        selection = tuple(name for name, is_needed in steps.items() if is_needed)
        results = self._function(selection, inputs, frozenset(range(1 + 3 * steps["report"])))
        fetches = [*map(downloading, results)]
        return Picked(results[0], lambda: _tokens(own, *(fetch().tolist() for fetch in fetches)))


def _tokens(own: Sequence[Sampling], ids: list[list[int]], *report: list[list[Any]]) -> list[Token]:
    def token(row: int, count: int | None) -> Token:
        if count is None:
            return Token(ids[row][0])
        (logprob,), likeliest, logprobs = (part[row] for part in report)
        return Token(ids[row][0], logprob, tuple(zip(likeliest[:count], logprobs, strict=False)))

    return [token(row, sampling.logprobs) for row, sampling in enumerate(own)]


def _build(selection: tuple[str, ...], inputs: list[Value]) -> list[Value]:
    logits, filters, keys, allowed = inputs
    scores, tokens = logits, arange(logits.shape[1], UINT32)
    if "mask" in selection:
        words = ops.gather(
            ops.reshape(allowed, (logits.shape[0], allowed.shape[1])), [tokens / 32], 1
        )
        bits = ops.elementwise("shift_right", bitcast(words, UINT32), tokens & 31) & 1
        scores = ops.where(bits > 0, scores, -math.inf)
    if "draw" in selection:
        temperature, count, mass, least = (ops.expand_dims(x, [1]) for x in unstack(filters))
        scaled = (scores - ops.reduce("maximum", scores, [1])) / temperature
        floor = log(least)
        if "rank" in selection:
            floor = ops.maximum(floor, _last_kept(scaled, count, mass))
        drawn = ops.where(scaled >= floor, scaled + _gumbel(tokens, keys), -math.inf)
        scores = ops.where(temperature > 0, drawn, scores)
    picked = ops.convert(ops.argmax(scores, 1), INT32)
    is_finite = equal(ops.reduce("add", logits * 0, [1]), 0)
    results = [ops.where(is_finite, picked, NOT_FINITE)]
    if "report" in selection:
        logprobs = ops.log_softmax(logits, [1])
        values, likeliest = top_k(logprobs, min(MOST_LOGPROBS, int(logits.shape[1])), 1)
        results += [ops.take_along_axis(logprobs, picked, 1), ops.convert(likeliest, INT32), values]
    return results


def _last_kept(scaled: Value, count: Value, mass: Value) -> Value:
    """The least score of the first `count`, and among those of the fewest that have `mass`."""
    ranked = sort(scaled, 1, descending=True)
    is_early = arange(scaled.shape[1], FLOAT32) < count
    weights = ops.where(is_early, ops.exp(ranked), 0)
    before = scan("add", weights, 1, exclusive=True)
    is_needed = (before <= 0) | (before < mass * ops.reduce("add", weights, [1])) | (mass >= 1)
    return ops.reduce("minimum", ops.where(is_early & is_needed, ranked, math.inf), [1])


def _gumbel(tokens: Value, keys: Value) -> Value:
    high, low, position = (ops.expand_dims(x, [1]) for x in unstack(keys))
    bits = ops.elementwise("philox", tokens, position, 0, 0, low, high, 0)
    # Great noise comes from the numbers near 0, where floats are dense.
    uniform = ops.minimum((ops.cast(bits, FLOAT32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -log(-ops.elementwise("log1p", -uniform))
