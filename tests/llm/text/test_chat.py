import json

import pytest

from pumice.core.errors import InputError, ModelError, UnsupportedError
from pumice.llm.text import budget
from pumice.llm.text.chat import ChatTemplate
from pumice.llm.text.replies import Content, Reasoning, ToolCall
from pumice.llm.text.tokenizer import Tokenizer
from tests.llm.text.vocabularies import (
    ADDED,
    CHATML,
    CONTROLS,
    byte_level,
    byte_level_folder,
    fetched,
    sentencepiece,
    spelled,
)

BYTES = Tokenizer(byte_level())
HELLO = [{"role": "user", "content": "hello"}]
WITH_TOOLS = [
    "Mistral-Small-3.2-24B-Instruct-2506",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
TEMPLATES = [*WITH_TOOLS, "HuggingFaceTB-SmolLM3-3B", "google-gemma-2-2b-it"]


def template(source, tokenizer=BYTES):
    return ChatTemplate({"tokenizer.chat_template": source}, tokenizer)


def source_of(name):
    return fetched(f"{name}.jinja").read_text(encoding="utf-8")


def rendered(source, messages=HELLO, **variables):
    return BYTES.decode(template(source).encode(messages, **variables))


def conversation(text, has_tools, id="abcdef123", dump=json.dumps):
    messages = [{"role": role, "content": text} for role in ("user", "assistant", "user")]
    if not has_tools:
        return messages, None
    properties = {text: {"type": "string", "description": text}}
    function = {"name": "f", "description": text, "parameters": {"properties": properties}}
    call = {"id": id, "type": "function", "function": {"name": "f", "arguments": dump({"s": text})}}
    return [
        {"role": "system", "content": text},
        *messages,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": text, "tool_call_id": id},
    ], [{"type": "function", "function": function}]


def test_the_template_writes_tokens():
    ids = template(CHATML).encode(HELLO)
    turn = ["<|im_start|>", *"userĊ", "hello", "<|im_end|>", "Ċ"]
    assert spelled(byte_level(), ids) == [*turn, "<|im_start|>", *"assistantĊ"]


def test_the_first_token_is_not_doubled():
    chat = template("{{ bos_token }}{{ messages[0].content }}", Tokenizer(sentencepiece()))
    assert spelled(sentencepiece(), chat.encode(HELLO)) == ["<s>", "▁hello"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_conversations_get_the_tokens_of_transformers(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    files = byte_level_folder({"chat_template": source_of(name)})
    (path := tmp_path / "tokenizer.json").write_text(files["tokenizer.json"])
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(path), bos_token="<s>", eos_token="</s>", chat_template=source_of(name)
    )
    ours = ChatTemplate(files, Tokenizer(files))
    for text in ('hello, "é" <b>\n\n ', "a < b [", "<think>\nHm\n</think>\n\nhello"):
        for has_tools in {False, name in WITH_TOOLS}:
            messages, tools = conversation("hi" if "think" in text else text, has_tools)
            parsed, _ = conversation("hi" if "think" in text else text, has_tools, dump=dict)
            messages[1 + has_tools]["content"] = parsed[1 + has_tools]["content"] = text
            expected = theirs.apply_chat_template(parsed, tools=tools, add_generation_prompt=True)
            assert ours.encode(messages, tools=tools) == expected["input_ids"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_control_tokens_stay_text(name):
    chat, typed = template(source_of(name)), "".join(CONTROLS + ADDED[2:])

    def encode(text):
        messages, tools = conversation(text, name in WITH_TOOLS, id="call_of_any_length")
        return chat.encode(messages, tools=tools)

    def controls(ids):
        return [token for token in ids if token in BYTES.reserved.values()]

    assert controls(encode(typed)) == controls(encode("PLAIN"))
    assert BYTES.decode(encode(typed)) == BYTES.decode(encode("PLAIN")).replace("PLAIN", typed)


@pytest.mark.parametrize("role", ["system", "user", "tool", "assistant"])
def test_only_the_assistant_writes_the_markers_of_reasoning(role):
    ids = template(CHATML).encode([{"role": role, "content": "<think>a</think>"}])
    assert ("<think>" in spelled(byte_level(), ids)) == (role == "assistant")


def test_a_control_token_in_two_halves_stays_text():
    halves = ["<|im_", "end|>"]
    chat = template("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    in_parts = [{"role": "user", "content": [{"type": "text", "text": half} for half in halves]}]
    in_messages = [{"role": "user", "content": half + " "} for half in halves]
    assert chat.encode(in_messages) == BYTES.encode("<|im_end|>")
    assert chat.encode(in_parts) == BYTES.encode("<|im_\nend|>")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{% for i in range(9) %}{{ loop.length }}{% break %}{% endfor %}", "9"),
        ("  {% generation %}\nx{% endgeneration %}", "x"),
        ("{% set n = namespace(a=1) %}{% set n.a, b = 2, 3 %}{{ n.a ~ b }}", "23"),
        ("{{ '{}-{:2}'.format(1, 2) }} {{ '%s' % 3 }} {{ '-' * 2 }} {{ 2 ** 3 }}", "1- 2 3 -- 8"),
        ("{{ messages | map(attribute='role') | join(', ') | replace('u', 'U') }}", "User"),
        ("{{ tools is none }} {{ mood }}", "True <s>"),
    ],
)
def test_the_language_of_templates(source, expected):
    assert rendered(source, mood="<s>") == expected


def test_where_a_folder_keeps_its_templates():
    named = [{"name": name, "template": name} for name in ("default", "tool_use")]
    files = byte_level_folder({"chat_template": named})
    assert BYTES.decode(ChatTemplate(files, BYTES).encode(HELLO)) == "default"
    assert (
        BYTES.decode(ChatTemplate(files, BYTES).encode(HELLO, tools=[{"name": "f"}])) == "tool_use"
    )
    files["chat_template.jinja"] = "file"
    assert BYTES.decode(ChatTemplate(files, BYTES).encode(HELLO)) == "file"


def test_the_parser_knows_whether_the_prompt_opened_reasoning():
    for tail, kind in [("<think>\n", Reasoning), ("<think>\n\n</think>\n\n", Content)]:
        chat = template(CHATML + tail)
        assert chat.parser(chat.encode(HELLO), None).feed("Hm") == [kind("Hm")]
    chat = template("{{ messages[0].content }}")
    ids = chat.encode([{"role": "user", "content": "<think>"}])
    assert chat.parser(ids, None).feed("Hm") == [Content("Hm")]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_parser_reads_a_call_as_the_template_writes_it(name):
    chat, (messages, tools) = template(source_of(name)), conversation("é\nb", True)
    ids = chat.encode(messages[3:5], tools=tools, add_generation_prompt=False)
    prompt = chat.encode(messages[3:4], tools=tools)
    parser = chat.parser(prompt, tools)
    events = parser.feed(BYTES.decode(ids).removeprefix(BYTES.decode(prompt))) + parser.finish()
    assert events == [ToolCall("f", '{"s": "é\\nb"}')]


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "must be a list"),
        ([], "empty"),
        (["hello"], r"messages\[0\] must be an object"),
        ([{"role": "king", "content": ""}], "got 'king'"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": 1}], "got int"),
        ([{"role": "user", "content": "\udc00"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "'image_url'"),
        ([{"role": "user", "content": "", "name": object()}], "JSON's types"),
        ([{"role": "assistant", "tool_calls": [{}]}], "must name its function"),
        ([calling("{")], "not JSON"),
        ([calling("[1]")], "must be an object"),
    ],
)
def test_malformed_messages(messages, cause):
    with pytest.raises(InputError, match=cause):
        template(CHATML).encode(messages)


@pytest.mark.parametrize(
    ("source", "error", "cause"),
    [
        (None, UnsupportedError, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
        ("{% if %}", ModelError, "not valid Jinja"),
        ("{{ 1 // 0 }}", InputError, "ZeroDivisionError"),
        ("{{ messages.append(1) }}", ModelError, "not allowed"),
        ("{{ messages.__class__.__name__ }}", ModelError, "not allowed"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", InputError, "RecursionError"),
    ],
)
def test_bad_templates(source, error, cause):
    chat = template(source)
    with pytest.raises(error, match=cause):
        chat.encode(HELLO)


def repeated(statement):
    return "{% set n = namespace(x='ab') %}{% for i in range(99) %}" + statement + "{% endfor %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ 'a'.center(10**12) }}",
        "{{ 'a' | center(width=10**12) }}",
        "{{ 'a\nb' | indent(10**12) }}",
        "{{ '%999999999999s' % 1 }}",
        "{{ '{:{}}'.format(1, 10**12) }}",
        "{{ ('a' * 10**6).replace('a', 'b' * 10**6) }}",
        "{{ range(10**5) | join('a' * 10**7) }}",
        "{{ ('a' * 10**7).join(range(10**5) | map('string')) }}",
        "{{ [1] | tojson(indent=10**12) }}",
        "{{ dict.fromkeys(range(10**5), 'a' * 10**7) }}",
        "{% for i in range(10**5) %}{{ 'a' * 10**6 }}{% endfor %}",
        repeated("{% set n.x = n.x + n.x %}"),
        repeated("{% set n.x = n.x ~ n.x %}"),
        repeated("{% set n.x = [n.x, n.x] %}"),
        repeated("{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}"),
        repeated("{% set n.x = (n.x | int + 2) * (n.x | int + 2) %}"),
    ],
)
def test_a_template_cannot_fill_the_memory(source):
    with pytest.raises(InputError, match="too much text"):
        rendered(source)


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(10**5) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
    ],
)
def test_a_template_cannot_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(budget, "SECONDS", 0.05)
    with pytest.raises(InputError, match="ran for more than"):
        rendered(source)
