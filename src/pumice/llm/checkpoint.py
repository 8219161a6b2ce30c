"""A language model as its files describe it, in one form for all kinds of file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pumice.core.dtypes import NDArray


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """In radians a position, for each pair of a head's first features, after any scaling."""
    is_interleaved: bool
    """Whether a pair is two neighbours, and not one from each half."""
    magnitude: float = 1.0
    """It multiplies the sines and cosines, as in YaRN."""


@dataclass(frozen=True)
class Attention:
    """A layer of softmax attention."""

    rotary: Rotary | None
    window: int | None = None
    """How many keys a query sees, its own included."""


@dataclass(frozen=True)
class Delta:
    """A gated delta layer, which has a state in the place of keys and values."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    is_tiled: bool
    """Whether value head h has the key head `h % key_heads`. Otherwise neighbours share one."""


@dataclass(frozen=True)
class Experts:
    count: int
    used: int
    normalizes: bool
    """Whether the weights of those that a token uses are scaled to sum to 1."""


@dataclass(frozen=True)
class Config:
    architecture: str
    """GGUF's name for it."""
    layers: tuple[Attention | Delta, ...]
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    """The length that it was trained for."""
    epsilon: float
    score_scale: float
    logit_cap: float = 0
    experts: Experts | None = None
    ffn_width: int = 0
    """The inner width of a feed-forward block, or of one expert."""


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    """Row-major, so a linear layer's is [outputs, inputs]."""
    data: NDArray
    """Floats of that shape, or else the flat bytes of its blocks. It may be a view of a file."""
    format: str = ""
    """One of `core.blocks.FORMATS`, or "" for floats."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: Config
    weights: Mapping[str, Weight]
    """As `files.tensors` lists them. A folder's experts are stacked anew at each look-up."""
    vocabulary: Mapping[str, Any]
    """A GGUF file's `tokenizer.*` entries, or the texts of a folder's tokenizer files by name."""
    identity: str
    """It changes when the files do."""
