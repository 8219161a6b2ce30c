"""The files that commands write. An older one survives a failure."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pumice.core import drafts
from pumice.core.errors import InputError


def check_target(option: str, target: Path, suffix: str) -> None:
    is_other = os.path.exists(target) and not os.path.isfile(target)
    if target.suffix.lower() != suffix or is_other or not os.path.isdir(target.parent):
        raise InputError(
            f"{option} {str(target)!r} must be a {suffix} file in a folder that exists"
        )


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    try:
        with drafts.replacing(target) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {str(target)!r}: {error.strerror}") from None
