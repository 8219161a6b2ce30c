"""The messages of a chat request."""

from typing import Any, Literal

from pydantic import Field, field_validator

from pumice.serve.errors import unsupported
from pumice.serve.fields import Fields, Items


class _Part(Fields):
    text: str


class _Function(Fields):
    name: str
    arguments: str


class _ToolCall(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[_Part] = Field(default_factory=list)
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[_ToolCall] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [{"text": given}]
        if not isinstance(given, list):
            raise ValueError("it must be a string or a list of parts")
        for part in given:
            if isinstance(part, dict) and (kind := part.get("type", "text")) != "text":
                message = f"content of type {kind!r} is not supported, only text"
                raise unsupported("messages", message)
        return given

    def for_template(self) -> dict[str, Any]:
        """Chat templates know no developers, and most take only a string as content."""
        return self.model_dump(exclude_none=True, exclude={"content"}) | {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
        }
