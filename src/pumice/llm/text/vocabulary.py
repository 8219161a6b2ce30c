"""A model's tokens and how text splits into them, in one form for all kinds of file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

SPACE = "▁"
"""SentencePiece writes a space so."""

ENDINGS = (
    "<|endoftext|>", "<|im_end|>", "<|end|>",
    "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<end_of_turn>", "<eos>",
)  # fmt: skip
"""These end a turn even if the files do not say so. `</s>` is absent: to Gemma it is HTML."""

Prefix = Literal["never", "if missing", "always"]


@dataclass(frozen=True)
class Added:
    """A token that is matched in the text before the rest is split."""

    id: int
    is_control: bool
    strips_left: bool = False
    strips_right: bool = False


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[str]
    """By id, as the files spell them."""
    added: Mapping[str, Added]
    pipeline: dict[str, Any]
    """The model, normalizer and pre-tokenizer of a tokenizer.json, which add no prefix."""
    is_byte_level: bool
    prefixes: tuple[Prefix, Prefix]
    """When a space goes before the text's start, and before text that follows an added token."""
    named: Mapping[str, str]
    """`bos_token` and its like, for chat templates."""
    begin: int | None
    """The token that goes before a prompt, if the model wants one."""
    ends: frozenset[int]
