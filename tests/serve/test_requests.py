import json
import logging

import openai
import pytest

import pumice
from pumice.llm import ContextError, ToolCall
from pumice.serve.bodies import MOST_BYTES
from tests.serve.fakes import raising, said, steps_of
from tests.serve.serving import HELLO, JSON, error_of, fetch

TOOL = {"type": "function", "function": {"name": "time"}}
STRICT = {"type": "function", "function": {"name": "time", "strict": True}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
SAMPLING = {"temperature": 0, "top_p": 0.5, "top_k": 3, "min_p": 0.1, "seed": 0, "max_tokens": 5}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {}),
        (SAMPLING, SAMPLING),
        ({"max_tokens": 5, "max_completion_tokens": 6}, {"max_tokens": 6}),
        ({"stop": "end"}, {"stop": ["end"]}),
        ({"stop": ["a", "b"]}, {"stop": ["a", "b"]}),
        ({"top_k": -1}, {}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"schema": {"type": "object"}}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"const": None}},
                }
            },
            {"schema": {"const": None}},
        ),
        ({"chat_template_kwargs": {"think": False}}, {"variables": {"think": False}}),
        ({"tools": [TOOL], "tool_choice": "none"}, {}),
        ({"tools": []}, {}),
        ({"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "user": "me", "store": False}, {}),
        (dict.fromkeys(["n", "stream", "stop", "tools", "tool_choice", "audio", "seed"]), {}),
    ],
)
def test_options_reach_the_model(chat, model, given, expected):
    chat(extra_body=given)
    options = model.take().options
    assert {name: value for name, value in options.items() if value is not None} == expected


@pytest.mark.parametrize(
    ("given", "expected"), [("a", "a"), (["a"], "a"), ([1, 2], [1, 2]), ([[1, 2]], [1, 2])]
)
def test_the_forms_of_a_prompt(complete, model, given, expected):
    assert complete(prompt=given).choices[0].text == "Hi"
    generation = model.take()
    assert (generation.prompt, generation.options["max_tokens"]) == (expected, 16)


def test_messages_are_made_plain_for_the_template(chat, model):
    model.script = steps_of(ToolCall("time", "{}"))
    called = chat(tools=[TOOL]).choices[0].message
    call_id = called.tool_calls[0].id
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    result = {"role": "tool", "tool_call_id": call_id, "content": "noon"}
    chat(messages=[{"role": "developer", "content": parts}, called.model_dump(), result])
    call = {"id": call_id, "type": "function", "function": {"name": "time", "arguments": "{}"}}
    model.take()
    assert model.take().prompt == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        result,
    ]


@pytest.mark.parametrize(
    ("given", "param", "word"),
    [
        ({"n": 2}, "n", "'n'"),
        ({"presence_penalty": 0.5}, "presence_penalty", "presence_penalty"),
        ({"frequency_penalty": -1}, "frequency_penalty", "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias", "logit_bias"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "reasoning_effort"),
        ({"temprature": 1}, "temprature", "temprature"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages", "image_url"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "king"}]}, "messages.0.role", "'user'"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages.0.content", "a string"),
        ({"temperature": "1"}, "temperature", "number"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"stop": [1]}, "stop.0", "string"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "missing"),
        ({"response_format": {"type": "json_object"}, "tools": [TOOL]}, "response_format", "auto"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "'messages'"),
        ({"tools": [STRICT]}, "tools", "strict"),
        ({"tools": [{"type": "custom"}]}, "tools.0.type", "function"),
        ({"tool_choice": "required"}, "tool_choice", "not in tools"),
        ({"tool_choice": "any", "tools": [TOOL]}, "tool_choice", "must be"),
    ],
)
def test_a_chat_parameter_is_refused_by_name(chat, model, given, param, word):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(extra_body=given)
    assert (refused.value.param, refused.value.type) == (param, "invalid_request_error")
    assert word in refused.value.body["message"] and model.is_unused()


@pytest.mark.parametrize(
    "given",
    [{"echo": True}, {"suffix": "a"}, {"best_of": 2}, {"prompt": ["a", "b"]}, {"prompt": [1.5]}],
)
def test_a_completion_parameter_is_refused_by_name(complete, given):
    with pytest.raises(openai.BadRequestError) as refused:
        complete(**given)
    assert [refused.value.param] == list(given)


def test_another_model_is_not_found(chat):
    with pytest.raises(openai.NotFoundError, match="only 'owner/fake'") as refused:
        chat(model="another")
    assert refused.value.code == "model_not_found"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": "a", "seed": ' + b"9" * 10_000 + b"}",
        b"[" * 100_000,
        b'{"prompt": "a", "metadata": ' + b"[" * 500 + b"]" * 500 + b"}",
    ],
    ids=lambda body: repr(body[:36]),
)
def test_a_malformed_body(url, model, body):
    response = fetch(url, body, path="/completions")
    assert (response.status, error_of(response)["code"]) == (400, "invalid_value")
    assert model.is_unused()


@pytest.mark.parametrize("is_chunked", [False, True])
@pytest.mark.parametrize(("excess", "status"), [(0, 200), (1, 413)])
def test_the_size_limit(url, is_chunked, excess, status):
    body = json.dumps({"messages": HELLO}).encode().ljust(MOST_BYTES + excess)
    response = fetch(url, iter([body[:100], body[100:]]) if is_chunked else body)
    assert response.status == status and ("8.0 MiB" in response.text) == bool(excess)


def test_a_stated_size_is_refused_before_the_body_comes(url):
    assert fetch(url, headers={**JSON, "Content-Length": str(1 << 40)}).status == 413


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/other", 404), ("GET", "/completions", 405), ("POST", "/completions/", 404)],
)
def test_an_unknown_endpoint(url, method, path, status):
    response = fetch(url, method=method, path=path)
    assert (response.status, error_of(response)["code"]) == (status, "unknown_url")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ContextError("too long"), 400, "context_length_exceeded"),
        (pumice.InputError("too hot"), 400, "invalid_value"),
        (pumice.UnsupportedError("no template"), 400, "unsupported_value"),
        (pumice.ModelError("bad template"), 500, "model_error"),
    ],
)
def test_the_model_refuses(chat, model, stream, error, status, code):
    model.script = raising(error)
    with pytest.raises(openai.APIStatusError, match=str(error)) as refused:
        chat(stream=stream)
    assert (refused.value.status_code, refused.value.code) == (status, code)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (pumice.OutOfMemoryError("needs 2 GiB"), "out_of_memory", "needs 2 GiB"),
        (pumice.DeviceLostError("was reset"), "model_error", "was reset"),
        (KeyError("private"), "internal_error", "the server failed: see its log"),
    ],
)
def test_the_model_fails_midway(chat, model, stream, error, code, message):
    model.script = [*said("a"), error]
    with pytest.raises(openai.APIError) as failed:
        list(chat(stream=stream))
    assert (failed.value.code, failed.value.type) == (code, "server_error")
    assert failed.value.body["message"] == message and model.take().closed.is_set()
    model.script = said("b")
    assert chat().choices[0].message.content == "b"


def test_a_clients_text_cannot_forge_a_line_of_the_log(url, model, caplog):
    caplog.set_level(logging.INFO)
    text = "\x1b[2J\r\nforged"
    model.script = raising(RuntimeError(text))
    bodies = [{"messages": HELLO, **more} for more in ({}, {"model": text}, {text: 1})]
    assert [fetch(url, body).status for body in bodies] == [500, 404, 400]
    assert "\\x1b[2J" in caplog.text
    assert not any(
        bad in message for bad in ("\x1b", "\r", "\nforged") for message in caplog.messages
    )
