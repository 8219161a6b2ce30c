"""The vocabulary in the tokenizer files of a transformers folder."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.text.vocabulary import ENDINGS, Added, Prefix, Vocabulary

_MOST_TOKENS = 1 << 22


def parsed(files: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(files.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{name} does not hold a JSON object")
    return value


def read_folder(files: Mapping[str, Any]) -> Vocabulary:
    spec = parsed(files, "tokenizer.json")
    config = parsed(files, "special_tokens_map.json") | parsed(files, "tokenizer_config.json")
    if (version := spec.get("version", "1.0")) != "1.0":
        raise UnsupportedError(f"version {version!r} of tokenizer.json is not supported, only 1.0")
    model = spec["model"]
    is_byte_level = any(step["type"] == "ByteLevel" for step in _steps(spec.get("pre_tokenizer")))
    kind = model.get("type", "BPE" if "merges" in model else "unnamed")
    if kind != "BPE" or not (is_byte_level or model.get("byte_fallback")):
        raise UnsupportedError(
            f"this {kind} tokenizer is not supported, only BPE over bytes or with byte fallback"
        )

    listed = {int(id): entry for id, entry in config.get("added_tokens_decoder", {}).items()}
    listed |= {entry["id"]: entry for entry in spec.get("added_tokens", [])}
    ids = model["vocab"] | {entry["content"]: id for id, entry in listed.items()}
    if not 0 <= min(ids.values()) <= max(ids.values()) < _MOST_TOKENS:
        raise ModelError(f"tokenizer.json has ids outside 0 to {_MOST_TOKENS}")
    pieces = [""] * (max(ids.values()) + 1)
    for piece, token in ids.items():
        pieces[token] = piece

    named = {
        key: value if isinstance(value, str) else value["content"]
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    ends = {ids[text] for text in (*ENDINGS, named.get("eos_token")) if text in ids}
    ends |= {token for token in _listed_ends(files) if 0 <= token < len(pieces)}
    added = {entry["content"]: _added(id, entry) for id, entry in listed.items()}
    added |= {pieces[token]: Added(token, True) for token in ends if token not in listed}
    pipeline = {key: spec.get(key) for key in ("model", "normalizer", "pre_tokenizer")}
    return Vocabulary(
        pieces,
        added,
        pipeline,
        is_byte_level,
        prefixes=_take_prefixes(pipeline),
        named=named,
        begin=ids.get(_begin(spec, config.get("add_bos_token"), named.get("bos_token"))),
        ends=frozenset(ends),
    )


def _steps(component: Any) -> Iterator[dict[str, Any]]:
    if component and component["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in component.get(key, []):
                yield from _steps(step)
    elif component:
        yield component


def _added(id: int, entry: Mapping[str, Any]) -> Added:
    flags = (bool(entry.get(key)) for key in ("special", "lstrip", "rstrip"))
    return Added(id, *flags)


def _listed_ends(files: Mapping[str, Any]) -> Iterator[int]:
    config = parsed(files, "config.json")
    for source in (parsed(files, "generation_config.json"), config, config.get("text_config")):
        if source and (ends := source.get("eos_token_id")) is not None:
            yield from ends if isinstance(ends, list) else [ends]
            return


def _begin(spec: Mapping[str, Any], is_wanted: bool | None, bos: str | None) -> str | None:
    for step in _steps(spec.get("post_processor")):
        if step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]:
            return str(step["single"][0]["SpecialToken"]["id"])
    return bos if is_wanted else None


def _take_prefixes(pipeline: dict[str, Any]) -> tuple[Prefix, Prefix]:
    """Stops the pipeline from adding a space, since it cannot tell what precedes its text."""
    normalizers = list(_steps(pipeline["normalizer"]))
    others = [step for step in normalizers if step["type"] != "Prepend"]
    if others != normalizers:
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": others}
        return "always", "always"
    for step in _steps(pipeline["pre_tokenizer"]):
        if step["type"] == "Metaspace":
            default = "always" if step.pop("add_prefix_space", True) else "never"
            scheme, step["prepend_scheme"] = step.get("prepend_scheme", default), "never"
            if scheme != "never":
                return "if missing", "if missing" if scheme == "always" else "never"
    return "never", "never"
