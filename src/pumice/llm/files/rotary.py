"""RoPE's settings, under transformers' names, as the frequencies that they stand for."""

import math

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Rotary
from pumice.llm.files.settings import Settings


def rotary(
    rope: Settings, features: int, is_interleaved: bool, divisors: NDArray | float = 1.0
) -> Rotary:
    base, magnitude = rope.number("rope_theta"), 1.0
    if features < 2 or features % 2 or base <= 1:
        raise ModelError(f"{rope.origin}: RoPE cannot turn {features} features with base {base}")
    frequencies = base ** (-np.arange(0, features, 2) / features) / divisors
    slowed: NDArray | float
    match _kind(rope):
        case "default":
            return Rotary(tuple(frequencies.tolist()), is_interleaved)
        case "linear":
            slowed = 1.0
        case "llama3":
            slowed = _llama3(rope, frequencies)
        case "yarn":
            slowed, magnitude = _yarn(rope, features, base), _yarn_magnitude(rope)
        case other:
            raise UnsupportedError(
                f"{rope.origin} scales RoPE by {other!r}, and Pumice has linear, llama3 and yarn"
            )
    frequencies *= 1 - slowed + slowed / rope.number("factor")
    return Rotary(tuple(frequencies.tolist()), is_interleaved, magnitude)


def stretched(rope: Settings, context: int) -> int:
    """YaRN is often switched on in a config whose own length is left as it was."""
    if _kind(rope) != "yarn":
        return context
    return max(context, int(_original(rope) * rope.number("factor")))


def _kind(rope: Settings) -> str:
    return rope.text("rope_type", rope.text("type", "default"))


def _original(rope: Settings) -> int:
    return rope.count("original_max_position_embeddings")


def _ramp(x: NDArray, start: float, stop: float) -> NDArray:
    ramp: NDArray = np.clip((x - start) / ((stop - start) or 1e-3), 0, 1)
    return ramp


def _llama3(rope: Settings, frequencies: NDArray) -> NDArray:
    """How far each pair is slowed, by its number of turns over the original context."""
    turns = _original(rope) * frequencies / math.tau
    return 1 - _ramp(turns, rope.number("low_freq_factor", 1), rope.number("high_freq_factor", 4))


def _yarn(rope: Settings, features: int, base: float) -> NDArray:
    """The same, but linear in the pair's index."""
    first, last = (
        features / 2 * math.log(_original(rope) / (turns * math.tau), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(features / 2), max(first, 0), min(last, features - 1))


def _yarn_magnitude(rope: Settings) -> float:
    growth = 0.1 * max(math.log(rope.number("factor")), 0)
    above, below = (rope.number(key, 0, zero=True) for key in ("mscale", "mscale_all_dim"))
    usual = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return rope.number("attention_factor", usual)
