"""`pumice chat`."""

import sys
from typing import Annotated

import typer

from pumice.cli import language_models, models
from pumice.core.errors import InputError


def chat(
    model: language_models.Model,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.7,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample from this many of the likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample from the likeliest tokens of this mass.")
    ] = 1.0,
    min_p: Annotated[
        float, typer.Option(min=0, max=1, help="Drop tokens below this share of the likeliest.")
    ] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes the replies repeat.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in a reply.")
    ] = None,
    device: models.DevicesOption = "auto",
    quantize: language_models.QuantizeOption = None,
    context: language_models.ContextOption = None,
    memory_limit: models.MemoryOption = None,
) -> None:
    """Chat with a language model. Piped input is one message."""
    language_models.require("llm")
    from pumice.cli.conversation import Conversation

    piped = None if sys.stdin.isatty() else _piped_message()
    conversation = Conversation(
        language_models.load(model, device, quantize, context, memory_limit, batch=1),
        system,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        seed=seed,
        max_tokens=max_tokens,
    )
    if piped is None:
        conversation.interact()
    else:
        conversation.answer(piped)


def _piped_message() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8, at byte {error.start}") from None
    if not text.strip():
        raise InputError("standard input is empty")
    return text
