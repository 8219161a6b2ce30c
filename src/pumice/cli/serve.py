"""`pumice serve`."""

import logging
from contextlib import suppress
from typing import Annotated

import typer

from pumice.cli import language_models, models
from pumice.cli.terminal import say


def serve(
    model: language_models.Model,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs an API key.")
    ] = "127.0.0.1",
    api_key: Annotated[
        str | None, typer.Option(help="What clients must send. PUMICE_API_KEY also sets it.")
    ] = None,
    device: models.DevicesOption = "auto",
    quantize: language_models.QuantizeOption = None,
    context: language_models.ContextOption = None,
    batch: Annotated[int, typer.Option(min=1, help="How many requests run at once.")] = 16,
    queue: Annotated[
        int, typer.Option(min=1, help="How many requests may run or wait. Others get a 429.")
    ] = 128,
    memory_limit: models.MemoryOption = None,
) -> None:
    """Serve a language model through OpenAI's API."""
    language_models.require("serve")
    from pumice.serve import Server

    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("pumice.serve").setLevel(logging.INFO)
    with Server(host=host, port=port, api_key=api_key, queue=queue) as server:
        loaded = language_models.load(model, device, quantize, context, memory_limit, batch)
        with suppress(KeyboardInterrupt):
            say(f"Device: {loaded.device_name}, with a context of {loaded.context} tokens")
            say(f"Serving {loaded.name!r} at {server.url}")
            server.run(loaded)
