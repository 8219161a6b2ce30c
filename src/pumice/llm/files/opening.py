"""The way in, for every kind of model file."""

import os
from dataclasses import replace
from pathlib import Path

from pumice.llm.checkpoint import Checkpoint
from pumice.llm.files.folder import open_folder
from pumice.llm.files.gguf import open_gguf
from pumice.llm.files.hub import download
from pumice.llm.files.quantizing import check_format, quantized


def open_checkpoint(source: str | os.PathLike[str], quantize: str | None = None) -> Checkpoint:
    """Opens a GGUF file, a transformers folder, or `hf:owner/name[@revision][/file]`.

    `quantize` names a block format in which to pack the matrices of a float model.
    """
    if quantize is not None:
        check_format(quantize)
    is_remote = isinstance(source, str) and source.startswith("hf:")
    path, name = download(str(source)) if is_remote else (Path(source).expanduser(), "")
    checkpoint = open_folder(path) if path.is_dir() else open_gguf(path)
    checkpoint = replace(checkpoint, name=name or checkpoint.name)
    return checkpoint if quantize is None else quantized(checkpoint, quantize)
