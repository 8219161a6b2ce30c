"""The arguments that name a language model and say how to load it."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.core.errors import UnsupportedError

if TYPE_CHECKING:
    from pumice.llm import LanguageModel

_LLM = ("jinja2", "llguidance", "tokenizers")
_EXTRAS = {"llm": _LLM, "serve": (*_LLM, "pydantic", "starlette", "uvicorn")}

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, a transformers folder, or hf:owner/name/file.gguf."
    ),
]
QuantizeOption = Annotated[
    str | None, typer.Option(help="Pack a float model as it loads, for example as q4_k.")
]
ContextOption = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in a prompt and its reply together.")
]


def require(extra: str) -> None:
    for module in _EXTRAS[extra]:
        if find_spec(module) is None:
            raise UnsupportedError(f"{module} is missing: pip install 'pumice[{extra}]'")


def load(
    model: str,
    device: str,
    quantize: str | None,
    context: int | None,
    memory_limit: int | None,
    batch: int,
) -> "LanguageModel":
    from pumice import llm

    return llm.load(
        model,
        device=device.split(","),
        quantize=quantize,
        context=context,
        memory_limit=memory_limit,
        batch=batch,
    )
