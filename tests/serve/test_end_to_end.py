"""The server with a real model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from pumice import llm
from tests.serve.fakes import PATIENCE
from tests.serve.serving import client_of, sent, serving
from tests.support.language_models import write_llama

CLIENTS = 64


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama") / "tiny.gguf", layers=1)


def load(path, device):
    """In float32, so that the batch's rounding does not change a token."""
    return llm.load(path, device=device, precision="exact", cache="float32")


@pytest.fixture(scope="module")
def shared(tiny):
    with serving(model := load(tiny, "cpu")) as server, client_of(server.url) as client:
        yield model, server, client


@pytest.fixture
def model(shared):
    return shared[0]


def question(index):
    return [{"role": "user", "content": f"{index} " * (1 + index % 7)}]


def settings(index):
    return {"max_tokens": 4 + index % 5, "temperature": index % 2, "seed": index}


def check_64_clients(model, monkeypatch):
    """A quarter hang up: some after a token, and others without a look at the reply."""
    stayers = [index for index in range(CLIENTS) if index % 4]
    alone = {i: "".join(model.chat(question(i), **settings(i))) for i in stayers}
    assert len(set(alone.values())) > len(stayers) // 2
    arrived, chat, started = threading.Barrier(CLIENTS), model.chat, []
    everyone = threading.Event()

    def chat_together(*arguments, **options):
        started.append((threading.current_thread(), generation := chat(*arguments, **options)))
        arrived.wait(PATIENCE)
        everyone.set()
        return generation

    def visit(index):
        body = {"model": model.name, "messages": question(index)}
        if index % 8 == 0:
            with closing(sent(server.url, body | {"temperature": 0})):
                return everyone.wait(PATIENCE)
        create = client.chat.completions.create
        if index % 4 == 0:
            with create(**body, temperature=0, stream=True) as stream:
                return next(stream)
        if index % 3:
            return create(**body, **settings(index)).choices[0].message.content
        chunks = create(**body, **settings(index), stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    monkeypatch.setattr(model, "chat", chat_together)
    with serving(model) as server, client_of(server.url) as client:
        with ThreadPoolExecutor(CLIENTS) as pool:
            texts = list(pool.map(visit, range(CLIENTS)))
        for thread, _ in started:  # before the stop, which would close them all
            thread.join(PATIENCE)
    assert {index: texts[index] for index in stayers} == alone
    assert sum(x.finish_reason is None for _, x in started) == CLIENTS - len(stayers)
    model.logits([0])  # the engine takes back the pages of closed sequences in its next turn
    assert model._engine.pages.in_use == 0


def test_64_clients_get_what_they_would_alone(tiny, monkeypatch):
    check_64_clients(load(tiny, "cpu"), monkeypatch)


def test_64_clients_on_a_gpu(tiny, gpu, monkeypatch):
    check_64_clients(load(tiny, gpu), monkeypatch)


def test_a_completion_with_logprobs_and_a_stop(complete, model):
    text = "".join(model.generate("Once", temperature=0, max_tokens=16))
    (choice,) = complete(temperature=0, logprobs=2).choices
    assert (choice.text, choice.finish_reason) == (text, "length")
    best = [max(top.values()) for top in choice.logprobs.top_logprobs]
    assert len(best) == 16 and choice.logprobs.token_logprobs == pytest.approx(best)
    stop = next(c for c in text if c.isascii())
    (choice,) = complete(temperature=0, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_a_repeated_prompt_is_cached(chat):
    messages = [{"role": "user", "content": "once more " * 20}]
    first, again = (chat(messages=messages, max_tokens=2).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 0 < again.prompt_tokens_details.cached_tokens < again.prompt_tokens


def test_schemas_and_forced_calls_bind_even_a_random_model(chat):
    schema = {
        "type": "object",
        "properties": {"size": {"$ref": "#/$defs/size"}},
        "required": ["size"],
        "additionalProperties": False,
        "$defs": {"size": {"enum": [1, 2]}},
    }
    allowed = [{"size": 1}, {"size": 2}]
    form = {"type": "json_schema", "json_schema": {"name": "size", "schema": schema}}
    assert json.loads(chat(response_format=form, seed=0).choices[0].message.content) in allowed
    tools = [{"type": "function", "function": {"name": "resize", "parameters": schema}}]
    (call,) = chat(tools=tools, tool_choice="required", seed=0).choices[0].message.tool_calls
    assert call.function.name == "resize" and json.loads(call.function.arguments) in allowed


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "the context holds 2048"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"stop": ""}, "stop must be"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "a"}}}},
            "the schema",
        ),
    ],
)
def test_the_model_checks_its_options(chat, given, message):
    with pytest.raises(openai.BadRequestError, match=message):
        chat(**given)
