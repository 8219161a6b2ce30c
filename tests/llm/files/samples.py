"""Models for these tests: the references, and a tiny Llama in both kinds of file."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.gguf_files import write_gguf
from tests.support.references import REFERENCES
from tools.llm_references import CASES

every_case = pytest.mark.parametrize("case", CASES)


def reference(case):
    if not (REFERENCES / case).exists():
        pytest.skip("needs `make llm-references`")
    return REFERENCES / case


METADATA = {
    "general.architecture": "llama",
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": 32,
    "llama.feed_forward_length": 256,
    "llama.attention.head_count": 4,
    "llama.attention.head_count_kv": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.rope.freq_base": 1e4,
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "", "é", "世界"],
    "tokenizer.ggml.token_type": [1, 1, 1, 3],
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 4,
    "tie_word_embeddings": True,
}
_TENSORS = [
    ("token_embd", "embed_tokens", (4, 32)),
    ("output_norm", "norm", (32,)),
    ("blk.0.attn_norm", "layers.0.input_layernorm", (32,)),
    ("blk.0.attn_q", "layers.0.self_attn.q_proj", (32, 32)),
    ("blk.0.attn_k", "layers.0.self_attn.k_proj", (16, 32)),
    ("blk.0.attn_v", "layers.0.self_attn.v_proj", (16, 32)),
    ("blk.0.attn_output", "layers.0.self_attn.o_proj", (32, 32)),
    ("blk.0.ffn_norm", "layers.0.post_attention_layernorm", (32,)),
    ("blk.0.ffn_gate", "layers.0.mlp.gate_proj", (256, 32)),
    ("blk.0.ffn_up", "layers.0.mlp.up_proj", (256, 32)),
    ("blk.0.ffn_down", "layers.0.mlp.down_proj", (32, 256)),
]
_random = np.random.default_rng(0)
TENSORS = {f"{name}.weight": _random.standard_normal(shape, "f") for name, _, shape in _TENSORS}
THEIR_TENSORS = {
    f"model.{theirs}.weight": TENSORS[f"{ours}.weight"] for ours, theirs, _ in _TENSORS
}


def changed(entries, changes):
    """A change to None removes the entry."""
    return {key: x for key, x in {**entries, **dict(changes)}.items() if x is not None}


def tiny_gguf(folder, metadata=(), tensors=(), **options):
    path = folder / "tiny.gguf"
    return write_gguf(path, changed(METADATA, metadata), changed(TENSORS, tensors), **options)


def tiny_folder(folder, config=(), tensors=()):
    (folder / "config.json").write_text(json.dumps(changed(CONFIG, config)))
    save_file(changed(THEIR_TENSORS, tensors), folder / "model.safetensors")
    return folder


def tiny_parts(folder):
    """The first has only the metadata, as llama.cpp may write it."""
    items, paths = list(TENSORS.items()), []
    for index, tensors in enumerate([[], items[:5], items[5:]]):
        split = {"split.no": np.uint16(index), "split.count": np.uint16(3)}
        path = folder / f"tiny-0000{index + 1}-of-00003.gguf"
        paths.append(write_gguf(path, split if index else METADATA | split, dict(tensors)))
    return paths


def assert_tiny(checkpoint):
    assert checkpoint.weights.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(checkpoint.weights[name].data, array, strict=True)
