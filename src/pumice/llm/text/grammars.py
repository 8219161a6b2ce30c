"""Which tokens may come next, if the text must be JSON that fits a schema."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from pumice.core.caching import cached_property
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, UnsupportedError
from pumice.llm.text.libraries import library
from pumice.llm.text.tokenizer import Tokenizer

# With no bound on white space, a weak model can write it for ever.
_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,20}"}


class Grammar:
    """The state of one reply."""

    def __init__(self, matcher: Any, words: int) -> None:
        self._matcher, self._words = matcher, words

    def allowed(self) -> NDArray:
        """int32 words. Bit `i % 32` of word `i // 32` is set if token `i` may come next."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check("the schema cannot be followed")
        return mask[: self._words].copy()

    def take(self, token: int) -> None:
        self._matcher.consume_token(int(token))
        self._check(f"the schema does not allow token {token} here")

    def _check(self, what: str) -> None:
        if self._matcher.is_error():
            raise InputError(f"{what}: {self._matcher.get_error().strip()}")


class Grammars:
    """`width` is the size of the model's logits."""

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer, self._width = tokenizer, width

    def for_schema(self, schema: Mapping[str, Any]) -> Grammar:
        if not isinstance(schema, Mapping):
            raise InputError(f"a schema must be a JSON object, got {type(schema).__name__}")
        guidance = library("llguidance")
        # Under this key, a schema could lift the bounds.
        schema = {key: value for key, value in schema.items() if key != "x-guidance"}
        try:
            text = json.dumps(schema, allow_nan=False)
            source = guidance.LLMatcher.grammar_from_json_schema(text, overrides=_OPTIONS)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the schema is not JSON: {error}") from None
        limits = guidance.LLParserLimits(verbose_errors=False)
        matcher = guidance.LLMatcher(self._tokens, source, log_level=0, limits=limits)
        grammar = Grammar(matcher, -(-self._width // 32))
        grammar.allowed()  # so that a bad schema fails here, and not in a batch
        return grammar

    @cached_property
    def _tokens(self) -> Any:
        guidance = library("llguidance")
        ends = sorted(token for token in self._tokenizer.ends if token < self._width)
        if not ends:
            raise UnsupportedError("a schema needs a model with a token that ends its turn")
        wrapper = guidance.TokenizerWrapper(_Tokens(self._tokenizer, self._width, ends[0]))
        return guidance.LLTokenizer(wrapper, eos_token=ends)


class _Tokens:
    """A tokenizer as llguidance wants it."""

    def __init__(self, tokenizer: Tokenizer, width: int, end: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = end, None
        self.tokens = [tokenizer.bytes_of(token) for token in range(width)]
        reserved = {token: text for text, token in tokenizer.reserved.items() if token < width}
        self.special_token_ids = sorted(reserved)
        for token, text in reserved.items():
            self.tokens[token] = b"\xff" + text.encode()  # its mark of a control token
        self._bytes = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """The tokens of text that the schema dictates, such as a key."""
        data = text.encode() if isinstance(text, str) else text
        ids = self._tokenizer.encode_fragment(data.decode(errors="replace"))
        if b"".join(self.tokens[token] for token in ids if token < len(self.tokens)) == data:
            return ids
        return [self._bytes[byte] for byte in data if byte in self._bytes]  # it was normalised
