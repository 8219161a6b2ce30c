import io
import subprocess
import sys
from unittest import mock

import pytest

from pumice import llm
from pumice.core.text import printable
from pumice.llm import Content, ContextError, Reasoning
from tests.serve.fakes import FakeModel, raising, said, steps_of
from tests.support.language_models import write_llama


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(llm, "load", mock.Mock(return_value=FakeModel()))
    return llm.load.return_value


@pytest.fixture
def piped(pumice, monkeypatch):
    def chat(data, options="", status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return pumice(f"chat m.gguf {options}", status)

    return chat


@pytest.fixture
def typed(pumice, monkeypatch):
    def chat(*lines, options=""):
        monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
        monkeypatch.setattr("builtins.input", mock.Mock(side_effect=[*lines, EOFError]))
        return pumice(f"chat m.gguf {options}")

    return chat


def turns(generation):
    return [f"{message['role']}: {message['content']}" for message in generation.prompt]


def test_piped_input_is_one_message(piped, model):
    assert piped("one\ntwö\n".encode("utf-8-sig"), "--system Rhyme.") == "Hi\n"
    assert turns(model.take()) == ["system: Rhyme.", "user: one\ntwö"]


@pytest.mark.parametrize(("data", "message"), [(b" \n", "is empty"), (b"a\xff", "not UTF-8")])
def test_bad_input_is_found_before_the_model_loads(piped, model, data, message):
    assert message in piped(data, status=1)
    llm.load.assert_not_called()


def test_options_reach_the_model(piped, model):
    sampling = "--temperature 0 --top-k 3 --top-p 0.5 --min-p 0.1 --seed 2 --max-tokens 9"
    piped(b"a", f"{sampling} --device a,b --quantize q4_k --context 99 --memory-limit 1000")
    llm.load.assert_called_once_with(
        "m.gguf", device=["a", "b"], quantize="q4_k", context=99, memory_limit=1000, batch=1
    )
    expected = {"temperature": 0, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 2}
    assert model.take().options == {**expected, "max_tokens": 9}


def test_the_conversation_is_kept_until_it_is_cleared(typed, model):
    model.script = [*steps_of(Reasoning("Hm.")), *said("Hi")]
    typed("a", "", KeyboardInterrupt, "b", "/clear", "c", options="--system S")
    assert [turns(model.take()) for _ in range(3)] == [
        ["system: S", "user: a"],
        ["system: S", "user: a", "assistant: Hi", "user: b"],
        ["system: S", "user: c"],
    ]
    assert model.is_unused()


@pytest.mark.parametrize(("text", "kept"), [("So", ["user: a", "assistant: So"]), ("", [])])
def test_ctrl_c_stops_only_the_reply(typed, model, text, kept):
    model.script = [*said(text), KeyboardInterrupt()]
    typed("a", "b")
    assert model.take().closed.is_set()
    assert turns(model.take()) == [*kept, "user: b"]


def test_reasoning_is_dimmed_and_apart_from_the_reply(piped, model, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    model.script = steps_of(Reasoning("Hm."), Content("Yes."))
    assert piped(b"a") == "Yes.\n"
    assert terminal.getvalue() == "\x1b[2mHm.\x1b[0m\n"


@pytest.mark.parametrize("kind", [Content, Reasoning])
def test_the_model_cannot_steer_the_terminal(piped, model, kind):
    harmless = "\t[bold]👩\u200d🔬\u00a0\n"
    model.script = steps_of(*map(kind, f"\x1b]0;a\x07\x9b2J\r\b\u202e{harmless}"))
    assert piped(b"a") == rf"\x1b]0;a\x07\x9b2J\r\x08\u202e{harmless}"


def test_a_message_past_the_context_is_not_sent(typed, model):
    def script(messages):
        if messages[-1]["content"] == "long":
            raise ContextError("70 tokens do not fit")
        return said("Hi")

    model.script = script
    printed = typed("a", "long", "b")
    assert "70 tokens do not fit" in printed and "/clear" in printed
    model.take()
    assert turns(model.take()) == ["user: a", "assistant: Hi", "user: b"]


def test_piped_input_past_the_context_is_an_error(piped, model):
    model.script = raising(ContextError("70 tokens do not fit"))
    assert piped(b"a", status=1) == "error: 70 tokens do not fit\n"


@pytest.mark.parametrize(
    ("options", "message"), [("--max-tokens 2", "--max-tokens"), ("", "context of 64 tokens")]
)
def test_a_reply_that_is_cut_short_says_why(piped, model, options, message):
    model.reason = "length"
    assert message in piped(b"a", options)


def test_a_missing_extra_is_named(piped, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert "pip install 'pumice[llm]'" in piped(b"a", status=1)


def test_help_imports_no_extra():
    command = [sys.executable, "-X", "importtime", "-m", "pumice", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "chat" in done.stdout and "pumice.cli.serve" in imported
    heavy = {"jinja2", "llguidance", "pumice.llm", "pydantic", "starlette", "tokenizers", "uvicorn"}
    assert not heavy & imported


def test_a_real_model(piped, tmp_path):
    model = llm.load(write_llama(tmp_path / "m.gguf", layers=1), device="cpu")
    text = "".join(model.chat([{"role": "user", "content": "a"}], seed=1, max_tokens=8))
    printed = piped(b"a", "--seed 1 --max-tokens 8").replace("\n", "")
    assert printed.startswith(printable(text.replace("\n", ""))) and "--max-tokens" in printed
