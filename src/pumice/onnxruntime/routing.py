"""Decides who runs a model: Pumice, or the real onnxruntime."""

import importlib
import os
import shlex
import sys
import threading
import warnings
from dataclasses import dataclass
from pathlib import PurePath
from types import ModuleType

from pumice.compiler import Precision
from pumice.core.errors import NoGpuWarning
from pumice.runtime import discovery


@dataclass
class Settings:
    device: str = "auto"
    precision: Precision = "high"
    exclude: tuple[str, ...] = ()
    seed: int | None = None
    log_severity: int | None = None
    is_installed: bool = False
    displaced: ModuleType | None = None
    """The real onnxruntime, once `import onnxruntime` gives the stand-in."""


settings = Settings()
_first_notice = threading.Lock()


def real() -> ModuleType | None:
    """The real onnxruntime, unless it is missing or broken."""
    if not settings.is_installed:
        try:
            module = importlib.import_module("onnxruntime")
        except ImportError:
            return None
        # Under `pumice exec`, that import installs the stand-in. An empty folder imports too.
        if module is not sys.modules[__package__] and hasattr(module, "InferenceSession"):
            return module
    return settings.displaced


def is_named(device: str) -> bool:
    return device != "auto" or os.environ.get("PUMICE_DEVICE", "").strip() not in ("", "auto")


def say_no_gpu() -> None:
    if _first_notice.acquire(blocking=False):
        warnings.warn(
            "Pumice found no GPU, and leaves the work to onnxruntime. `pumice devices` says why; "
            "PUMICE_DEVICE=cpu uses Pumice all the same.",
            NoGpuWarning,
            stacklevel=3,
        )


def real_for(path: str | None) -> ModuleType | None:
    """The real onnxruntime, if it is to run this model. One given as bytes has no path."""
    if any(PurePath(path or "bytes").match(pattern) for pattern in settings.exclude):
        return real()
    if is_named(settings.device) or discovery.best_gpu():
        return None
    if module := real():
        say_no_gpu()
    return module


def way_out(path: str | None) -> str:
    name = PurePath(path).name if path else "bytes"
    return (
        "To leave this model to the real onnxruntime, install that, and use "
        f"`pumice exec --exclude {shlex.quote(name)}` or "
        f"`pumice.onnxruntime.install(exclude=[{name!r}])`."
    )
