"""The ways in which models write a tool call. Each reader gives no calls for malformed text."""

import json
import re
from collections.abc import Mapping
from typing import Any

Call = tuple[str, str]
"""A function's name, and its arguments as the text of a JSON object."""

_INVALID = object()
_NAME = r"[\w.:-]+"
_FUNCTION = re.compile(rf"<function=({_NAME})>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.S
)
_MISTRAL = re.compile(rf"({_NAME})\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{{)")


def read_tagged(body: str, schemas: Mapping[str, Any]) -> list[Call]:
    """What stands between `<tool_call>` tags: Hermes's JSON, or Qwen3.5's elements."""
    function = _FUNCTION.fullmatch(body.strip())
    if not function:
        return _calls(_leading_json(body, is_whole=True)[0])
    name, rest = function[1], function[2].strip()
    arguments, done = {}, 0
    while parameter := _PARAMETER.match(rest, done):
        key, done = parameter[1], parameter.end()
        schema = _member(_member(schemas.get(name), "properties"), key)
        arguments[key] = _typed(parameter[2], schema)
    return _calls({"name": name, "arguments": arguments}) if done == len(rest) else []


def is_in_value(body: str) -> bool:
    """Whether the start of a tagged call breaks off inside a JSON string or an element."""
    if body.lstrip().startswith("<"):
        return body.rfind("<parameter=") > body.rfind("</parameter>")
    return re.sub(r"\\.", "", body).count('"') % 2 == 1


def read_bare(text: str) -> list[Call]:
    """Llama 3's objects, with or without semicolons between them."""
    calls: list[Call] = []
    while text.strip():
        value, text = _leading_json(text)
        if not (found := _calls(value)) or not {"parameters", "arguments"} & value.keys():
            return []
        calls += found
        text = text.lstrip().removeprefix(";").lstrip()
        if text[:1] not in ("", "{"):
            return []
    return calls


def read_mistral(text: str) -> tuple[list[Call], str]:
    """What follows `[TOOL_CALLS]`, a JSON list or `name[ARGS]{...}`, and the text after it."""
    text = text.lstrip()
    if head := _MISTRAL.match(text):
        arguments, rest = _leading_json(text[head.end() :])
        return _calls({"name": head[1], "arguments": arguments}), rest
    value, rest = _leading_json(text)
    return _calls(value), rest


def _leading_json(text: str, is_whole: bool = False) -> tuple[Any, str]:
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
        # Python reads NaN and lone surrogates, which no client could be sent.
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return _INVALID, text
    return (_INVALID, text) if is_whole and text[end:].strip() else (value, text[end:])


def _calls(value: Any) -> list[Call]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(name := _member(item, "name"), str) or not name:
            return []
        arguments = item.get("arguments", item.get("parameters", {}))
        if isinstance(arguments, str):
            arguments, _ = _leading_json(arguments, is_whole=True)
        if not isinstance(arguments, dict):
            return []
        calls.append((name, json.dumps(arguments, ensure_ascii=False)))
    return calls


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _typed(text: str, schema: Any) -> Any:
    """An element holds a string without quotes, so only the schema tells "1" from 1."""
    choices = _member(schema, "anyOf") or _member(schema, "oneOf")
    types = []
    for choice in choices if isinstance(choices, list) else [schema]:
        kind = _member(choice, "type")
        types += kind if isinstance(kind, list) else [kind]
    # The template writes these as Python does, and the model imitates it.
    spelling = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    value, _ = _leading_json(spelling, is_whole=True)
    if value is None and "null" in types:
        return None
    return text if "string" in types or value is _INVALID else value
