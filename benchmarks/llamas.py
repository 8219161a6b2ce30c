"""GGUF files with Llama 3's shapes and random weights, and transformers' logits for them.

The matrices are drawn from a pool of encoded runs, and all layers of one format are alike. So a
file takes seconds to write, and the reference holds only a few layers. The vocabulary has about
as many merges as Llama 3's, so its tokenizer takes as long to build.
"""

from functools import cache
from itertools import islice, product
from string import ascii_lowercase
from typing import NamedTuple

import gguf
import numpy as np

from pumice.ops.quant.encoders import encode

_RUN, _POOL, _BASE, _EPSILON = 256, 4096, 5e5, 1e-5


class Llama(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    is_tied: bool


SHAPES = {
    "1B": Llama(16, 2048, 8192, 32, 8, 128256, True),
    "8B": Llama(32, 4096, 14336, 32, 8, 128256, False),
    "tiny": Llama(2, 256, 512, 4, 2, 512, True),
}


def _matrices(own, mix):
    """Each one's name, its name in transformers, its shape, and the format that llama.cpp picks."""
    usual, keys = mix[:4].lower(), own.width // own.heads * own.kv_heads
    table = own.vocabulary, own.width
    yield "token_embd", "model.embed_tokens", table, "q6_k" if own.is_tied else usual
    if not own.is_tied:
        yield "output", "lm_head", table, "q6_k"
    for i in range(own.layers):
        eighth = own.layers // 8
        is_finer = i < eighth or i >= 7 * own.layers // 8 or (i - eighth) % 3 == 2
        finer = "q6_k" if mix == "Q4_K_M" and is_finer else usual
        for ours, theirs, shape, format in [
            ("attn_q", "self_attn.q_proj", (own.width, own.width), usual),
            ("attn_k", "self_attn.k_proj", (keys, own.width), usual),
            ("attn_v", "self_attn.v_proj", (keys, own.width), finer),
            ("attn_output", "self_attn.o_proj", (own.width, own.width), usual),
            ("ffn_gate", "mlp.gate_proj", (own.inner, own.width), usual),
            ("ffn_up", "mlp.up_proj", (own.inner, own.width), usual),
            ("ffn_down", "mlp.down_proj", (own.width, own.inner), finer),
        ]:
            yield f"blk.{i}.{ours}", f"model.layers.{i}.{theirs}", shape, format


@cache
def _pool(format, columns):
    numbers = (
        np.random.default_rng(0).standard_normal((_POOL, _RUN), np.float32) * 0.5 / columns**0.5
    )
    return encode(numbers, format).reshape(_POOL, -1), gguf.GGMLQuantizationType[format.upper()]


def _picks(name, shape):
    random = np.random.default_rng(list(name.rpartition(".")[2].encode()))
    return random.integers(_POOL, size=(shape[0], shape[1] // _RUN))


def write(path, own, mix):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(own.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(own.width)
    writer.add_feed_forward_length(own.inner)
    writer.add_head_count(own.heads)
    writer.add_head_count_kv(own.kv_heads)
    writer.add_layer_norm_rms_eps(_EPSILON)
    writer.add_rope_freq_base(_BASE)
    alphabet = list(gguf.vocab.bytes_to_unicode().values())
    spellings = ("".join(x) for n in (2, 3, 4) for x in product(ascii_lowercase, repeat=n))
    words = list(islice(spellings, own.vocabulary - 257))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list([*alphabet, *words, "<|end|>"])
    writer.add_token_types([1] * (own.vocabulary - 1) + [3])
    writer.add_token_merges([f"{x[:i]} {x[i:]}" for x in words for i in {1, len(x) - 1}])
    writer.add_bos_token_id(own.vocabulary - 1)
    writer.add_eos_token_id(own.vocabulary - 1)
    norms = [f"blk.{i}.{part}_norm" for i in range(own.layers) for part in ("attn", "ffn")]
    for name in [*norms, "output_norm"]:
        writer.add_tensor(f"{name}.weight", np.ones(own.width, np.float32))
    made = {}
    for name, _, shape, format in _matrices(own, mix):
        (pool, kind), key = _pool(format, shape[1]), (name.rpartition(".")[2], format)
        if key not in made:
            made[key] = pool[_picks(name, shape)].reshape(shape[0], -1)
        writer.add_tensor(f"{name}.weight", made[key], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(own, mix, tokens):
    """In float32."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=own.vocabulary,
        hidden_size=own.width,
        intermediate_size=own.inner,
        num_hidden_layers=own.layers,
        num_attention_heads=own.heads,
        num_key_value_heads=own.kv_heads,
        rms_norm_eps=_EPSILON,
        rope_parameters={"rope_type": "default", "rope_theta": _BASE},
    )
    where, made = "cuda" if torch.cuda.is_available() else "cpu", {}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    state = {
        name: torch.ones(own.width, device=where) for name in model.state_dict() if "norm" in name
    }
    for name, theirs, shape, format in _matrices(own, mix):
        if (key := (name.rpartition(".")[2], format)) not in made:
            pool = torch.from_numpy(gguf.dequantize(*_pool(format, shape[1]))).to(where)
            matrix = pool[torch.from_numpy(_picks(name, shape))].reshape(shape)
            if key[0] in ("attn_q", "attn_k"):  # GGUF pairs neighbours, and transformers halves
                matrix = matrix.unflatten(0, (-1, own.width // own.heads // 2, 2)).transpose(1, 2)
            made[key] = matrix.reshape(shape)
        state[f"{theirs}.weight"] = made[key]
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(where)
    with torch.no_grad():
        return model(torch.tensor([tokens], device=where)).logits[0].cpu().numpy()
