"""What a session was opened from, so that another process can open its like."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pumice.core.caching import cached_property
from pumice.core.errors import ModelError
from pumice.onnx.contents import Checksums, checksums

if TYPE_CHECKING:
    from pumice.onnx.loading.model import Model

Fingerprint: TypeAlias = dict[str, Checksums]
"""Of each file of a model. Weights go by their location, and the model's own file by ""."""


class Origin:
    def __init__(self, source: str | os.PathLike[str] | bytes, model: "Model") -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._source = Path(source).absolute() if is_path else bytes(source)  # type: ignore[arg-type]
        self._checksums, self._files = model.checksums, model.files

    @cached_property
    def contents(self) -> Fingerprint:
        return {"": self._checksums, **self._files.checksums()}

    def read(self) -> bytes | None:
        """The model's own file, if it is still what it was."""
        if isinstance(self._source, bytes):
            return self._source
        with suppress(OSError):
            data = self._source.read_bytes() if self._source.is_file() else b""
            if checksums(data) == self._checksums:
                return data
        return None

    def portable(self) -> bytes | str:
        """The model itself or, if its weights lie beside it, its path."""
        if (data := self.read()) is None:
            raise ModelError(
                f"the session cannot be pickled: {str(self._source)!r} is no longer the file that "
                "it was opened from"
            )
        return str(self._source) if self._files.are_used else data

    def fingerprint(self) -> Fingerprint | None:
        """None where `portable` is the whole model."""
        return self.contents if self._files.are_used else None

    def require(self, pickled: Fingerprint) -> None:
        own = self.fingerprint() or {}
        for location, expected in pickled.items():
            if own.get(location) != expected:
                what = f"the weights' file {location!r} of " if location else ""
                raise ModelError(
                    f"the session cannot be unpickled: {what}{str(self._source)!r} has changed "
                    "since it was opened"
                )
