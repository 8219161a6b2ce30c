"""The bytes of a model's files, and checksums that tell whether they are still the same."""

import mmap
import os
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.errors import MissingFileError, ModelError
from pumice.runtime import workers

Checksums: TypeAlias = tuple[int, ...]
Span: TypeAlias = tuple[int, int]
"""An offset and a length, in bytes."""

OWN_FILE = "\0"
"""The location of the weights that lie in the model's own file. No other file has this name."""

_PIECE = 4 << 20  # bytes for each checksum, so that threads can share a tensor
_LEAST_MAPPED = 16 << 20  # a map holds its file open, and a model may have a file for each tensor
_TICK = 20_000_000  # nanoseconds, within which two writes may leave a file the same times


def checksums(data: bytes | memoryview) -> Checksums:
    view = memoryview(data)
    return _of_pieces(lambda piece: zlib.crc32(view[piece]), _pieces(0, len(view)))


def _pieces(start: int, stop: int) -> list[slice]:
    return [slice(at, min(at + _PIECE, stop)) for at in range(start, stop, _PIECE)]


def _of_pieces(checksum: Callable[[slice], int], pieces: Sequence[slice]) -> Checksums:
    if sum(piece.stop - piece.start for piece in pieces) <= _PIECE:
        return tuple(map(checksum, pieces))
    pool = ThreadPoolExecutor(thread_name_prefix="pumice-checksum")
    try:
        pending = [workers.start(pool, partial(checksum, piece)) for piece in pieces]
        for future in pending:
            workers.finish(future)
        return tuple(future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)


class WeightFile:
    """A small one is read, and nothing that happens to it afterwards matters. See `MappedFile`."""

    def __init__(self, data: np.ndarray[tuple[int], np.dtype[np.uint8]]) -> None:
        self.data = data
        self.spans: dict[Span, None] = {}
        """Only the bytes that tensors lie in count as its contents."""

    def checksums(self) -> Checksums:
        return _of_pieces(self._checksum, [x for at, n in self.spans for x in _pieces(at, at + n)])

    def _checksum(self, piece: slice) -> int:
        return zlib.crc32(self.data[piece].data)


class MappedFile(WeightFile):
    """Whatever is written over it shows through the map, and reading past a new end would crash."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._descriptor = os.open(path, os.O_RDONLY)  # its name may come to mean another file
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        super().__init__(np.frombuffer(self._map, np.uint8))
        self._stamp: tuple[int, int, int] | None = None
        self._opened: Checksums | None = None

    def checksums(self) -> Checksums:
        """Of what it held when it was first verified."""
        if self._opened is None:
            self.verify()
        return self._opened or ()

    def verify(self) -> None:
        """Its times only say when to look at the bytes again."""
        status = os.fstat(self._descriptor)
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if stamp == self._stamp:
            return
        is_settled = abs(time.time_ns() - status.st_ctime_ns) > _TICK
        is_whole = all(at + length <= status.st_size for at, length in self.spans)
        now = super().checksums() if is_whole else None
        if now is None or self._opened not in (None, now):
            raise ModelError(f"{str(self._path)!r} has changed: load the model again")
        self._opened, self._stamp = now, stamp if is_settled else None

    def _checksum(self, piece: slice) -> int:
        checksum = super()._checksum(piece)
        if hasattr(mmap, "MADV_DONTNEED"):  # or the whole file would count as the process's memory
            start = piece.start - piece.start % mmap.PAGESIZE
            self._map.madvise(mmap.MADV_DONTNEED, start, piece.stop - start)
        return checksum


class MissingWeightsError(MissingFileError):
    location = ""
    """Relative to the model's folder."""


class WeightFiles:
    """The files beside a model, and its own."""

    def __init__(self, folder: Path | None, own: memoryview) -> None:
        self._folder, self._own = folder, WeightFile(np.frombuffer(own.toreadonly(), np.uint8))
        self._files: dict[str, WeightFile] = {}
        self._mapped: dict[str, MappedFile] = {}

    @property
    def are_used(self) -> bool:
        return bool(self._files)

    def checksums(self) -> dict[str, Checksums]:
        return {location: file.checksums() for location, file in self._files.items()}

    def verify(self) -> None:
        """Raise unless the mapped files hold what they did at the first call of this."""
        for file in self._mapped.values():
            file.verify()

    def verifier(self, location: str) -> Callable[[], None] | None:
        """Like `verify`, for one file."""
        file = self._mapped.get(location)
        return file.verify if file else None

    def spans(self) -> dict[str, list[Span]]:
        """All that has been read from each file."""
        return {location: list(file.spans) for location, file in self._files.items()}

    def find(self, array: NDArray) -> tuple[str, int] | None:
        """The file and the offset of an array that is a view of one."""
        for location, file in (*self._files.items(), (OWN_FILE, self._own)):
            if np.may_share_memory(array, file.data):
                return location, array.ctypes.data - file.data.ctypes.data
        return None

    def open(self, location: str) -> WeightFile:
        if location == OWN_FILE:
            return self._own
        if location not in self._files:
            path = _locate(location, self._folder)
            if path.stat().st_size < _LEAST_MAPPED:
                self._files[location] = WeightFile(np.fromfile(path, np.uint8))
            else:
                self._files[location] = self._mapped[location] = MappedFile(path)
        return self._files[location]

    def read(self, location: str, offset: int, length: int) -> NDArray:
        file = self.open(location)
        if offset < 0 or offset + length > file.data.size:
            raise ValueError(
                f"{location!r} is too short: an unfinished download, or a Git LFS pointer"
            )
        file.spans[offset, length] = None
        return file.data[offset : offset + length]


def _locate(location: str, folder: Path | None) -> Path:
    if folder is None:
        raise ModelError(
            f"the weights are in another file, {location!r}: load the model by its path"
        )
    # The name is judged, not where it leads: a hub's cache links each file to a store elsewhere.
    relative = Path(os.path.normpath(location))
    if relative.anchor or ".." in relative.parts:
        raise ModelError(f"the weights' file {location!r} lies outside the model's folder")
    path = folder / relative
    if not os.path.isfile(path):
        error = MissingWeightsError(f"the model's weights are in {str(path)!r}, which is missing")
        error.location = relative.as_posix()
        raise error
    return path
