"""A generation's steps as OpenAI's reply, whole or in chunks."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pumice.llm import Content, Generation, LanguageModel, Reasoning, Step, Token, ToolCall
from pumice.llm.generation import Event
from pumice.serve.logprobs import TextLogprobs, chat_logprobs
from pumice.serve.requests import ChatRequest, Request, TextRequest
from pumice.serve.tools import forced_call

Json = dict[str, Any]


class Reply(ABC):
    _prefix: str
    _object: str
    _chunk_object: str

    def __init__(self, model: LanguageModel, request: Request, generation: Generation) -> None:
        self._generation = generation
        self._streams_usage = request.stream_options.include_usage
        self._head = {
            "id": f"{self._prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
        }

    async def whole(self, steps: AsyncIterator[Step]) -> Json:
        every = [step async for step in steps]
        events = [event for step in every for event in step.events]
        choice = self._choice(events, [step.token for step in every if step.token], is_last=True)
        return self._head | {"object": self._object, "choices": [choice], "usage": self._usage()}

    async def chunks(self, steps: AsyncIterator[Step]) -> AsyncIterator[Json]:
        head = self._head | {"object": self._chunk_object}
        if self._streams_usage:
            head["usage"] = None
        async for step in steps:
            tokens = [step.token] if step.token else []
            yield head | {"choices": [self._choice(step.events, tokens, is_last=False)]}
        yield head | {"choices": [self._choice([], [], is_last=True)]}
        if self._streams_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _choice(self, events: Sequence[Event], tokens: Sequence[Token], is_last: bool) -> Json: ...

    def _usage(self) -> Json:
        generation = self._generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": generation.prompt_tokens + generation.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


def _text(events: Sequence[Event], kind: type[Content | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


class TextReply(Reply):
    _prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: LanguageModel, request: TextRequest, generation: Generation) -> None:
        super().__init__(model, request, generation)
        self._logprobs = None if request.logprobs is None else TextLogprobs(model)

    def _choice(self, events: Sequence[Event], tokens: Sequence[Token], is_last: bool) -> Json:
        return {
            "index": 0,
            "text": _text(events, Content),
            "logprobs": self._logprobs.of(tokens) if self._logprobs else None,
            "finish_reason": self._generation.finish_reason if is_last else None,
        }


class ChatReply(Reply):
    _prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: LanguageModel, request: ChatRequest, generation: Generation) -> None:
        super().__init__(model, request, generation)
        self._model, self._request = model, request
        self._is_forced = bool(request.forced_functions())
        self._held = ""
        self._calls = 0
        self._is_first = True

    def _choice(self, events: Sequence[Event], tokens: Sequence[Token], is_last: bool) -> Json:
        if self._is_forced:
            events = self._with_forced_call(events, is_last)
        message = self._message(events)
        reason: str | None = self._generation.finish_reason if is_last else None
        return {
            "index": 0,
            "delta" if self._request.stream else "message": message,
            "logprobs": chat_logprobs(self._model, tokens) if self._request.logprobs else None,
            "finish_reason": "tool_calls" if reason == "stop" and self._calls else reason,
        }

    def _with_forced_call(self, events: Sequence[Event], is_last: bool) -> list[Event]:
        """The content is the call's JSON, so it is held back until it is complete."""
        self._held += _text(events, Content)
        others: list[Event] = [event for event in events if not isinstance(event, Content)]
        return [*others, forced_call(self._held)] if is_last else others

    def _message(self, events: Sequence[Event]) -> Json:
        calls = self._tool_calls(events)
        message: Json = {}
        if self._is_first:
            message = {"role": "assistant", "content": None if calls else ""}
            self._is_first = False
        parts = {
            "content": _text(events, Content),
            "reasoning_content": _text(events, Reasoning),
            "tool_calls": calls,
        }
        return message | {name: part for name, part in parts.items() if part}

    def _tool_calls(self, events: Sequence[Event]) -> list[Json]:
        calls: list[Json] = []
        for event in events:
            if isinstance(event, ToolCall) and (
                self._request.parallel_tool_calls or not self._calls
            ):
                call = {
                    "id": f"call_{uuid.uuid4().hex[:24]}",
                    "type": "function",
                    "function": {"name": event.name, "arguments": event.arguments},
                }
                calls.append({"index": self._calls, **call} if self._request.stream else call)
                self._calls += 1
        return calls
