"""Collects the `llm` extra, whose libraries are imported by name."""

from contextlib import suppress
from importlib import metadata

from PyInstaller.utils.hooks import copy_metadata

hiddenimports = ["llguidance", "tokenizers"]

with suppress(metadata.PackageNotFoundError):
    datas = copy_metadata("llguidance")  # it reads its own version
