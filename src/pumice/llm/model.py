"""`load` and `LanguageModel`: a model on its devices, with its tokenizer and its chat template."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypedDict, Unpack

from pumice.compiler.options import Options, Precision
from pumice.core.caching import cached_property
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError
from pumice.execution import open_executors
from pumice.llm import arguments
from pumice.llm.checkpoint import Checkpoint
from pumice.llm.engine.batching import Engine, Request
from pumice.llm.engine.placement import place
from pumice.llm.engine.stages import Stage
from pumice.llm.files.opening import open_checkpoint
from pumice.llm.generation import Generation, Parser, Plain
from pumice.llm.models import caches
from pumice.llm.models.decoder import Decoder
from pumice.llm.text.chat import ChatTemplate
from pumice.llm.text.grammars import Grammars
from pumice.llm.text.streams import TextStream
from pumice.llm.text.tokenizer import Tokenizer
from pumice.runtime import discovery, workers

_MOST_BATCH = 1024


class Settings(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    schema: Mapping[str, Any] | None
    logprobs: int | None


def load(
    source: str | os.PathLike[str],
    *,
    device: str | Sequence[str] = "auto",
    quantize: str | None = None,
    context: int | None = None,
    memory_limit: int | Mapping[str, int | None] | None = None,
    batch: int = 16,
    cache: Literal["float16", "int8", "float32"] = "float16",
    precision: Precision | None = None,
) -> "LanguageModel":
    """Open a GGUF file, a folder of transformers, or "hf:owner/name[@revision][/file]".

    A list of devices shares the layers. `quantize` packs float weights, as "q4_k" does. `context`
    is the most tokens of a prompt and its reply; the default is the longest that the model was
    trained for and that fits. `batch` is the most sequences that are decoded at once.
    """
    names = discovery.device_names(device)
    with discovery.opening(names[0]):
        checkpoint = open_checkpoint(source, quantize)
    model = LanguageModel(checkpoint, names, context, memory_limit, batch, cache, precision)
    with ThreadPoolExecutor(1, "pumice-tokenizer") as pool:
        workers.start(pool, lambda: model._tokenizer)  # its errors show at its first use
        model._engine.upload()
    return model


class LanguageModel:
    """Calls may come from several threads, and are then decoded together."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        devices: Sequence[str],
        context: int | None = None,
        memory_limit: int | Mapping[str, int | None] | None = None,
        batch: int = 16,
        cache: str = "float16",
        precision: Precision | None = None,
    ) -> None:
        self.name, self._checkpoint, config = checkpoint.name, checkpoint, checkpoint.config
        self.batch = arguments.whole("batch", batch, 1, _MOST_BATCH)
        if context is not None:
            context = arguments.whole("context", context, 2, config.context)
        if not isinstance(cache, str) or (dtype := caches.DTYPES.get(cache)) is None:
            raise InputError(f"cache must be one of {tuple(caches.DTYPES)}, got {cache!r}")
        decoder, infos = Decoder(checkpoint), [discovery.resolve(x, warn=True) for x in devices]
        options = Options(precision or decoder.architecture.precision, general=True)
        executors = open_executors(infos, options, memory_limit)
        dealt, pages, self.context = place(checkpoint, executors, dtype, context, self.batch)
        stages = [
            Stage(decoder, layers, executor, dtype, checkpoint.identity)
            for layers, executor in zip(dealt, executors, strict=True)
            if layers
        ]
        self.device_name = " and ".join(stage.executor.info.name for stage in stages)
        self._engine = Engine(config, stages, pages, self.batch)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._checkpoint.vocabulary)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self._checkpoint.vocabulary, self._tokenizer)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._checkpoint.config.vocabulary)

    def tokenize(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, the name of a control token stands for that token."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, got {type(text).__name__}")
        return self._tokenizer.encode(text, special=special)

    def detokenize(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(self._ids(ids))

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.bytes_of(*self._ids([token]))

    def logits(self, ids: Sequence[int]) -> NDArray:
        """Those of the token after each of `ids`, in float32 [len(ids), vocabulary]."""
        return self._engine.logits(self._fitting(self._ids(ids), 0))

    def generate(self, prompt: str | Sequence[int], **settings: Unpack[Settings]) -> Generation:
        """The text that follows `prompt`, which may be tokens."""
        ids = self.tokenize(prompt) if isinstance(prompt, str) else self._ids(prompt)
        return self._start(ids, Plain(), ids, **settings)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        **settings: Unpack[Settings],
    ) -> Generation:
        """The assistant's reply. `messages` and `tools` are as in OpenAI's API.

        `variables` go to the chat template, as `{"enable_thinking": False}` does.
        """
        ids = self._ids(
            self._template.encode(messages, tools=tools, **arguments.variables(variables))
        )
        parser = (
            Plain() if settings.get("schema") is not None else self._template.parser(ids, tools)
        )
        return self._start(ids, parser, (), **settings)

    def _start(
        self,
        ids: list[int],
        parser: Parser,
        continued: Sequence[int],
        /,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.7,
        top_k: int | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        schema: Mapping[str, Any] | None = None,
        logprobs: int | None = None,
    ) -> Generation:
        room = self.context - len(self._fitting(ids, 1))
        room = (
            room if max_tokens is None else min(room, arguments.whole("max_tokens", max_tokens, 1))
        )
        request = Request(
            list(ids),
            len(ids) + room,
            frozenset(self._tokenizer.ends),
            arguments.sampling(temperature, top_k, top_p, min_p, seed, logprobs),
            None if schema is None else self._grammars.for_schema(schema),
        )
        text = TextStream(self._tokenizer, arguments.stop_texts(stop), after=continued)
        return Generation(self._engine, request, text, parser)

    def _ids(self, given: Any) -> list[int]:
        return arguments.token_ids(given, self._checkpoint.config.vocabulary)

    def _fitting(self, ids: list[int], reply: int) -> list[int]:
        if not ids:
            raise InputError("the prompt has no tokens")
        if len(ids) + reply > self.context:
            raise arguments.ContextError(
                f"the prompt has {len(ids)} tokens, and the context holds {self.context}"
                + ", a reply included" * reply
            )
        return ids
