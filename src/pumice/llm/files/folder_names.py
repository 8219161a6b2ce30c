"""transformers' tensors under GGUF's names and conventions."""

import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from pumice.core.dtypes import FLOAT32
from pumice.core.errors import ModelError
from pumice.llm.checkpoint import Config, Weight
from pumice.llm.files import tensors
from pumice.llm.files.weights import Stack, unfuse

SPARE = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|mtp)\.|.*\.inv_freq$"
)
"""Vision towers, heads that predict further tokens, and stored RoPE frequencies."""

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_LAYER = re.compile(r"layers\.(\d+)\.(.+?)(\.weight|\.bias)?")
_EXPERT = re.compile(r"(blk\.\d+)\.mlp\.experts\.(\d{1,9})\.(gate|up|down)_proj\.weight")
_OUTER = {
    "embed_tokens.weight": "token_embd.weight",
    "norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_INNER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_ZERO_CENTERED = ("gemma3", "qwen35")
"""These store each norm's weight less 1. They also keep the name `post_attention_norm`."""


def convert(found: Mapping[str, Weight], config: Config, origin: str) -> dict[str, Weight | Stack]:
    """What has no name in GGUF keeps its own, for the error that it will get."""
    weights: dict[str, Weight] = {}
    experts: dict[str, dict[int, Weight]] = defaultdict(dict)
    for theirs, weight in found.items():
        name = _renamed(theirs, config.architecture)
        if match := _EXPERT.fullmatch(name):
            experts[f"{match[1]}.ffn_{match[3]}_exps.weight"][int(match[2])] = weight
        elif name in weights:
            raise ModelError(f"{origin} has two tensors that stand for {name!r}")
        else:
            weights[name] = _converted(name, weight, config.architecture)
    stacks = {name: _stack(pieces, f"{origin}: {name!r}") for name, pieces in experts.items()}
    return {**unfuse(weights, config, origin), **stacks}


def _renamed(theirs: str, architecture: str) -> str:
    name = _PREFIX.sub("", theirs)
    match = _LAYER.fullmatch(name)
    if match is None:
        return _OUTER.get(name, theirs)
    inner = _INNER.get(match[2], match[2])
    if inner == "post_attention_norm" and architecture not in _ZERO_CENTERED:
        inner = "ffn_norm"
    suffix = "" if inner.endswith(".weight") else match[3] or ""
    return f"blk.{match[1]}.{inner}{suffix}"


def _converted(name: str, weight: Weight, architecture: str) -> Weight:
    if tensors.is_large(name, weight.shape):
        return weight
    data = weight.data.astype(FLOAT32, copy=False)
    if name.endswith("ssm_a"):
        data = -np.exp(data)
    elif name.endswith("ssm_conv1d.weight") and data.shape[1:2] == (1,):
        data = data[:, 0]
    elif name.endswith("norm.weight") and "ssm" not in name and architecture in _ZERO_CENTERED:
        data = data + 1
    return Weight(data.shape, data)


def _stack(pieces: dict[int, Weight], label: str) -> Stack:
    if absent := set(range(len(pieces))) - pieces.keys():
        raise ModelError(f"{label} lacks expert {min(absent)}")
    if len({(piece.shape, piece.data.dtype) for piece in pieces.values()}) > 1:
        raise ModelError(f"{label} has experts of different shapes or types")
    return Stack(tuple(pieces[index] for index in range(len(pieces))))
