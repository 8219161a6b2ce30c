import json
import math

import llguidance
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from pumice.llm import Content, Reasoning, Step, Token, ToolCall
from tests.serve.fakes import said, steps_of
from tests.serve.serving import HELLO, fetch

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}},
    "required": ["city"],
    "$defs": {"name": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time", "description": "Now."}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(params=["whole", "streamed"])
def reply(request, chat):
    """The same completion either way: the client puts the chunks together."""

    def streamed(**options):
        state = ChatCompletionStreamState()
        for chunk in chat(stream=True, stream_options={"include_usage": True}, **options):
            type(chunk).model_validate(chunk.to_dict())
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def whole(**options):
        completion = chat(**options)
        return type(completion).model_validate(completion.to_dict())

    return whole if request.param == "whole" else streamed


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_the_model_is_listed(client, model):
    assert [card.id for card in client.models.list()] == [model.name]
    assert client.models.retrieve(model.name).id == model.name
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")


@pytest.mark.parametrize("reason", ["stop", "length"])
def test_text_reasoning_and_usage(reply, model, reason):
    text = "a\n\ndata: [DONE]\r\u2028é🙂"
    model.script = [*steps_of(Reasoning("Hm"), Reasoning("m.")), *said(text)]
    model.script += [Step([], Token(0, None, [])), Step([Content("!")], None)]
    model.reason = reason
    completion = reply()
    (choice,), usage = completion.choices, completion.usage
    assert (choice.message.role, choice.message.content) == ("assistant", f"{text}!")
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hmm.", reason)
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (7, 4)
    assert (usage.completion_tokens, usage.total_tokens) == (len(text) + 3, len(text) + 10)
    assert choice.logprobs is None and model.take().closed.is_set()


def test_an_empty_reply(reply, model):
    model.script = []
    message = reply().choices[0].message
    assert (message.role, message.content) == ("assistant", "")


def test_a_stream_has_one_id_and_no_usage_unless_asked(url):
    response = fetch(url, {"messages": HELLO, "stream": True})
    *events, done, rest = response.text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest) == ("data: [DONE]", "")
    assert response.headers["Content-Type"] == "text/event-stream"
    assert len({chunk["id"] for chunk in chunks}) == 1 and not any("usage" in x for x in chunks)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None, None, "stop"]


@pytest.mark.parametrize("parallel", [True, False])
def test_tool_calls(reply, model, parallel):
    model.script = steps_of(ToolCall("weather", '{"city": "Oslo"}'), ToolCall("time", "{}"))
    (choice,) = reply(tools=TOOLS, parallel_tool_calls=parallel).choices
    expected = [("weather", {"city": "Oslo"}), ("time", {})][: 1 + parallel]
    assert calls_of(choice) == expected
    assert len({call.id for call in choice.message.tool_calls}) == len(expected)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    options = model.take().options
    assert (options["tools"], options["schema"]) == (TOOLS, None)


@pytest.mark.parametrize("tool_choice", ["required", WEATHER])
def test_a_forced_call(reply, model, tool_choice):
    model.script = said('{"name": "weather", "arguments": {"city": "Tromsø"}}')
    (choice,) = reply(tools=TOOLS, tool_choice=tool_choice).choices
    assert calls_of(choice) == [("weather", {"city": "Tromsø"})]
    assert choice.finish_reason == "tool_calls" and not choice.message.content


def test_a_forced_call_that_is_cut_short_stays_text(reply, model):
    model.script, model.reason = said('{"name": "wea'), "length"
    (choice,) = reply(tools=TOOLS, tool_choice="required").choices
    assert (choice.message.content, choice.finish_reason) == ('{"name": "wea', "length")
    assert calls_of(choice) == []


@pytest.mark.parametrize(
    ("tool_choice", "name", "arguments", "is_allowed"),
    [
        ("required", "weather", {"city": "Oslo"}, True),
        ("required", "time", {}, True),
        ("required", "weather", {"city": 1}, False),
        ("required", "time", {"city": "Oslo"}, False),
        ("required", "other", {}, False),
        (WEATHER, "weather", {"city": "Oslo"}, True),
        (WEATHER, "time", {}, False),
    ],
)
def test_what_the_schema_of_a_forced_call_allows(
    chat, model, tool_choice, name, arguments, is_allowed
):
    chat(tools=TOOLS, tool_choice=tool_choice)
    grammar = llguidance.LLMatcher.grammar_from_json_schema(model.take().options["schema"])
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    text = json.dumps({"name": name, "arguments": arguments}).encode()
    assert matcher.consume_tokens(list(text)) == is_allowed


def test_the_client_parses_a_structured_reply(client, model):
    class Place(pydantic.BaseModel):
        city: str

    model.script = said('{"city": "Oslo"}')
    parse = client.chat.completions.parse
    completion = parse(model=model.name, messages=HELLO, response_format=Place)
    assert completion.choices[0].message.parsed == Place(city="Oslo")
    assert model.take().options["schema"]["required"] == ["city"]


SCORED = [
    Step([], Token(0xC3, -0.5, [(0xC3, -0.5), (0xC4, -math.inf)])),
    Step([Content("é")], Token(0xA9, -1.0, [(97, -0.25), (0xA9, -1.0)])),
    Step([Content("a")], Token(97, 0.0, [(97, 0.0), (98, -30.0)])),
]


def test_logprobs_of_a_chat(reply, model):
    model.script = SCORED
    entries = reply(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "éa"
    assert [(x.token, x.logprob) for x in entries] == [("\\xc3", -0.5), ("\\xa9", -1), ("a", 0)]
    assert [(x.bytes, x.logprob) for x in entries[0].top_logprobs] == [
        ([0xC3], -0.5),
        ([0xC4], -9999),
    ]
    assert model.take().options["logprobs"] == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_text_completion(complete, model, stream):
    model.script, model.reason = SCORED, "length"
    answer = complete(logprobs=2, stream=stream, stream_options={"include_usage": True})
    chunks = list(answer) if stream else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]

    def joined(name):
        return [item for choice in choices for item in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "éa"
    assert (choices[-1].finish_reason, chunks[-1].usage.total_tokens) == ("length", 10)
    assert joined("tokens") == ["\\xc3", "\\xa9", "a"] and joined("text_offset") == [0, 0, 1]
    assert joined("token_logprobs") == [-0.5, -1, 0]
    assert joined("top_logprobs")[0] == {"\\xc3": -0.5, "\\xc4": -9999}
