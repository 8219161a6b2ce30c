"""What a session was opened from, so that another process can open its like."""

import os
from pathlib import Path

from pumice.core.errors import ModelError


class Origin:
    def __init__(self, model: str | os.PathLike[str] | bytes) -> None:
        is_path = isinstance(model, str | os.PathLike)
        self._source = Path(model).absolute() if is_path else bytes(model)  # type: ignore[arg-type]
        self._stamp = self._current_stamp()

    def _current_stamp(self) -> tuple[int, int] | None:
        if isinstance(self._source, bytes) or not self._source.is_file():
            return None
        status = self._source.stat()
        return status.st_size, status.st_mtime_ns

    def portable(self, has_weight_files: bool) -> bytes | str:
        """The model itself or, if its weights lie beside it, its path."""
        if isinstance(self._source, bytes):
            return self._source
        if self._stamp is None or self._current_stamp() != self._stamp:
            raise ModelError(
                f"the session cannot be pickled: {str(self._source)!r} is no longer the file that "
                "it was opened from"
            )
        return str(self._source) if has_weight_files else self._source.read_bytes()
