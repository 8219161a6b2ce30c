"""A model's config from transformers' config.json, old or new."""

from typing import Any

from pumice.core.errors import UnsupportedError
from pumice.llm.checkpoint import Attention, Config, Delta, Experts, Rotary
from pumice.llm.files.rotary import rotary, stretched
from pumice.llm.files.settings import MOST_HEAD_SIZE, MOST_LAYERS, Settings

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN35 = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
# Gemma's published configs leave out whatever has its default value.
_GEMMA3 = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_TYPES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"max_position_embeddings": 2048}),
    "mistral": ("llama", {"max_position_embeddings": 131072, "sliding_window": 4096}),
    "qwen2": ("qwen2", _QWEN),
    "qwen3": ("qwen3", _QWEN | {"head_dim": 128}),
    "qwen3_moe": ("qwen3moe", _QWEN),
    "qwen3_5": ("qwen35", _QWEN35),
    "qwen3_5_text": ("qwen35", _QWEN35),
    "gemma3": ("gemma3", _GEMMA3),
    "gemma3_text": ("gemma3", _GEMMA3),
}
"""For each `model_type`, GGUF's name and transformers' defaults."""


def model_settings(entries: dict[str, Any], origin: str) -> Settings:
    """Those of the text model, with their defaults."""
    outer = Settings(entries, origin)
    text = outer.section("text_config") if "text_config" in outer else outer
    kind = text.text("model_type", outer.get("model_type"))
    if kind not in _TYPES:
        raise UnsupportedError(
            f"{origin} has the architecture {kind[:80]!r}, and Pumice has {', '.join(_TYPES)}"
        )
    if "quantization_config" in outer:
        method = outer.section("quantization_config").text("quant_method", "an unnamed method")
        raise UnsupportedError(
            f"{origin} is quantised by {method}, which Pumice cannot read: "
            "use the float model or a GGUF file"
        )
    shared = {key: entries[key] for key in ["tie_word_embeddings"] if key in outer}
    return Settings({**_TYPES[kind][1], **text.entries, **shared, "model_type": kind}, origin)


def read_config(model: Settings) -> Config:
    architecture = _TYPES[model.text("model_type")][0]
    if architecture == "gemma3":
        model.only("hidden_activation", "gelu_pytorch_tanh")
    else:
        model.only("hidden_act", "silu", "swish")
    model.only("attn_logit_softcapping", 0)
    model.only("use_bidirectional_attention", False)
    model.only("is_causal", True)
    width, heads = model.count("hidden_size"), model.count("num_attention_heads")
    head_size = model.count("head_dim", width // heads, most=MOST_HEAD_SIZE)
    kinds = _layer_types(model)
    layers = {kind: _layer(model, kind, head_size) for kind in kinds}
    experts = _experts(model) if architecture == "qwen3moe" else None
    return Config(
        architecture=architecture,
        layers=tuple(layers[kind] for kind in kinds),
        width=width,
        heads=heads,
        kv_heads=model.count("num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=model.count("vocab_size"),
        context=stretched(_rope(model, "full_attention"), model.count("max_position_embeddings")),
        epsilon=model.number("rms_norm_eps", 1e-6),
        score_scale=model.number("query_pre_attn_scalar", head_size) ** -0.5,
        logit_cap=model.number("final_logit_softcapping", 0, zero=True),
        experts=experts,
        ffn_width=model.count("moe_intermediate_size" if experts else "intermediate_size"),
    )


def _experts(model: Settings) -> Experts:
    count = model.count("num_experts", model.get("num_local_experts"))
    return Experts(count, model.count("num_experts_per_tok"), model.flag("norm_topk_prob", False))


def _layer_types(model: Settings) -> list[str]:
    count, kind = model.count("num_hidden_layers", most=MOST_LAYERS), model.text("model_type")
    if "layer_types" in model:
        return list(map(str, model.each_layer("layer_types", count)))
    other, first, period = "sliding_attention", 0, count + 1
    if kind.startswith("qwen3_5"):
        other, period = "linear_attention", model.count("full_attention_interval", 4)
    elif kind.startswith("gemma3"):
        period = model.count("sliding_window_pattern", 6)
    elif "sliding_window" not in model or not model.flag("use_sliding_window", kind == "mistral"):
        first = count
    elif kind in ("qwen2", "qwen3"):
        first = model.count("max_window_layers", least=0)
    return [other if i >= first and (i + 1) % period else "full_attention" for i in range(count)]


def _layer(model: Settings, kind: str, head_size: int) -> Attention | Delta:
    match kind:
        case "full_attention":
            return Attention(_rotary(model, kind, head_size))
        case "sliding_attention":
            return Attention(_rotary(model, kind, head_size), model.count("sliding_window"))
        case "linear_attention" if model.text("model_type").startswith("qwen3_5"):
            return Delta(
                key_heads=model.count("linear_num_key_heads", 16),
                value_heads=model.count("linear_num_value_heads", 32),
                key_size=model.count("linear_key_head_dim", 128),
                value_size=model.count("linear_value_head_dim", 128),
                taps=model.count("linear_conv_kernel_dim", 4),
                is_tiled=False,
            )
    raise UnsupportedError(f"{model.origin} has {kind[:80]!r} layers, which Pumice cannot run")


def _rotary(model: Settings, kind: str, head_size: int) -> Rotary:
    rope = _rope(model, kind)
    share = min(rope.number("partial_rotary_factor", 1), 1)
    return rotary(rope, int(head_size * share), is_interleaved=False)


def _rope(model: Settings, kind: str) -> Settings:
    """transformers 5 gathers in `rope_parameters` what used to lie in several places."""
    entries = {
        "rope_theta": model.get("rope_theta", 10_000),
        "partial_rotary_factor": model.get("partial_rotary_factor"),
        "original_max_position_embeddings": model.get("max_position_embeddings"),
    }
    newer, scaling = model.section("rope_parameters"), model.section("rope_scaling").entries
    if "full_attention" in newer or "sliding_attention" in newer:
        newer = newer.section(kind)
    if kind == "sliding_attention" and model.text("model_type").startswith("gemma3"):
        entries["rope_theta"], scaling = model.get("rope_local_base_freq", 10_000), {}
    older = {"rope_type" if key == "type" else key: value for key, value in scaling.items()}
    return Settings({**entries, **newer.entries, **older}, model.origin)
