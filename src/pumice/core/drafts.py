"""Replaces a file only once its new contents are whole, and clears up after killed writers."""

import os
import platform
import re
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME = re.compile(r"\.pumice-([0-9a-f]{8})-[0-9a-f]{16}\.draft")
_LONGEST_PAUSE = 24 * 3600  # seconds for which a living writer may leave its draft untouched

if sys.platform == "win32":

    def _lock(file: BinaryIO, *, wait: bool) -> None:
        """Windows removes no file that is open, which serves as the lock."""

else:
    import fcntl

    def _lock(file: BinaryIO, *, wait: bool) -> None:
        """It lasts until the file is closed, or its process dies."""
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(platform.node())):08x}"


def _remove_abandoned(folder: Path) -> None:
    """Locks may not reach across machines, and some file systems have none. There, age decides."""
    names: list[str] = []
    with suppress(OSError):  # a folder may be writable and not readable
        names = os.listdir(folder)
    for match in filter(None, map(_NAME.fullmatch, names)):
        draft = folder / match[0]
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _LONGEST_PAUSE:
                draft.unlink()
            elif match[1] == _machine():
                with draft.open("r+b") as file:
                    _lock(file, wait=False)
                    _close_on_windows(file)
                    draft.unlink()


def _close_on_windows(file: BinaryIO) -> None:
    """It neither renames nor removes an open file. Elsewhere, closing would end the lock early."""
    if sys.platform == "win32":
        file.close()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft, which takes the place of `path` if the block ends well. A link stays a link."""
    target = Path(os.path.realpath(path))
    _remove_abandoned(target.parent)
    while True:
        draft = target.parent / f".pumice-{_machine()}-{secrets.token_hex(8)}.draft"
        try:
            with draft.open("xb") as file:
                with suppress(OSError):
                    _lock(file, wait=True)
                if not draft.exists():  # another writer removed it before it was locked
                    continue
                yield file
                file.flush()
                os.fsync(file.fileno())  # a failing GPU can take the whole machine down
                if target.exists():
                    shutil.copymode(target, draft)
                _close_on_windows(file)
                draft.replace(target)
                return
        finally:
            with suppress(OSError):
                draft.unlink()
