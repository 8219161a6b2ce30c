"""A model's config from the metadata of a GGUF file."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pumice.core.dtypes import FLOAT64, NDArray
from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Attention, Config, Delta, Experts, Weight
from pumice.llm.files.rotary import rotary, stretched
from pumice.llm.files.settings import MOST_HEAD_SIZE, MOST_LAYERS, Settings
from pumice.llm.files.tensors import ARCHITECTURES

_ROPE_KEYS = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_USUAL = {
    "attention.causal": (True,),
    "attention.rope_pattern": (),
    "attn_logit_softcapping": (0,),
    "expert_gating_func": (1,),
    "expert_weights_scale": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
"""Settings that would change the mathematics, with the values at which they do not."""
_GEMMA3_27B_LAYERS = 62


def model_settings(metadata: Mapping[str, Any], origin: str) -> Settings:
    architecture = Settings(metadata, origin).text("general.architecture")
    if architecture not in ARCHITECTURES:
        raise UnsupportedError(
            f"{origin} has the architecture {architecture[:80]!r}, "
            f"and Pumice has {', '.join(ARCHITECTURES)}"
        )
    # Such weights have the usual names and shapes, but expect rotated activations.
    Settings(metadata, origin).only("prism.hadamard.version")
    return Settings(metadata, origin, f"{architecture}.")


def read_config(model: Settings, weights: Mapping[str, Weight]) -> Config:
    architecture = model.prefix[:-1]
    for key, values in _USUAL.items():
        model.only(key, *values)
    if "token_embd.weight" not in weights:
        raise ModelError(f"{model.origin} lacks tensors: 'token_embd.weight'")
    width, heads = model.count("embedding_length"), model.count("attention.head_count")
    head_size = model.count("attention.key_length", width // heads, most=MOST_HEAD_SIZE)
    model.only("attention.value_length", head_size)
    layers = _layers(model, head_size, weights.get("rope_freqs.weight"))
    # The file does not record that this one model scales its scores differently.
    is_27b = architecture == "gemma3" and len(layers) == _GEMMA3_27B_LAYERS
    scale = (width / heads if is_27b else head_size) ** -0.5
    experts = _experts(model)
    return Config(
        architecture=architecture,
        layers=layers,
        width=width,
        heads=heads,
        kv_heads=model.count("attention.head_count_kv", heads),
        head_size=head_size,
        vocabulary=weights["token_embd.weight"].shape[0],
        context=stretched(_rope(model), model.count("context_length")),
        epsilon=model.number("attention.layer_norm_rms_epsilon"),
        score_scale=model.number("attention.scale", 0, zero=True) or scale,
        logit_cap=model.number("final_logit_softcapping", 0, zero=True),
        experts=experts,
        ffn_width=model.count("expert_feed_forward_length" if experts else "feed_forward_length"),
    )


def _experts(model: Settings) -> Experts | None:
    if model.prefix != "qwen3moe.":
        model.only("expert_count", 0)
        return None
    normalizes = model.flag("expert_weights_norm", True)
    return Experts(model.count("expert_count"), model.count("expert_used_count"), normalizes)


def _layers(
    model: Settings, head_size: int, divisors: Weight | None
) -> tuple[Attention | Delta, ...]:
    blocks = model.count("block_count", most=MOST_LAYERS)
    # The last blocks may serve only to predict further tokens.
    count = blocks - model.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
    features = model.count("rope.dimension_count", head_size, most=head_size)
    is_interleaved = model.prefix == "llama."  # its converter permutes queries and keys
    turns = rotary(_rope(model), features, is_interleaved, _divisors(model, divisors, features))
    other: Attention | Delta
    if model.prefix == "qwen35.":
        other = _delta(model)
        is_other = _pattern(model, "attention.recurrent_layers", blocks) or _periodic(
            model.count("full_attention_interval", 4), blocks
        )
    else:
        local, window = turns, model.count("attention.sliding_window", 0, least=0)
        if model.prefix == "gemma3.":
            base = {"rope_theta": model.number("rope.freq_base_swa", 10_000)}
            local = rotary(Settings(base, model.origin), features, is_interleaved)
        other, key = Attention(local, window), "attention.sliding_window_pattern"
        period = {"llama.": 0, "gemma3.": 6}.get(model.prefix, 1)
        is_other = _pattern(model, key, blocks) or _periodic(model.count(key, period, 0), blocks)
        is_other = [flag and window > 0 for flag in is_other]
    return tuple(other if flag else Attention(turns) for flag in is_other[:count])


def _pattern(model: Settings, key: str, blocks: int) -> list[bool]:
    is_listed = isinstance(model.get(key), np.ndarray)
    return list(map(bool, model.each_layer(key, blocks))) if is_listed else []


def _periodic(period: int, blocks: int) -> list[bool]:
    """False for the last layer of each period, which has full attention."""
    return [period == 0 or (index + 1) % period != 0 for index in range(blocks)]


def _delta(model: Settings) -> Delta:
    value_heads = model.count("ssm.time_step_rank")
    return Delta(
        key_heads=model.count("ssm.group_count"),
        value_heads=value_heads,
        key_size=model.count("ssm.state_size"),
        value_size=model.count("ssm.inner_size") // value_heads,
        taps=model.count("ssm.conv_kernel"),
        is_tiled=True,
    )


def _rope(model: Settings) -> Settings:
    older = model.number("rope.scale_linear", 0, zero=True)
    factor = model.number("rope.scaling.factor", older, zero=True)
    kind = model.text("rope.scaling.type", "linear")
    entries = {ours: model.get(f"rope.scaling.{key}") for ours, key in _ROPE_KEYS.items()}
    original = model.count("rope.scaling.original_context_length", model.count("context_length"))
    entries |= {
        "original_max_position_embeddings": original,
        "rope_theta": model.number("rope.freq_base", 10_000),
        "rope_type": "default" if kind == "none" else kind,
        "factor": factor or 1,
    }
    return Settings(entries, model.origin)


def _divisors(model: Settings, weight: Weight | None, features: int) -> NDArray | float:
    if weight is None:
        return 1.0
    if weight.format or weight.shape != (features // 2,) or not np.all(weight.data > 0):
        raise ModelError(
            f"{model.origin}: 'rope_freqs.weight' must be {features // 2} positive floats"
        )
    return weight.data.astype(FLOAT64)
