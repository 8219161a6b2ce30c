"""Files as memory maps and as texts."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from pumice.core.errors import FileError, MissingFileError, ModelError


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except FileNotFoundError:
        raise MissingFileError(f"{path} does not exist") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None


def map_file(path: Path) -> mmap.mmap:
    """A read-only map, which lasts as long as any view of it."""
    with _opened(path) as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise ModelError(f"{path} is empty")
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if data[:64].startswith(b"version ") and b"git-lfs" in data[:64]:
        raise ModelError(f"{path} is only a Git LFS pointer: fetch the file with `git lfs pull`")
    return data


def read_text(path: Path) -> str:
    """The text is the same whichever system's editor saved the file."""
    with _opened(path) as file:
        try:
            return file.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text: {error.reason}") from None


def parse_object(text: str | bytes, origin: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{origin} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ModelError(f"{origin} must be a JSON object")
    return parsed


def identify(paths: Iterable[Path]) -> str:
    """A digest of places, sizes and times, since one of the contents would take seconds."""
    states = ((path.resolve(), path.stat()) for path in paths)
    facts = [
        (str(path), state.st_size, state.st_mtime_ns, state.st_ctime_ns) for path, state in states
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
