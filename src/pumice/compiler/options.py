"""The choices that a user makes about compiling."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from pumice.core.errors import InputError

Precision: TypeAlias = Literal["exact", "high", "half"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


@dataclass(frozen=True)
class Options:
    precision: Precision = "high"
    optimize: bool = True
    tune: bool = False
    general: bool = False
    """Whether sizes are expected to vary from the first call on."""
    releases_workspace: bool = False
    """Whether a call gives its device memory back. Otherwise that waits for the next call."""
    threads: int | None = None
    """Those of `cpu`. None takes all that the process may use."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"precision must be one of {PRECISIONS}, got {self.precision!r}")
        if self.threads is not None and not (type(self.threads) is int and self.threads > 0):
            raise InputError(f"threads must be a positive int or None, got {self.threads!r}")
