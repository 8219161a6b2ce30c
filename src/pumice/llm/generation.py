"""The reply to one prompt, as it is being made."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol, Self, TypeAlias

from pumice.llm.engine.batching import Engine, Request
from pumice.llm.engine.sampling import Token
from pumice.llm.text.replies import Content, Reasoning, ToolCall
from pumice.llm.text.streams import TextStream

Event: TypeAlias = Content | Reasoning | ToolCall


class Parser(Protocol):
    def feed(self, text: str) -> list[Event]: ...

    def finish(self) -> list[Event]: ...


class Plain:
    """Takes all text for content."""

    def feed(self, text: str) -> list[Event]:
        return [Content(text)] if text else []

    def finish(self) -> list[Event]:
        return []


class Step(NamedTuple):
    events: tuple[Event, ...]
    token: Token | None
    """None for the token that ends the text, which is no part of it."""


class Generation:
    """An iterator of text, in whole characters. Work starts at the first `next`."""

    def __init__(self, engine: Engine, request: Request, text: TextStream, parser: Parser) -> None:
        self._request, self._progress = request, _Progress()
        self.prompt_tokens = len(request.tokens)
        self._steps = _steps(engine.tokens(request), request, text, parser, self._progress)

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt that did not have to be read again."""
        return self._request.cached or 0

    @property
    def completion_tokens(self) -> int:
        return self._progress.tokens

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        """None until the reply is whole."""
        return self._progress.reason

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        for step in self._steps:
            if text := "".join(x.text for x in step.events if isinstance(x, Content)):
                return text
        raise StopIteration

    def steps(self) -> Iterator[Step]:
        """One for each token, with its reasoning, its calls of tools and its log-probability."""
        return self._steps

    def close(self) -> None:
        """End it early. Any thread may call this, and it does not wait."""
        self._request.is_closed = True
        self._request.results.clear()


class _Progress:
    """Apart from the generation, so that one that is dropped ends at once."""

    tokens = 0
    reason: Literal["stop", "length"] | None = None


def _steps(
    tokens: Iterator[Token], request: Request, text: TextStream, parser: Parser, progress: _Progress
) -> Iterator[Step]:
    most = request.most - len(request.tokens)
    for token in tokens:
        progress.tokens += 1
        is_end = token.id in request.ends
        events = [] if is_end else parser.feed(text.push(token.id))
        if is_end or text.is_stopped or progress.tokens == most:
            request.is_closed = True
            events += [*parser.feed(text.finish()), *parser.finish()]
            progress.reason = "stop" if is_end or text.is_stopped else "length"
        yield Step(tuple(events), None if is_end else token)
        if progress.reason:
            return
