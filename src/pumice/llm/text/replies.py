"""Splitting a streamed reply into content, reasoning and tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pumice.llm.text import calls
from pumice.llm.text.search import unfinished

THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
_OPEN, _CLOSE, _MISTRAL = "<tool_call>", "</tool_call>", "[TOOL_CALLS]"
MARKERS = frozenset([*THOUGHTS, *THOUGHTS.values(), _OPEN, _CLOSE, _MISTRAL, "[CALL_ID]", "[ARGS]"])
"""The parser must see these as text, even where they are control tokens."""

_BARE_HEADS = ('{"name":', '{"type":"function"')


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """The text of a JSON object."""


Event = Content | Reasoning | ToolCall


class ReplyParser:
    """White space beside a marker belongs to it. Without `tools`, nothing is a call.

    `opened` is the marker of reasoning that the prompt ends with, if any.
    """

    def __init__(self, tools: Sequence[Mapping[str, Any]] | None = None, opened: str = "") -> None:
        functions = [tool.get("function", tool) for tool in tools or ()]
        self._schemas = {function["name"]: function.get("parameters") for function in functions}
        self._closer = THOUGHTS.get(opened, "")
        # A state takes what it can of the text. It returns the next state, or None to wait.
        self._state: Callable[[], Any] = self._reasoning if opened else self._start
        self._text = ""
        self._events: list[Event] = []
        self._follows_marker = bool(opened)
        self._is_finished = False

    def feed(self, text: str) -> list[Event]:
        self._text += text
        while state := self._state():
            self._state = state
        events, self._events = self._events, []
        return events

    def finish(self) -> list[Event]:
        self._is_finished = True
        return self.feed("")

    def _start(self) -> Any:
        text = self._text.lstrip()
        for opener, closer in THOUGHTS.items():
            if text.startswith(opener):
                self._closer = closer
                self._resume(text[len(opener) :])
                return self._reasoning
        may_open = any(opener.startswith(text) for opener in THOUGHTS)
        return None if may_open and not self._is_finished else self._answer

    def _reasoning(self) -> Any:
        if not self._pass_until([self._closer], Reasoning):
            return None
        self._resume(self._text.lstrip().removeprefix(self._closer))
        return self._answer

    def _answer(self) -> Any:
        """Llama 3's calls have no marker: they are the whole answer."""
        if not self._schemas:
            return self._content
        head = re.sub(r"\s", "", self._text[:256])
        if not any(head[: len(bare)] == bare[: len(head)] for bare in _BARE_HEADS):
            return self._content
        if not self._is_finished:
            return None
        found = calls.read_bare(self._text)
        if found and all(name in self._schemas for name, _ in found):
            self._call(found, "")
        return self._content

    def _content(self) -> Any:
        marker = self._pass_until([_OPEN, _MISTRAL] if self._schemas else [], Content)
        return {_OPEN: self._tagged, _MISTRAL: self._mistral}.get(marker)

    def _tagged(self) -> Any:
        start = self._text.index(_OPEN) + len(_OPEN)
        end = self._text.find(_CLOSE, start)
        # The closing tag may also stand inside one of the arguments.
        while end >= 0 and calls.is_in_value(self._text[start:end]):
            end = self._text.find(_CLOSE, end + 1)
        if end < 0 and not self._is_finished:
            return None
        end = len(self._text) if end < 0 else end
        found = calls.read_tagged(self._text[start:end], self._schemas)
        return self._call(found, self._text[end + len(_CLOSE) :]) if found else self._reject(start)

    def _mistral(self) -> Any:
        start = self._text.index(_MISTRAL) + len(_MISTRAL)
        if not self._is_finished:
            return None
        found, rest = calls.read_mistral(self._text[start:])
        return self._call(found, rest) if found else self._reject(start)

    def _call(self, found: list[calls.Call], rest: str) -> Any:
        self._events += [ToolCall(*call) for call in found]
        self._resume(rest)
        return self._content

    def _reject(self, end: int) -> Any:
        """The marker that ends there began no call, so it is content."""
        self._events.append(Content(self._text[:end]))
        self._text = self._text[end:]
        return self._content

    def _resume(self, rest: str) -> None:
        self._text, self._follows_marker = rest, True

    def _pass_until(self, markers: list[str], kind: type[Content | Reasoning]) -> str:
        """Emits the text that cannot belong to a marker. Returns the marker if one has come."""
        if self._follows_marker:
            self._text = self._text.lstrip()
            self._follows_marker = not self._text
        text = self._text
        found = [(text.index(marker), marker) for marker in markers if marker in text]
        end, marker = min(found, default=(len(text), ""))
        if marker or (markers and not self._is_finished):
            end = len(text[: end if marker else unfinished(text, markers)].rstrip())
        if end:
            self._events.append(kind(text[:end]))
        self._text = text[end:]
        return marker
