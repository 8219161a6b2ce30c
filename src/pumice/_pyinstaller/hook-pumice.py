"""Collects what PyInstaller cannot see: sources, headers, and modules that are imported by name."""

from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

import pumice

_DECORATORS = {"kernel", "function"}

# Kernels are compiled from their syntax trees, and the disk cache's key is a hash of the sources.
module_collection_mode = "pyz+py"
datas = collect_data_files("pumice")
hiddenimports = [
    *(f"pumice.{name}" for name in pumice._LATE.values()),
    "pumice.onnx.backend",
    "pumice.onnx.custom",
    *collect_submodules("pumice.onnx.operators", on_error="raise"),
]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_ours(module: Any) -> bool:
    return str(module.identifier).partition(".")[0] == "pumice"


def _may_define_kernels(module: Any, graph: Any) -> bool:
    """Only such modules are shipped as source, since a program may want to hide the rest."""
    if (
        _is_ours(module)
        or module.code is None
        or not str(module.filename).endswith((".py", ".pyw"))
    ):
        return False
    imports_us = any(x is not None and _is_ours(x) for x in graph.outgoing(module))
    return imports_us and not _DECORATORS.isdisjoint(_names(module.code))


def _folder(module: Any) -> str:
    """Where the frozen program looks for its source. A script's identifier is its path."""
    if module.identifier == module.filename:
        return "."
    parts = module.identifier.split(".")
    return str(Path(*(parts if Path(module.filename).stem == "__init__" else parts[:-1])))


def hook(api: Any) -> None:
    graph = api.module_graph
    found = [module for module in graph.iter_graph() if _may_define_kernels(module, graph)]
    api.add_datas([(module.filename, _folder(module)) for module in found])
