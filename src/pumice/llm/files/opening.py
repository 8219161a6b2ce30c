"""The way in, for every kind of model file."""

import os
from dataclasses import replace
from pathlib import Path

from pumice.llm.checkpoint import Checkpoint
from pumice.llm.files.folder import open_folder
from pumice.llm.files.gguf import open_gguf
from pumice.llm.files.hub import download


def open_checkpoint(source: str | os.PathLike[str], quantize: str | None = None) -> Checkpoint:
    """Opens a GGUF file, a transformers folder, or `hf:owner/name[@revision][/file]`.

    `quantize` names a block format in which to pack the matrices of a float model.
    """
    is_remote = isinstance(source, str) and source.startswith("hf:")
    path, name = download(str(source)) if is_remote else (Path(source).expanduser(), "")
    checkpoint = open_folder(path) if path.is_dir() else open_gguf(path)
    return replace(checkpoint, name=name or checkpoint.name)
