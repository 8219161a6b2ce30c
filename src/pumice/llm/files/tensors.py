"""The tensors of each architecture, under GGUF's names, and what they mean.

Shapes are row-major: a linear layer is [outputs, inputs], and heads follow one another along
an axis. Every norm is `x / sqrt(mean(x * x) + epsilon) * weight`: the 1 that Gemma 3 and Qwen3.5
add is already in the weight. Without `output.weight`, the logits come from `token_embd.weight`.
Only the tensors for which `is_large` holds may be in blocks or 16-bit floats. The rest are float32.

A layer, where attn_q_norm and attn_k_norm act on each head, before RoPE:

    llama, qwen2, qwen3, qwen3moe    x += attention(attn_norm(x))
                                     x += ffn(ffn_norm(x))
    qwen35                           x += attention or delta(attn_norm(x))
                                     x += ffn(post_attention_norm(x))
    gemma3                           x += post_attention_norm(attention(attn_norm(x)))
                                     x += post_ffw_norm(ffn(ffn_norm(x)))

ffn is `ffn_down(silu(ffn_gate(h)) * ffn_up(h))`. Gemma 3 has GELU's tanh form for SiLU, and
multiplies its embeddings by sqrt(width). A mixture takes the softmax of ffn_gate_inp over all
experts, and then the largest. Query head h has the key head `h // (heads / kv_heads)`.

Qwen3.5's attention: the rows of attn_q are [heads, 2, head_size], each head's query and then its
gate. The attention's result is multiplied by sigmoid(gate) before attn_output.

Qwen3.5's delta layer, for an input h:

1. The rows of attn_qkv are all queries [key_heads, key_size], all keys [key_heads, key_size], and
   all values [value_heads, value_size].
2. Each of those channels goes through its causal filter in ssm_conv1d, whose last tap meets the
   present token, and through SiLU.
3. Queries and keys are divided by sqrt(sum(x * x) + 1e-6) in each head, and queries then by
   sqrt(key_size). `Delta.is_tiled` says which key head a value head has. All tensors of a layer
   number its value heads alike, so nothing else depends on that.
4. For each value head, `beta = sigmoid(ssm_beta(h))` and
   `decay = exp(ssm_a * softplus(ssm_alpha(h) + ssm_dt.bias))`, where ssm_a is negative.
5. With a state S of [key_size, value_size]: `S *= decay`, `S += outer(k, beta * (v - k @ S))`,
   and `o = q @ S`.
6. The result is `ssm_out(ssm_norm(o) * silu(attn_gate(h)))`, with the norm over each head.
"""

from collections.abc import Collection, Mapping

from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Attention, Config, Delta

Shapes = dict[str, tuple[int, ...]]

_NORMS = {
    "llama": ("attn_norm", "ffn_norm"),
    "qwen2": ("attn_norm", "ffn_norm"),
    "qwen3": ("attn_norm", "ffn_norm"),
    "qwen3moe": ("attn_norm", "ffn_norm"),
    "qwen35": ("attn_norm", "post_attention_norm"),
    "gemma3": ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"),
}
ARCHITECTURES = tuple(_NORMS)
_PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output")
_MAY_HAVE_BIAS = {
    "llama": (*_PROJECTIONS, "ffn_gate", "ffn_up", "ffn_down"),
    "qwen3": _PROJECTIONS,
    "qwen3moe": _PROJECTIONS,
}


def _attention(config: Config) -> Shapes:
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    gates = queries if config.architecture == "qwen35" else 0
    shapes: Shapes = {
        "attn_q.weight": (queries + gates, config.width),
        "attn_k.weight": (keys, config.width),
        "attn_v.weight": (keys, config.width),
        "attn_output.weight": (config.width, queries),
    }
    if config.architecture == "qwen2":
        shapes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    elif config.architecture != "llama":
        shapes |= dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (config.head_size,))
    return shapes


def _delta(layer: Delta, width: int) -> Shapes:
    values = layer.value_heads * layer.value_size
    channels = 2 * layer.key_heads * layer.key_size + values
    return {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_conv1d.weight": (channels, layer.taps),
        "ssm_beta.weight": (layer.value_heads, width),
        "ssm_alpha.weight": (layer.value_heads, width),
        "ssm_dt.bias": (layer.value_heads,),
        "ssm_a": (layer.value_heads,),
        "ssm_norm.weight": (layer.value_size,),
        "ssm_out.weight": (width, values),
    }


def _feed_forward(config: Config) -> Shapes:
    up, down = (config.ffn_width, config.width), (config.width, config.ffn_width)
    if config.experts is None:
        return {"ffn_gate.weight": up, "ffn_up.weight": up, "ffn_down.weight": down}
    count = config.experts.count
    return {
        "ffn_gate_inp.weight": (count, config.width),
        "ffn_gate_exps.weight": (count, *up),
        "ffn_up_exps.weight": (count, *up),
        "ffn_down_exps.weight": (count, *down),
    }


def required(config: Config) -> Shapes:
    shapes: Shapes = {
        "token_embd.weight": (config.vocabulary, config.width),
        "output_norm.weight": (config.width,),
    }
    norms: Shapes = {f"{name}.weight": (config.width,) for name in _NORMS[config.architecture]}
    for index, layer in enumerate(config.layers):
        mixer = _attention(config) if isinstance(layer, Attention) else _delta(layer, config.width)
        own = norms | mixer | _feed_forward(config)
        shapes |= {f"blk.{index}.{name}": shape for name, shape in own.items()}
    return shapes


def optional(config: Config) -> Shapes:
    linear = _attention(config) | _feed_forward(config)
    return {"output.weight": (config.vocabulary, config.width)} | {
        f"blk.{index}.{name}.bias": linear[f"{name}.weight"][:1]
        for index in range(len(config.layers))
        for name in _MAY_HAVE_BIAS.get(config.architecture, ())
    }


def is_large(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and not name.endswith(("ffn_gate_inp.weight", "ssm_conv1d.weight"))


def check(config: Config, found: Mapping[str, tuple[int, ...]], origin: str) -> None:
    """The sizes fit one another, and the tensors are exactly those of the architecture."""
    _check_sizes(config, origin)
    needed = required(config)
    known = needed | optional(config)
    if unused := [name for name in found if name not in known]:
        raise UnsupportedError(
            f"{origin} has tensors that Pumice's {config.architecture} does not use: "
            f"{_some(unused)}"
        )
    if missing := [name for name in needed if name not in found]:
        raise ModelError(f"{origin} lacks tensors: {_some(missing)}")
    for name, shape in found.items():
        if shape != known[name]:
            raise ModelError(f"{origin}: {name!r} must be {list(known[name])}, got {list(shape)}")


def _check_sizes(config: Config, origin: str) -> None:
    groups = [(config.heads, config.kv_heads)]
    groups += [(x.value_heads, x.key_heads) for x in config.layers if isinstance(x, Delta)]
    for heads, shared in groups:
        if heads % shared:
            raise ModelError(f"{origin}: {heads} heads cannot share {shared} key heads evenly")
    if (experts := config.experts) and experts.used > experts.count:
        raise ModelError(f"{origin}: a token cannot use {experts.used} of {experts.count} experts")


def _some(names: Collection[str]) -> str:
    rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, list(names)[:4])) + rest
