"""The turns of `pumice chat`. Only replies go to standard output. Importing this needs `llm`."""

import re
from contextlib import closing, suppress
from typing import Any

import typer

from pumice.core.errors import InputError
from pumice.core.text import printable
from pumice.llm import Content, ContextError, Generation, LanguageModel, Reasoning

# Controls other than tab and newline, and what overrides the direction of text. `printable` alone
# would also escape the joiners and spaces that emoji and many scripts need.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Conversation:
    def __init__(self, model: LanguageModel, system: str | None, **options: Any) -> None:
        self._model, self._options = model, options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening

    def interact(self) -> None:
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401
        _note(f"{self._model.name} on {self._model.device_name}")
        _note("Ctrl-C stops a reply, /clear starts a new conversation, and Ctrl-D leaves.")
        while True:
            try:
                self._take(input("> "))
            except KeyboardInterrupt:
                typer.echo(err=True)
            except EOFError:
                typer.echo(err=True)
                return

    def answer(self, text: str) -> None:
        """Prints the reply. If it is interrupted, the conversation keeps what was printed."""
        asked = [*self._messages, {"role": "user", "content": text}]
        reply = _Printer()
        with closing(self._model.chat(asked, **self._options)) as generation:
            try:
                for step in generation.steps():
                    for event in step.events:
                        if isinstance(event, Content | Reasoning):
                            reply.show(event)
            finally:
                if reply.content or generation.finish_reason:
                    self._messages = [*asked, {"role": "assistant", "content": reply.content}]
                reply.end_line()
        if generation.finish_reason == "length":
            _note(f"The reply was cut short: {self._limit_of(generation)}.")

    def _take(self, line: str) -> None:
        if line.strip() == "/clear":
            self._messages = self._opening
        elif line.strip():
            try:
                self.answer(line)
            except ContextError as error:
                _note(f"error: {error}")
                _note("That message was not sent. Shorten it, /clear, or raise --context.")
            except InputError as error:
                _note(f"error: {error}")

    def _limit_of(self, generation: Generation) -> str:
        if generation.completion_tokens == self._options["max_tokens"]:
            return "it reached --max-tokens"
        return f"the context of {self._model.context} tokens is full"


class _Printer:
    def __init__(self) -> None:
        self.content = ""
        self._is_reasoning = False
        self._is_within_line = False

    def show(self, event: Content | Reasoning) -> None:
        if not event.text:
            return
        if isinstance(event, Reasoning) != self._is_reasoning:
            self.end_line()
            self._is_reasoning = not self._is_reasoning
        text = _CONTROLS.sub(lambda found: printable(found[0]), event.text)
        self._is_within_line = not text.endswith("\n")
        if self._is_reasoning:
            typer.secho(text, nl=False, err=True, dim=True)
        else:
            self.content += event.text
            typer.echo(text, nl=False)

    def end_line(self) -> None:
        if self._is_within_line:
            typer.echo(err=self._is_reasoning)
        self._is_within_line = False


def _note(line: str) -> None:
    typer.echo(printable(line), err=True)
