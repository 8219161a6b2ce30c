"""A checkpoint from a folder that transformers saved."""

import re
from pathlib import Path

import numpy as np

from pumice.core.errors import MissingFileError, ModelError, UnsupportedError
from pumice.llm.checkpoint import Checkpoint, Weight
from pumice.llm.files import tensors
from pumice.llm.files.folder_config import model_settings, read_config
from pumice.llm.files.folder_names import SPARE, convert
from pumice.llm.files.reading import identify, parse_object, read_text
from pumice.llm.files.safetensors import read_safetensors
from pumice.llm.files.weights import Stack, Weights

TEXTS = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja"),
)
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ROTATION = "hadamard_packing.json"
_SHARD = re.compile(r"[^/\\:\0]+\.safetensors")


def open_folder(folder: Path) -> Checkpoint:
    texts = {name: read_text(folder / name) for name in TEXTS if (folder / name).exists()}
    if "config.json" not in texts:
        files = ", ".join(sorted(path.name for path in folder.glob("*.gguf")))
        advice = f": name one of its GGUF files ({files})" if files else ""
        raise MissingFileError(f"{folder} has no config.json{advice}")
    if (folder / ROTATION).exists():
        raise UnsupportedError(
            f"{folder} has rotated weights ({ROTATION}), which Pumice cannot run"
        )
    origin = str(folder / "config.json")
    model = model_settings(parse_object(texts["config.json"], origin), origin)
    config, shards = read_config(model), shard_names(folder)
    found: dict[str, Weight] = {}
    for shard in shards:
        more = read_safetensors(folder / shard, SPARE.match)
        if repeated := found.keys() & more.keys():
            raise ModelError(f"{folder / shard} repeats the tensor {min(repeated)!r}")
        found |= more
    entries = convert(found, config, str(folder))
    tensors.check(config, {name: entry.shape for name, entry in entries.items()}, str(folder))
    _tie(entries, model.flag("tie_word_embeddings", False), folder)
    identity = identify(folder / name for name in [*texts, *shards])
    return Checkpoint(folder.resolve().name, config, Weights(entries), texts, identity)


def shard_names(folder: Path) -> list[str]:
    if (folder / WHOLE).exists():
        return [WHOLE]
    if not (folder / INDEX).exists():
        raise MissingFileError(
            f"{folder} has no {WHOLE} or {INDEX} (Pumice does not read PyTorch's pickles)"
        )
    places = parse_object(read_text(folder / INDEX), str(folder / INDEX)).get("weight_map")
    if not isinstance(places, dict):
        raise ModelError(f"{folder / INDEX} has no 'weight_map'")
    for name in places.values():
        if not isinstance(name, str) or not _SHARD.fullmatch(name):
            raise ModelError(f"{folder / INDEX} names {name!r}, which is no shard in its folder")
    return sorted({shard for name, shard in places.items() if not SPARE.match(name)})


def _tie(entries: dict[str, Weight | Stack], is_tied: bool, folder: Path) -> None:
    """Some tied models store the matrix twice. A head that differs was trained, and stays."""
    weights = Weights(entries)
    if "output.weight" not in weights:
        if not is_tied:
            raise ModelError(f"{folder} lacks 'lm_head.weight', and its embeddings are not tied")
    elif is_tied:
        head, table = weights["output.weight"].data, weights["token_embd.weight"].data
        if np.array_equal(head[::64], table[::64]):
            del entries["output.weight"]
