"""Tensors that a file stores joined, or in pieces."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pumice.core.errors import ModelError
from pumice.llm.checkpoint import Config, Weight
from pumice.llm.files import tensors

_FUSED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""What converters may join, output after output."""


@dataclass(frozen=True)
class Stack:
    """One matrix of each expert."""

    pieces: tuple[Weight, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.pieces), *self.pieces[0].shape)


class Weights(Mapping[str, Weight]):
    """Stacks are copies, and those of a large mixture do not all fit in memory at once."""

    def __init__(self, entries: Mapping[str, Weight | Stack]) -> None:
        self._entries = entries

    def __getitem__(self, name: str) -> Weight:
        entry = self._entries[name]
        if isinstance(entry, Weight):
            return entry
        return Weight(entry.shape, np.stack([piece.data for piece in entry.pieces]))

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def unfuse(weights: Mapping[str, Weight], config: Config, origin: str) -> dict[str, Weight]:
    known = tensors.required(config) | tensors.optional(config)
    result = dict(weights)
    for name, weight in weights.items():
        kind = name.split(".")[-2] if "." in name else ""
        parts = [name.replace(kind, part) for part in _FUSED.get(kind, ())]
        if parts and all(part in known and part not in weights for part in parts):
            del result[name]
            shapes = [known[part] for part in parts]
            result.update(zip(parts, _split(weight, shapes, f"{origin}: {name!r}"), strict=True))
    return result


def _split(weight: Weight, shapes: list[tuple[int, ...]], label: str) -> list[Weight]:
    """Views, except of experts, whose halves alternate."""
    axis = max(len(shapes[0]) - 2, 0)
    rows = [shape[axis] for shape in shapes]
    outer = (*shapes[0][:axis], sum(rows))
    whole = (*outer, *shapes[0][axis + 1 :])
    if weight.shape != whole:
        raise ModelError(f"{label} must be {list(whole)}, got {list(weight.shape)}")
    pieces = np.split(weight.data.reshape(*outer, -1), np.cumsum(rows[:-1]), axis)
    return [
        Weight(shape, piece.reshape(-1 if weight.format else shape), weight.format)
        for shape, piece in zip(shapes, pieces, strict=True)
    ]
