"""Opens an ONNX file: from its outline if that is on disk, or else by parsing it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pumice.core.errors import InputError, MissingFileError, ModelError, OutOfMemoryError
from pumice.core.text import printable
from pumice.graph.value import Value
from pumice.onnx.contents import WeightFiles, checksums
from pumice.onnx.loading import outlines
from pumice.onnx.loading.model import Model

if TYPE_CHECKING:
    from pumice.onnx.loading.graphs import OnnxGraph

_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights in other files


def load(source: str | os.PathLike[str] | bytes) -> Model:
    if isinstance(source, bytes | bytearray | memoryview):
        name, folder, data = "the model", None, memoryview(bytes(source))
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        name, folder, data = printable(str(path)), path.parent, _read(path)
    else:
        raise InputError(f"a model is a path or bytes, got {type(source).__name__}")
    with _needing_memory(name):
        sums = checksums(data)
        if stored := outlines.restore(sums, files := WeightFiles(folder, data)):
            outline, weights = stored
            return Model(outline, weights, partial(_graph, name, data, files, weights), files, sums)
        from pumice.onnx.loading import parsing  # with `onnx`, and all operators

        proto, files = parsing.parse(name, data), WeightFiles(folder, data)
        return Model(*parsing.read(name, proto, files), files, sums)


def _graph(name: str, data: memoryview, files: WeightFiles, weights: Sequence[Value]) -> OnnxGraph:
    """From the bytes that were read at the start, whatever has become of the file."""
    from pumice.onnx.loading import parsing

    files.verify()
    with _needing_memory(name):
        return parsing.read(name, parsing.parse(name, data), files, weights)[-1]


@contextmanager
def _needing_memory(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"{name} does not fit in memory: {error}") from None


def _read(path: Path) -> memoryview:
    try:
        if not path.is_file():
            return memoryview(path.read_bytes())  # a pipe
        if path.stat().st_size < _LARGEST_FILE:
            return np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, which fill sooner
    except FileNotFoundError:
        raise MissingFileError(f"the model file {str(path)!r} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read the model {str(path)!r}: {reason}") from None
    raise ModelError(f"{str(path)!r} is not an ONNX file: those are under 2 GiB")
