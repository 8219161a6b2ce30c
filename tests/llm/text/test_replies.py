import json
import random

import pytest

from pumice.llm.text.replies import Content, Reasoning, ReplyParser, ToolCall

PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
JSON = '{"name": "f", "arguments": {"n": 1}}'


def call(**arguments):
    return ToolCall("f", json.dumps(arguments, ensure_ascii=False))


def elements(**arguments):
    parts = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{parts}</function>\n</tool_call>"


def parse(chunks, tools=TOOLS, opened=""):
    parser, events = ReplyParser(tools, opened), []
    for event in [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish():
        if events and type(event) is type(events[-1]) is not ToolCall:
            event = type(event)(events.pop().text + event.text)
        events.append(event)
    return events


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("\n<think>\nHm, a < b.\n</think>\n\nYes.", [Reasoning("Hm, a < b."), Content("Yes.")]),
        ("<think>\n\n</think>\n\nYes.", [Content("Yes.")]),
        ("<think>cut </thi", [Reasoning("cut </thi")]),
        ("[THINK]Hm[/THINK]Yes", [Reasoning("Hm"), Content("Yes")]),
        (f"<think><tool_call>{JSON}</think>", [Reasoning(f"<tool_call>{JSON}")]),
        (f"So:\n<tool_call>\n{JSON}\n</tool_call>\n" * 2, [Content("So:"), call(n=1)] * 2),
        (f"<tool_call>{JSON}", [call(n=1)]),
        ('<tool_call>{"name": "f"}</tool_call>', [call()]),
        ('<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', [call()]),
        (
            r'<tool_call>{"name": "f", "arguments": {"s": "\"</tool_call>"}}</tool_call>',
            [call(s='"</tool_call>')],
        ),
        (elements(s=12, n=12, b=True, x="[1]", y="é"), [call(s="12", n=12, b=True, x=[1], y="é")]),
        (elements(s=" a\n</tool_call>\n"), [call(s=" a\n</tool_call>\n")]),
        (elements() + "\n" + elements(n=1), [call(), call(n=1)]),
        ('{"name": "f", "parameters": {"n": 1}}', [call(n=1)]),
        (f' {{"type": "function", "name": "f", "parameters": {{}}}}; {JSON}', [call(), call(n=1)]),
        (f"[TOOL_CALLS] [{JSON}, {JSON}]Done", [call(n=1), call(n=1), Content("Done")]),
        ('[TOOL_CALLS]f[ARGS]{"n": 1}[TOOL_CALLS]f[CALL_ID]abc123def[ARGS]{}', [call(n=1), call()]),
    ],
)
def test_replies_split_the_same_however_they_arrive(text, expected):
    assert parse([text]) == parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        " Plain <b>text</b> [1] \n",
        "The tag <think> is text here.",
        "<thin",
        "Cut <tool_ca",
        "So:\n<tool_call>{oops}</tool_call> and on",
        '<tool_call>{"name": "f", "arguments": {"s": "cut',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>',
        r'<tool_call>{"name": "f", "arguments": {"s": "\ud800"}}</tool_call>',
        "<tool_call><function=f>stray</function></tool_call>",
        pytest.param("<tool_call>" + "[" * 2000, id="deep"),
        '{"name": "Ada", "parameters": {}}',
        '{"name": "f"}',
        JSON + " is how it looks.",
        "[TOOL_CALLS][{]",
        "[TOOL_CALLS][]",
    ],
)
def test_what_is_no_call_is_content(text):
    assert parse([text]) == parse(text) == [Content(text)]


def test_without_tools_nothing_is_a_call():
    for text in (JSON, f"<tool_call>{JSON}</tool_call>"):
        assert parse(text, tools=None) == [Content(text)]


def test_reasoning_that_the_prompt_opened():
    assert parse("Hm\n</think>\nYes", opened="<think>") == [Reasoning("Hm"), Content("Yes")]


def test_only_what_might_start_a_marker_is_held():
    parser = ReplyParser(TOOLS)
    assert parser.feed("{") == []
    assert parser.feed('"a') == [Content('{"a')]
    assert parser.feed("b <to") == [Content("b")]
    assert parser.feed("p") == [Content(" <top")]
    assert parser.feed(f"<tool_call>{JSON}</tool_call>") == [call(n=1)]


def test_random_markers_split_the_same_however_they_arrive():
    parts = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", JSON, *' \n"<a']
    rng = random.Random(0)
    for _ in range(1000):
        text = "".join(rng.choices(parts, k=6))
        assert parse([text]) == parse(text)
