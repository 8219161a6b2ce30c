"""Small random language models, whose tokens are bytes and a few words."""

import numpy as np

from pumice.llm.checkpoint import Weight
from pumice.ops.quant.encoders import encode
from tests.llm.text.vocabularies import CHATML, byte_level
from tests.support.gguf_files import write_gguf


def write_llama(path, *, width=64, layers=2, context=2048, format="", template=CHATML, change=dict):
    """`change` takes the dict of float tensors, and gives those to write."""
    vocabulary = byte_level() | {"tokenizer.chat_template": template}
    shapes = {
        "attn_q": (width, width),
        "attn_k": (width // 2, width),
        "attn_v": (width // 2, width),
        "attn_output": (width, width),
        "ffn_gate": (2 * width, width),
        "ffn_up": (2 * width, width),
        "ffn_down": (width, 2 * width),
    }
    shapes = {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in shapes.items()}
    count = len(vocabulary["tokenizer.ggml.tokens"])
    shapes |= dict.fromkeys(["token_embd", "output"], (count, width))
    rng = np.random.default_rng(0)
    tensors = {
        x: rng.standard_normal(shape, "f") * 2 / shape[1] ** 0.5 for x, shape in shapes.items()
    }
    tensors["output"][256:] = 0  # so that a reply seldom ends by itself
    norms = [f"blk.{i}.{name}_norm" for i in range(layers) for name in ("attn", "ffn")]
    tensors |= {name: rng.uniform(0.5, 1.5, width).astype("f") for name in [*norms, "output_norm"]}
    tensors = {
        f"{name}.weight": Weight(x.shape, encode(x, format), format) if format and x.ndim > 1 else x
        for name, x in change(tensors).items()
    }
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": layers,
        "llama.context_length": context,
        "llama.embedding_length": width,
        "llama.feed_forward_length": 2 * width,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 1e4,
    }
    return write_gguf(path, metadata | vocabulary, tensors)
