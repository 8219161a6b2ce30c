"""Log probabilities in OpenAI's two forms."""

import codecs
from collections.abc import Sequence
from typing import Any

from pumice.llm import LanguageModel, Token

_LEAST = -9999.0  # JSON has no infinity, and this is what OpenAI sends for it


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST else _LEAST


def _text(data: bytes) -> str:
    """A token may be part of a character. Escapes keep such tokens apart."""
    return data.decode(errors="backslashreplace")


def chat_logprobs(model: LanguageModel, tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        data = model.token_bytes(token_id)
        return {"token": _text(data), "logprob": _finite(logprob), "bytes": list(data)}

    content = [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


class TextLogprobs:
    """The form of /v1/completions, whose offsets count on from one chunk to the next."""

    def __init__(self, model: LanguageModel) -> None:
        self._bytes = model.token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def of(self, tokens: Sequence[Token]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._bytes(token.id)))
        return {
            "tokens": [_text(self._bytes(token.id)) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [
                {_text(self._bytes(other)): _finite(logprob) for other, logprob in token.top}
                for token in tokens
            ],
            "text_offset": offsets,
        }
