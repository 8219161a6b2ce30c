"""The vocabulary in a GGUF file's `tokenizer.*` entries."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.text.vocabulary import ENDINGS, SPACE, Added, Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unknown": "unk",
    "padding": "pad",
}

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANK = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _bytes(splits: bool) -> dict[str, Any]:
    """If it `splits`, it does so by GPT-2's pattern."""
    return {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": splits,
    }


def _words(*choices: str) -> list[dict[str, Any]]:
    pattern = {"Regex": "|".join([*choices, _BLANK])}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        _bytes(False),
    ]


_LLAMA3 = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SIGNS + r"[\r\n]*")
_QWEN2 = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SIGNS + r"[\r\n]*")
_QWEN35 = _words(
    _CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_TEKKEN = _words(
    f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SIGNS + r"[\r\n/]*"
)
_SMOLLM = [{"type": "Digits", "individual_digits": True}, _bytes(True)]

# These come from tiktoken, where a word that is a token skips the merges. They also want a BOS.
_TIKTOKEN = {
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe", "falcon3"], _LLAMA3),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
}
_PRE_TOKENIZERS = {
    **_TIKTOKEN,
    **dict.fromkeys(["smaug-bpe", "dbrx"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _SMOLLM),
    "qwen35": _QWEN35,
    "gpt-2": [_bytes(True)],
}


def read_gguf(metadata: Mapping[str, Any]) -> Vocabulary:
    entries = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    kind = entries["model"]
    if kind not in ("llama", "gpt2"):
        raise UnsupportedError(f"the tokenizer {kind!r} is not supported, only 'llama' and 'gpt2'")
    pieces = list(entries["tokens"])
    ids = dict(zip(pieces, range(len(pieces)), strict=True))
    types = np.array(entries.get("token_type", [_NORMAL] * len(pieces)))
    if types.shape != (len(pieces),):
        raise ModelError(f"the tokenizer has {len(pieces)} tokens, but {types.size} types")

    if kind == "llama":
        entries = {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True} | entries
        pipeline = _sentencepiece(pieces, ids, types == _NORMAL, entries["scores"])
    else:
        name = entries.get("pre", "default")
        entries = {"add_bos_token": name in _TIKTOKEN} | entries
        pipeline = _byte_level(ids, entries["merges"], name)

    special = {
        role: int(entries[f"{key}_token_id"])
        for key, role in _ROLES.items()
        if 0 <= entries.get(f"{key}_token_id", -1) < len(pieces)
    }
    ends = {special[role] for role in ("eos", "eot", "eom") if role in special}
    ends |= {ids[text] for text in ENDINGS if text in ids}
    # Some converters have given these the type of ordinary tokens.
    types[[*ends, *(ids[text] for text in ["<start_of_turn>"] if text in ids)]] = _CONTROL
    added = {
        pieces[token]: Added(token, is_control=bool(types[token] != _USER_DEFINED))
        for token in np.flatnonzero((types != _NORMAL) & (types != _BYTE)).tolist()
    }
    has_prefix = kind == "llama" and entries.get("add_space_prefix", True)
    return Vocabulary(
        pieces,
        added,
        pipeline,
        is_byte_level=kind == "gpt2",
        # Mistral's templates write the space after [INST] themselves, and Llama 2's do not.
        prefixes=("always", "if missing") if has_prefix else ("never", "never"),
        named={f"{role}_token": pieces[token] for role, token in special.items()},
        begin=special.get("bos") if entries["add_bos_token"] else None,
        ends=frozenset(ends),
    )


def _byte_level(ids: dict[str, int], merges: list[str], name: str) -> dict[str, Any]:
    if name not in _PRE_TOKENIZERS:
        known = ", ".join(sorted(_PRE_TOKENIZERS))
        raise UnsupportedError(f"the pre-tokenizer {name!r} is not supported, only {known}")
    return {
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "ignore_merges": name in _TIKTOKEN,
        },
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[name]},
    }


def _sentencepiece(
    pieces: list[str], ids: dict[str, int], is_normal: Any, scores: Any
) -> dict[str, Any]:
    """SentencePiece joins the pair whose result scores best, so each cut of a piece is a merge."""
    # Of equal scores it takes the leftmost, which in a run of spaces is the longest.
    lengths = np.fromiter(map(len, pieces), np.int64)
    order = np.lexsort((-lengths, -np.asarray(scores)))
    ranked = [pieces[token] for token in order[is_normal[order]].tolist()]
    merges = [
        f"{left} {right}"
        for piece in ranked
        if " " not in piece  # the normalizer leaves none to match
        for cut in range(len(piece) - 1, 0, -1)
        if (right := piece[cut:]) in ids and (left := piece[:cut]) in ids
    ]
    unknown = "<unk>" if "<unk>" in ids else None
    return {
        "model": {
            "type": "BPE",
            "vocab": ids,
            "merges": merges,
            "byte_fallback": True,
            "unk_token": unknown,
        },
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
    }
