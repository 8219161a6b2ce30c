"""From text to tokens and back.

The `tokenizers` library gets only the text between added tokens. Those are found here, because
whether one counts depends on who wrote it.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pumice.core.errors import ArgumentError, Error, InputError, ModelError, UnsupportedError
from pumice.llm.text.from_folder import read_folder
from pumice.llm.text.from_gguf import read_gguf
from pumice.llm.text.libraries import library
from pumice.llm.text.replies import MARKERS
from pumice.llm.text.search import Finder
from pumice.llm.text.vocabulary import SPACE, Prefix, Vocabulary

# Added tokens that steer a model, although its files may not call them control tokens.
# Others, such as Gemma's `<table>` and runs of spaces, are ordinary text.
_STEERING = re.compile(
    r"<[|\uff5c].+>|<.+\|>|</?(think|tools?|tool_\w+|\w+_of_\w+)>|\[/?[A-Z_]+\]|\[PAD\d+\]"
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 on.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN1 = {0x100 + index: byte for index, byte in enumerate(_HIDDEN)}


class Tokenizer:
    def __init__(self, vocabulary: Mapping[str, Any]) -> None:
        self._vocabulary = found = _read(vocabulary)
        self._encoder = _build(found.pipeline)
        found.pipeline.clear()  # the merges take tens of megabytes
        self.size = len(found.pieces)
        self.ends = found.ends
        self.named = found.named
        self.reserved = {
            text: added.id
            for text, added in found.added.items()
            if len(text) > 1
            and (added.is_control or added.id in found.ends or _STEERING.fullmatch(text))
        }
        """The tokens that plain text never gives, by their spelling."""
        self._reserved_ids = frozenset(self.reserved.values())
        self._any_added = Finder(found.added)
        self._plain_added = Finder(found.added.keys() - self.reserved.keys())

    def encode(self, text: str, *, special: bool = False, begin: bool = True) -> list[int]:
        """With `special`, control tokens in the text count. `begin` adds a BOS, if wanted."""
        ids = self._encode(text, self._any_added if special else self._plain_added, "")
        first = self._vocabulary.begin
        return [first, *ids] if begin and first is not None and ids[:1] != [first] else ids

    def encode_escaped(self, text: str, escape: str) -> list[int]:
        """Control tokens count, except those that `escape` interrupts. It is then left out."""
        return self._encode(text, self._any_added, escape)

    def encode_fragment(self, text: str) -> list[int]:
        """The tokens of text that continues other text, with no added token or space."""
        ids: list[int] = self._encoder.encode(text, add_special_tokens=False).ids
        if self._reserved_ids.isdisjoint(ids):
            return ids
        return [part for token in ids for part in self._spelled(token)]

    def decode(self, ids: Iterable[int]) -> str:
        """Control tokens are left out, and bytes that are not UTF-8 become U+FFFD."""
        text = b"".join(map(self.bytes_of, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space(()) else text

    def bytes_of(self, token: int) -> bytes:
        """Empty for control tokens, but not for the markers of reasoning and of tool calls."""
        if token < 0:
            raise InputError(f"a token cannot be negative, got {token}")
        if token >= self.size or token in self.ends:
            return b""
        piece = self._vocabulary.pieces[token]
        added = self._vocabulary.added.get(piece)
        if added and added.is_control and piece not in MARKERS:
            return b""
        if not self._vocabulary.is_byte_level:
            byte = _BYTE_TOKEN.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE, " ").encode()
        return piece.encode() if added else piece.translate(_TO_LATIN1).encode("latin-1", "replace")

    def adds_space(self, after: Sequence[int]) -> bool:
        """Whether a space that follows these tokens is SentencePiece's, and not the text's."""
        is_start = len(after) == 0 or after[-1] in self._reserved_ids
        return is_start and self._vocabulary.prefixes[0] != "never"

    def _encode(self, text: str, finder: Finder, escape: str) -> list[int]:
        check_text(text)
        ids: list[int] = []
        prefix, later = self._vocabulary.prefixes
        done, strips = 0, False
        for start, word in finder.find(text):
            if start < done:
                continue
            added = self._vocabulary.added[word]
            plain = text[done:start].replace(escape, "")
            plain = plain.rstrip() if added.strips_left else plain
            ids += self._encode_plain(plain.lstrip() if strips else plain, prefix)
            ids.append(added.id)
            done, strips, prefix = start + len(word), added.strips_right, later
        plain = text[done:].replace(escape, "")
        return ids + self._encode_plain(plain.lstrip() if strips else plain, prefix)

    def _encode_plain(self, text: str, prefix: Prefix) -> list[int]:
        if not text:
            return []
        if prefix == "always" or (prefix == "if missing" and text[0] not in (" ", SPACE)):
            text = " " + text
        return self.encode_fragment(text)

    def _spelled(self, token: int) -> list[int]:
        """Merges can lead to a control token. Its characters then go one by one."""
        if token not in self._reserved_ids:
            return [token]
        piece = self._vocabulary.pieces[token]
        return [id for c in piece for id in self._encoder.encode(c, add_special_tokens=False).ids]


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"text must be a str, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise InputError(f"text is not Unicode: it has the lone surrogate U+{code:X}") from None


def _read(vocabulary: Mapping[str, Any]) -> Vocabulary:
    try:
        if "tokenizer.ggml.model" in vocabulary:
            return read_gguf(vocabulary)
        if "tokenizer.json" in vocabulary:
            return read_folder(vocabulary)
    except Error:
        raise
    except KeyError as error:
        raise ModelError(f"the model's tokenizer lacks {error}") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ModelError(f"the model's tokenizer is damaged: {error}") from error
    raise UnsupportedError("the model has no tokenizer: no tokenizer.json or tokenizer.ggml.model")


def _build(pipeline: Mapping[str, Any]) -> Any:
    tokenizers = library("tokenizers")
    try:
        spec = json.dumps({"version": "1.0", "added_tokens": [], **pipeline})
        encoder = tokenizers.Tokenizer.from_str(spec)
        return encoder.compile() if hasattr(encoder, "compile") else encoder  # since 1.0
    except Exception as error:  # before 1.0, it raises nothing narrower
        raise ModelError(f"the model's tokenizer cannot be built: {error}") from error
