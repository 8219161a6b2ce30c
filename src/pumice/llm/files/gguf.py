"""A checkpoint from a GGUF file, or from all the parts of one."""

import re
from pathlib import Path

from pumice.core.dtypes import FLOAT32
from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Checkpoint, Config, Weight
from pumice.llm.files import tensors
from pumice.llm.files.gguf_config import model_settings, read_config
from pumice.llm.files.gguf_header import GgufFile
from pumice.llm.files.reading import identify
from pumice.llm.files.settings import Settings
from pumice.llm.files.weights import unfuse

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


def part_names(name: str) -> list[str]:
    """The names of all parts, from that of any one."""
    match = _PART.search(name)
    if match is None or int(match[1]) == 0:
        return [name]
    stem, count = name[: match.start()], match[1]
    return [f"{stem}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]


def open_gguf(path: Path) -> Checkpoint:
    files = [GgufFile(path.with_name(name)) for name in part_names(path.name)]
    _check_parts(files)
    metadata, origin = files[0].metadata, str(files[0].path)
    model = model_settings(metadata, origin)
    weights: dict[str, Weight] = {}
    for file in files:
        more = file.weights()
        if repeated := weights.keys() & more.keys():
            raise ModelError(f"{file.path} repeats the tensor {min(repeated)!r}")
        weights |= more
    config = read_config(model, weights)
    weights = {name: x for name, x in weights.items() if not _is_spare(name, config, model)}
    weights = unfuse(weights, config, origin)
    tensors.check(config, {name: weight.shape for name, weight in weights.items()}, origin)
    return Checkpoint(
        name=_PART.sub("", path.name).removesuffix(".gguf"),
        config=config,
        weights={name: _widened(name, weight, origin) for name, weight in weights.items()},
        vocabulary={key: value for key, value in metadata.items() if key.startswith("tokenizer.")},
        identity=identify(file.path for file in files),
    )


def _check_parts(files: list[GgufFile]) -> None:
    for index, file in enumerate(files):
        split = Settings(file.metadata, str(file.path), "split.")
        number, count = split.count("no", 0, least=0), split.count("count", 1, least=0) or 1
        if (number, count) != (index, len(files)):
            raise ModelError(
                f"{file.path} is part {number + 1} of {count}, "
                f"so its name must end in -{number + 1:05}-of-{count:05}.gguf"
            )


def _is_spare(name: str, config: Config, model: Settings) -> bool:
    """RoPE's divisors are in the config by now, and nothing predicts further tokens."""
    match = _LAYER.match(name)
    if match is None:
        return name == "rope_freqs.weight"
    return len(config.layers) <= int(match[1]) < model.count("block_count")


def _widened(name: str, weight: Weight, origin: str) -> Weight:
    if tensors.is_large(name, weight.shape):
        return weight
    if weight.format:
        raise UnsupportedError(f"{origin}: Pumice needs {name!r} as floats, not {weight.format}")
    return Weight(weight.shape, weight.data.astype(FLOAT32, copy=False))
