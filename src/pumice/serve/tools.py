"""A request's tools, and how a call of one is forced."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from pumice.llm import Content, ToolCall
from pumice.serve.fields import Fields

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"function": {"strict"}})


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """The JSON schema of a call of one of `functions`."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": function.name},
                # With an `$id` of its own, its `$ref`s keep their meaning within this schema.
                "arguments": {
                    "$id": f"urn:function:{index}",
                    "type": "object",
                    **(function.parameters or _NO_PARAMETERS),
                },
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
    ]
    return {"anyOf": calls}


def forced_call(text: str) -> ToolCall | Content:
    """From what was generated under `call_schema`. A call that was cut short stays text."""
    try:
        call = json.loads(text)
    except ValueError:
        return Content(text)
    return ToolCall(call["name"], json.dumps(call["arguments"], ensure_ascii=False))
