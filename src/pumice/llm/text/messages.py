"""Checking OpenAI-style messages and tools, and putting them as chat templates expect them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pumice.core.errors import InputError

_ROLES = ("system", "developer", "user", "assistant", "tool")


def plain_messages(messages: Any, short_ids: bool) -> list[dict[str, Any]]:
    """With `short_ids`, a call's id has the nine letters and digits that Mistral insists on."""
    if not _list(messages, "messages"):
        raise InputError("messages must not be empty")
    return [_message(item, f"messages[{i}]", short_ids) for i, item in enumerate(messages)]


def plain_tools(tools: Any) -> list[Mapping[str, Any]] | None:
    if tools is None:
        return None
    for index, tool in enumerate(_list(tools, "tools")):
        _function(tool, f"tools[{index}]")
    return list(tools) or None


def _message(message: Any, where: str, short_ids: bool) -> dict[str, Any]:
    # Templates ask whether a key is there, and clients send null for those that they do not use.
    plain = {key: value for key, value in _object(message, where).items() if value is not None}
    role = plain.get("role")
    if role not in _ROLES:
        raise InputError(f"{where}.role must be one of {', '.join(_ROLES)}, got {role!r}")
    if "content" not in plain and role != "assistant":
        raise InputError(f"{where} has no content")
    plain["role"] = "system" if role == "developer" else role
    plain["content"] = _content(plain.get("content", ""), f"{where}.content")
    if reasoning := plain.get("reasoning_content", plain.get("reasoning")):
        plain["reasoning_content"] = _content(reasoning, f"{where}.reasoning_content")
    if calls := _list(plain.pop("tool_calls", []), f"{where}.tool_calls"):
        plain["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    if short_ids:
        _shorten(plain, "tool_call_id")
        for call in plain.get("tool_calls", []):
            _shorten(call, "id")
    return plain


def _content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InputError(f"{where} must be a string or a list, got {type(content).__name__}")
    for index, part in enumerate(content):
        if (kind := _object(part, f"{where}[{index}]").get("type")) != "text":
            raise InputError(f"{where}[{index}] has the type {kind!r}, and only 'text' is read")
        if not isinstance(part.get("text"), str):
            raise InputError(f"{where}[{index}].text must be a string")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, where: str) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the arguments of {where} are not JSON: {error}") from None
    arguments = _object(arguments, f"the arguments of {where}")
    plain = {"name": function["name"], "arguments": arguments}
    id = {"id": call["id"]} if call.get("id") is not None else {}
    return {**id, "type": "function", "function": plain}


def _function(holder: Any, where: str) -> Mapping[str, Any]:
    function = _object(_object(holder, where).get("function", holder), f"{where}.function")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise InputError(f"{where} must name its function")
    return function


def _shorten(holder: dict[str, Any], key: str) -> None:
    id = str(holder.get(key, ""))
    if key in holder and not (len(id) == 9 and id.isalnum()):
        holder[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def _object(value: Any, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{where} must be an object, got {type(value).__name__}")
    return value


def _list(value: Any, where: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{where} must be a list, got {type(value).__name__}")
    return value
