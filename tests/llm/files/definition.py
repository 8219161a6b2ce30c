"""The docstring of `pumice.llm.files.tensors` in NumPy: what a checkpoint means."""

import numpy as np
from scipy.special import expit, softmax

from pumice.llm.checkpoint import Attention


def silu(x):
    return x * expit(x)


def gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


class Scope:
    def __init__(self, checkpoint, prefix=""):
        self.weights, self.config, self.prefix = checkpoint.weights, checkpoint.config, prefix

    def __contains__(self, name):
        return self.prefix + name in self.weights

    def __getitem__(self, name):
        return self.weights[self.prefix + name].data

    def linear(self, name, x):
        product = x @ self[f"{name}.weight"].T
        return product + self[f"{name}.bias"] if f"{name}.bias" in self else product

    def norm(self, name, x):
        squares = np.mean(x * x, -1, keepdims=True)
        return x / np.sqrt(squares + self.config.epsilon) * self[f"{name}.weight"]


def rotate(x, rotary):
    pairs = np.arange(len(rotary.frequencies))
    a, b = (2 * pairs, 2 * pairs + 1) if rotary.is_interleaved else (pairs, pairs + len(pairs))
    angles = np.arange(len(x))[:, None, None] * np.array(rotary.frequencies)
    turned = (x[..., a] + 1j * x[..., b]) * np.exp(1j * angles) * rotary.magnitude
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def attention(w, layer, h):
    config, length, gate = w.config, len(h), 1
    q, k, v = (w.linear(f"attn_{x}", h).reshape(length, -1, config.head_size) for x in "qkv")
    if config.architecture == "qwen35":
        q, gate = q[:, 0::2], expit(q[:, 1::2])
    if "attn_q_norm.weight" in w:
        q, k = w.norm("attn_q_norm", q), w.norm("attn_k_norm", k)
    shared = np.arange(config.heads) // (config.heads // config.kv_heads)
    q, k, v = rotate(q, layer.rotary), rotate(k, layer.rotary)[:, shared], v[:, shared]
    age = np.arange(length)[:, None] - np.arange(length)
    scores = np.einsum("qhd,khd->hqk", q, k) * config.score_scale
    scores[:, (age < 0) | (age >= (layer.window or length))] = -np.inf
    mixed = np.einsum("hqk,khd->qhd", softmax(scores, -1), v) * gate
    return w.linear("attn_output", mixed.reshape(length, -1))


def delta(w, layer, h):
    length, heads, keys = len(h), np.arange(layer.value_heads), layer.key_heads * layer.key_size
    past = np.pad(w.linear("attn_qkv", h), [(layer.taps - 1, 0), (0, 0)])
    mixed = silu(sum(past[i : i + length] * tap for i, tap in enumerate(w["ssm_conv1d.weight"].T)))
    q, k, v = np.split(mixed, [keys, 2 * keys], 1)
    shared = heads % layer.key_heads if layer.is_tiled else heads * layer.key_heads // len(heads)
    q, k = (x.reshape(length, layer.key_heads, -1)[:, shared] for x in (q, k))
    q, k = (x / np.sqrt(np.sum(x * x, -1, keepdims=True) + 1e-6) for x in (q, k))
    v, beta = v.reshape(length, len(heads), -1), expit(w.linear("ssm_beta", h))
    decay = np.exp(w["ssm_a"] * np.logaddexp(0, w.linear("ssm_alpha", h) + w["ssm_dt.bias"]))
    state, o = np.zeros((len(heads), layer.key_size, layer.value_size)), np.empty_like(v)
    for t in range(length):
        state *= decay[t, :, None, None]
        error = beta[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += np.einsum("hk,hv->hkv", k[t], error)
        o[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(layer.key_size)
    gated = w.norm("ssm_norm", o).reshape(length, -1) * silu(w.linear("attn_gate", h))
    return w.linear("ssm_out", gated)


def feed_forward(w, h):
    experts, activation = w.config.experts, gelu if w.config.architecture == "gemma3" else silu
    if experts is None:
        return w.linear("ffn_down", activation(w.linear("ffn_gate", h)) * w.linear("ffn_up", h))
    shares = softmax(w.linear("ffn_gate_inp", h), -1)
    shares *= shares >= np.sort(shares)[:, [-experts.used]]
    shares /= shares.sum(-1, keepdims=True) if experts.normalizes else 1
    gate, up, down = (w[f"ffn_{name}_exps.weight"].mT for name in ("gate", "up", "down"))
    return np.einsum("te,etd->td", shares, (silu(h @ gate) * (h @ up)) @ down)


def logits(checkpoint, tokens):
    config, outer = checkpoint.config, Scope(checkpoint)
    is_gemma = config.architecture == "gemma3"
    x = outer["token_embd.weight"][tokens].astype(float) * (config.width**0.5 if is_gemma else 1)
    for index, layer in enumerate(config.layers):
        w = Scope(checkpoint, f"blk.{index}.")
        y = (attention if isinstance(layer, Attention) else delta)(w, layer, w.norm("attn_norm", x))
        x = x + (w.norm("post_attention_norm", y) if is_gemma else y)
        before = "post_attention_norm" if config.architecture == "qwen35" else "ffn_norm"
        y = feed_forward(w, w.norm(before, x))
        x = x + (w.norm("post_ffw_norm", y) if is_gemma else y)
    head = "output" if "output.weight" in outer else "token_embd"
    x = outer.linear(head, outer.norm("output_norm", x))
    return config.logit_cap * np.tanh(x / config.logit_cap) if config.logit_cap else x
