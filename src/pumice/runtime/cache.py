"""The disk cache. It may be missing, damaged or read-only at any time, at the cost of speed."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _path(folder: str, key: bytes) -> Path:
    root = os.environ.get("PUMICE_CACHE_DIR") or platformdirs.user_cache_dir("pumice", False)
    return Path(root, folder, digest(key))


def read(folder: str, key: bytes) -> bytes | None:
    try:
        stored = _path(folder, key).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return data if hashlib.sha256(key + data).digest() == checksum else None


def write(folder: str, key: bytes, data: bytes) -> None:
    path = _path(folder, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(key + data).digest() + data)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
