"""Small vocabularies made here, and the real ones that tools/llm_vocabularies.py fetches."""

import functools
import json

import numpy as np
import pytest

from pumice.llm.files.gguf_header import GgufFile
from pumice.llm.text.tokenizer import Tokenizer
from tests.support.references import REFERENCES

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROLS = [
    "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>",
    "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
    "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]",
]  # fmt: skip
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "<b>"]
MERGES = ["h e", "l l", "he ll", "hell o", "Ġ hello", "Ċ Ċ", '{ "', '" :', "A b"]


def fetched(name):
    path = REFERENCES / "vocabularies" / name
    if not path.exists():
        pytest.skip(f"{name} is missing: run `make llm-references`")
    return path


def real_entries(name):
    metadata = GgufFile(fetched(f"ggml-vocab-{name}.gguf")).metadata
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}


@functools.lru_cache(maxsize=2)
def real(name):
    return Tokenizer(real_entries(name))


def entries(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def byte_level(**changes):
    hidden = iter(range(256, 512))
    is_visible = [chr(byte).isprintable() and byte != 32 for byte in range(256)]
    alphabet = [chr(byte if is_visible[byte] else next(hidden)) for byte in range(256)]
    normal = alphabet + [merge.replace(" ", "") for merge in MERGES]
    return entries(
        model="gpt2",
        pre="qwen2",
        tokens=normal + CONTROLS + ADDED,
        token_type=np.array([1] * len(normal) + [3] * len(CONTROLS) + [4] * len(ADDED)),
        merges=MERGES,
        bos_token_id=len(normal),
        eos_token_id=len(normal) + 1,
    ) | entries(**changes)


def sentencepiece(**changes):
    normal = ["he", "ll", "hell", "hello", "▁hello", "s>", *"▁helos<>"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *normal, "\n\n"]
    return entries(
        model="llama",
        tokens=tokens,
        token_type=np.array([2, 3, 3] + [6] * 256 + [1] * len(normal) + [4]),
        scores=-np.arange(len(tokens), dtype=np.float32),
    ) | entries(**changes)


def folder(gguf, merges, config=None, **steps):
    """The same tokens as transformers' files."""
    tokens, types = gguf["tokenizer.ggml.tokens"], gguf["tokenizer.ggml.token_type"].tolist()
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": tokens[id], "special": kind != 4, **flags}
            for id, kind in enumerate(types)
            if kind in (2, 3, 4)
        ],
        "model": {
            "type": "BPE",
            "vocab": {token: id for id, token in enumerate(tokens)},
            "merges": merges,
            "byte_fallback": 6 in types,
        },
        **steps,
    }
    config = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, **(config or {})}
    return {"tokenizer.json": json.dumps(spec), "tokenizer_config.json": json.dumps(config)}


def byte_level_folder(config=None, **steps):
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return folder(byte_level(), MERGES, config, pre_tokenizer=split | {"use_regex": True}, **steps)


def spelled(vocabulary, ids):
    return [vocabulary["tokenizer.ggml.tokens"][token] for token in ids]
