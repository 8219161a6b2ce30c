"""From a conversation to the tokens of its prompt."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pumice.core.caching import cached_property
from pumice.core.errors import InputError, ModelError, UnsupportedError
from pumice.llm.text.from_folder import parsed
from pumice.llm.text.libraries import library
from pumice.llm.text.messages import plain_messages, plain_tools
from pumice.llm.text.replies import THOUGHTS, ReplyParser
from pumice.llm.text.search import Finder
from pumice.llm.text.tokenizer import Tokenizer, check_text

Objects = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """A model without a template can still complete text, so only `encode` objects to that."""

    def __init__(self, vocabulary: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self._sources = _sources(vocabulary)
        self._tokenizer = tokenizer

    def encode(
        self, messages: Objects, *, tools: Objects | None = None, **variables: Any
    ) -> list[int]:
        """The prompt for the assistant's next turn. Only the template writes control tokens."""
        tools = plain_tools(tools)
        source = self._sources.get("tool_use" if tools else "") or self._sources.get("default")
        if not source:
            raise UnsupportedError("the model has no chat template, so it can only complete text")
        library("jinja2")
        from pumice.llm.text.sandbox import render

        # Digits survive whatever a template does to a string: tojson, repr, trim or upper.
        escape = f"{secrets.randbelow(10**30):030}"
        plain = plain_messages(messages, short_ids=bool(re.search(r"length *!= *9", source)))
        given = {"documents": None, "add_generation_prompt": True, **variables, "tools": tools}
        try:
            given = self._escaped(given, escape)
            given["messages"] = [self._escaped_message(message, escape) for message in plain]
        except RecursionError:
            raise InputError("the messages or tools are nested too deeply") from None
        text = render(source, {**self._tokenizer.named, **given})
        return self._tokenizer.encode_escaped(text, escape)

    def parser(self, prompt_ids: Sequence[int], tools: Objects | None = None) -> ReplyParser:
        """A parser for the reply to that prompt."""
        tail = self._tokenizer.decode(prompt_ids[-16:]).rstrip()
        for opener in filter(tail.endswith, THOUGHTS):
            # Spelled out, it is the end of a user's message.
            token = self._tokenizer.reserved.get(opener)
            if token is None or token in prompt_ids[-4:]:
                return ReplyParser(plain_tools(tools), opener)
        return ReplyParser(plain_tools(tools))

    def _escaped_message(self, message: dict[str, Any], escape: str) -> Any:
        escaped = self._escaped(message, escape)
        if message["role"] == "assistant":
            # Templates look for these to take the reasoning out of the model's earlier replies.
            thoughts = [*THOUGHTS, *THOUGHTS.values()]
            escaped["content"] = self._escaped_text(message["content"], escape, thoughts)
        return escaped

    def _escaped(self, value: Any, escape: str) -> Any:
        """A copy in JSON's types, whose methods are all that a template can call."""
        match value:
            case str():
                return self._escaped_text(value, escape)
            case Mapping():
                return {
                    self._escaped(k, escape): self._escaped(v, escape) for k, v in value.items()
                }
            case list() | tuple():
                return [self._escaped(item, escape) for item in value]
            case None | int() | float():
                return value
        raise InputError(f"a chat holds only JSON's types, got {type(value).__name__}")

    def _escaped_text(self, text: str, escape: str, spared: Collection[str] = ()) -> str:
        """`text` with `escape` after the first character of each control token."""
        check_text(text)
        cuts = {start + 1 for start, word in self._reserved.find(text) if word not in spared}
        # A template may join this text to another, which could complete a token that it begins.
        end = len(text.rstrip())
        cuts |= {i + 1 for i in range(max(end - 64, 0), end) if text[i:end] in self._beginnings}
        edges = sorted(cuts)
        return escape.join(text[i:j] for i, j in zip([0, *edges], [*edges, None], strict=True))

    @cached_property
    def _reserved(self) -> Finder:
        return Finder(self._tokenizer.reserved)

    @cached_property
    def _beginnings(self) -> set[str]:
        words = self._tokenizer.reserved
        return {word[:size] for word in words for size in range(1, min(len(word), 65))}


def _sources(vocabulary: Mapping[str, Any]) -> dict[str, str]:
    """The model's templates by name."""
    found = parsed(vocabulary, "tokenizer_config.json").get("chat_template")
    if isinstance(found, list):
        entries = [entry for entry in found if isinstance(entry, dict)]
        sources = {str(entry.get("name")): entry.get("template") for entry in entries}
    else:
        sources = {"default": found}
    for key, name in [
        ("chat_template.jinja", "default"),
        ("tokenizer.chat_template", "default"),
        ("tokenizer.chat_template.tool_use", "tool_use"),
    ]:
        sources[name] = vocabulary.get(key, sources.get(name))
    if not all(isinstance(source, str | None) for source in sources.values()):
        raise ModelError("the model's chat template is not text")
    return {name: source for name, source in sources.items() if source}
