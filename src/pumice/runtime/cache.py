"""The disk cache. It may be missing, damaged, read-only or shared, at the cost of speed alone.

Its root may hold a user's files too. Ours are the plain files with our suffix, in our folders.
"""

import hashlib
import os
import re
import stat
import time
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import platformdirs

FOLDERS = ("outlines", "plans", "kernels", "pipelines", "tuning", "calibrations")
MOST_BYTES = 1 << 30

_TRIMMED_BYTES = 768 << 20
_BYTES_BETWEEN_TRIMS = 16 << 20  # on average; 16 times as many go by once in nine million
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_HOUR = 3600
_NAME = re.compile(r"[0-9a-f]{64}\.pumice(\.\w+\.draft)?")


class Entry(NamedTuple):
    path: Path
    size: int
    """In bytes, rounded up to whole blocks of the disk."""
    used: float
    """When it was last written or read, to within an hour."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def root() -> Path:
    chosen = os.environ.get("PUMICE_CACHE_DIR") or platformdirs.user_cache_dir("pumice", False)
    return _resolved(Path(os.path.expanduser(chosen)).absolute())


@lru_cache(maxsize=1)
def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


def read(folder: str, key: bytes) -> bytes | None:
    try:
        path = _path(folder, key)
        status = path.lstat()
        stored = path.read_bytes() if stat.S_ISREG(status.st_mode) else b""
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(key, data):
        return None
    if _is_old(status.st_mtime):
        with suppress(OSError):
            os.utime(path)  # many file systems keep no time of access
    return data


def write(folder: str, key: bytes, data: bytes) -> None:
    checksum = _checksum(key, data)
    with suppress(OSError):
        _replace(_path(folder, key), checksum + data)
    # The checksum is a lottery ticket, so processes need share no count of what they wrote.
    if int.from_bytes(checksum) % _BYTES_BETWEEN_TRIMS < _on_disk(len(checksum) + len(data)):
        _trim()


def entries(folder: str) -> list[Entry]:
    """With the drafts, which a process that is killed leaves behind."""
    found = []
    with suppress(OSError), os.scandir(_folder(folder)) as listing:
        for file in listing:
            with suppress(OSError):  # another process has just removed it
                if _NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    status = file.stat(follow_symlinks=False)
                    found.append(Entry(Path(file), _on_disk(status.st_size), status.st_mtime))
    return found


def _trim() -> None:
    """Remove abandoned drafts, and then the least recently used. Tuning results go last."""
    everything = [entry for folder in FOLDERS for entry in entries(folder)]
    excess = sum(entry.size for entry in everything) - _TRIMMED_BYTES
    everything.sort(key=lambda x: (not _is_abandoned(x), x.path.parent.name == "tuning", x.used))
    for entry in everything:
        if excess <= 0 and not _is_abandoned(entry):
            break
        with suppress(OSError):
            entry.path.unlink(missing_ok=True)
            excess -= entry.size


def _replace(path: Path, contents: bytes) -> None:
    """Not by `tempfile.mkstemp`, which on Windows keeps retrying in a read-only folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}.draft")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(contents)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _folder(name: str) -> Path:
    assert name in FOLDERS, "any other would never be trimmed"
    path = root() / name
    try:
        os.readlink(path)  # `is_symlink` misses Windows' junctions
    except (OSError, ValueError):
        return path
    raise NotADirectoryError(f"{path} is a link")


def _path(folder: str, key: bytes) -> Path:
    return _folder(folder) / f"{digest(key)}.pumice"


def _checksum(key: bytes, data: bytes) -> bytes:
    return hashlib.sha256(key + data).digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _is_old(moment: float) -> bool:
    return abs(time.time() - moment) > _HOUR  # a clock may have been set back


def _is_abandoned(entry: Entry) -> bool:
    return entry.path.suffix == ".draft" and _is_old(entry.used)
