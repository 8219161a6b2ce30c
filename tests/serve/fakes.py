"""A language model that says what a test tells it to. Its tokens are bytes."""

import queue
import threading

from pumice.llm import Content, Step, Token

PATIENCE = 60
"""Seconds after which a test that hangs fails."""
HANG = object()
"""In a script, a step that takes until the generation is closed."""


def said(text):
    return [Step([Content(c)], Token(ord(c), None, [])) for c in text]


def steps_of(*events):
    return [Step([event], Token(0, None, [])) for event in events]


class FakeGeneration:
    def __init__(self, prompt, options, script, reason):
        self.prompt, self.options = prompt, options
        self._script, self._reason = script, reason
        self.finish_reason = None
        self.prompt_tokens, self.cached_tokens, self.completion_tokens = 7, 4, 0
        self.closed = threading.Event()

    def steps(self):
        for step in self._script:
            if step is HANG:
                assert self.closed.wait(PATIENCE)
            if self.closed.is_set():
                return
            if isinstance(step, BaseException):
                raise step
            self.completion_tokens += step.token is not None
            yield step
        self.finish_reason = self._reason

    def close(self):
        self.closed.set()


class FakeModel:
    name, context, batch, device_name = "owner/fake", 64, 16, "no device"

    def __init__(self):
        self.script = said("Hi")
        """Steps, or a function from the prompt to steps."""
        self.reason = "stop"
        self._made = queue.Queue()

    def generate(self, prompt, **options):
        script = self.script(prompt) if callable(self.script) else self.script
        self._made.put(generation := FakeGeneration(prompt, options, script, self.reason))
        return generation

    chat = generate

    def token_bytes(self, token):
        return bytes([token])

    def take(self):
        """The oldest generation that the test has not seen."""
        return self._made.get(timeout=PATIENCE)

    def is_unused(self):
        return self._made.empty()


def raising(error):
    def script(prompt):
        raise error

    return script
