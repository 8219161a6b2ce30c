"""OpenAI's requests, as calls of a model. The model checks the ranges of its own options."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from pumice.llm import Generation, LanguageModel
from pumice.serve.errors import invalid, unsupported
from pumice.serve.fields import Fields, Items
from pumice.serve.messages import Message
from pumice.serve.tools import Function, Tool, call_schema

_IGNORED = {
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
"""These do not change the result."""
_NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "modalities": ["text"],
    "n": 1,
    "presence_penalty": 0,
    "repeat_penalty": 1,
    "repetition_penalty": 1,
    "suffix": "",
}
"""What we lack, with the value that turns it off. Many clients always send those."""


class _StreamOptions(Fields):
    include_usage: bool = False


class Request(Fields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: Items[str] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("top_k")
    @classmethod
    def _off_as_in_other_servers(cls, given: int) -> int | None:
        return None if given in (0, -1) else given

    @model_validator(mode="after")
    def _refuse_others(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL and value != _NEUTRAL[name]:
                raise unsupported(name, f"{name!r} is supported only as {_NEUTRAL[name]!r}")
            if name not in _NEUTRAL and name not in _IGNORED:
                raise unsupported(name, f"the parameter {name!r} is not supported")
        return self

    def _options(self) -> dict[str, Any]:
        names = {"max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop"}
        return self.model_dump(include=names, exclude_none=True)


class TextRequest(Request):
    prompt: Any
    max_tokens: int | None = 16
    logprobs: int | None = None

    @field_validator("prompt")
    @classmethod
    def _one_prompt(cls, given: Any) -> Any:
        match given:
            case [str() | list() as only]:
                given = only
            case [str() | list(), *_]:
                raise unsupported("prompt", "several prompts are not supported: send one a request")
        are_ids = isinstance(given, list) and all(type(item) is int for item in given)
        if not are_ids and not isinstance(given, str):
            raise ValueError("it must be a string or a list of token ids")
        return given

    def start(self, model: LanguageModel) -> Generation:
        return model.generate(self.prompt, logprobs=self.logprobs, **self._options())


class _JsonSchema(Fields):
    schema_: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise invalid("response_format", "response_format.json_schema is missing")
        return self.json_schema.schema_


class ChatRequest(Request):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    response_format: _ResponseFormat = _ResponseFormat()
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true")
        if taken := {"messages", "self", "tools"} & set(self.chat_template_kwargs or ()):
            raise invalid("chat_template_kwargs", f"chat_template_kwargs cannot set {min(taken)!r}")
        if self.tools and self.tool_choice == "auto":
            reason = 'is not supported with tool_choice "auto", under which text is unconstrained'
            if self.response_format.type != "text":
                raise unsupported("response_format", f"response_format {reason}")
            if any(tool.function.strict for tool in self.tools):
                raise unsupported("tools", f"a strict function {reason}")
        return self

    def forced_functions(self) -> list[Function]:
        """The reply must be a call of one of these, if there are any."""
        functions = [tool.function for tool in self.tools]
        match self.tool_choice:
            case "auto" | "none":
                return []
            case "required":
                pass
            case {"type": "function", "function": {"name": str(name)}}:
                functions = [function for function in functions if function.name == name]
            case _:
                message = 'tool_choice must be "auto", "none", "required" or a named function'
                raise unsupported("tool_choice", message)
        if not functions:
            raise invalid("tool_choice", "tool_choice asks for a function that is not in tools")
        return functions

    def start(self, model: LanguageModel) -> Generation:
        options, forced = self._options(), self.forced_functions()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        tools = [tool.for_template() for tool in self.tools if self.tool_choice != "none"]
        return model.chat(
            [message.for_template() for message in self.messages],
            tools=tools or None,
            variables=self.chat_template_kwargs,
            schema=call_schema(forced) if forced else self.response_format.constraint(),
            logprobs=self.top_logprobs if self.logprobs else None,
            **options,
        )
