"""Text from tokens as they arrive."""

import codecs
from collections.abc import Sequence

from pumice.core.errors import InputError
from pumice.llm.text.search import unfinished
from pumice.llm.text.tokenizer import Tokenizer, check_text


class TextStream:
    """Gives whole characters, up to the first stop string. `after` is the prompt's tokens."""

    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], after: Sequence[int] = ()
    ) -> None:
        self._stop = [stop] if isinstance(stop, str) else list(stop)
        for word in self._stop:
            check_text(word)
            if not word:
                raise InputError("a stop string cannot be empty")
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_space = tokenizer.adds_space(after)
        self._held = ""
        self.is_stopped = False

    def push(self, token: int) -> str:
        data = self._tokenizer.bytes_of(token)
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        return self._release(self._decoder.decode(data), is_last=False)

    def finish(self) -> str:
        """What was held back. An unfinished character becomes U+FFFD."""
        return self._release(self._decoder.decode(b"", final=True), is_last=True)

    def _release(self, new: str, is_last: bool) -> str:
        if self.is_stopped:
            return ""
        text = self._held + new
        if starts := [text.index(word) for word in self._stop if word in text]:
            self.is_stopped = True
            return text[: min(starts)]
        end = len(text) if is_last else unfinished(text, self._stop)
        self._held = text[end:]
        return text[:end]
