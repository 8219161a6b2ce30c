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

from pumice.compiler.options import Precision
from pumice.core.errors import NoGpuWarning
from pumice.onnxruntime import errors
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
    """The real onnxruntime, once `import onnxruntime` gives the drop-in."""


settings = Settings()
_first_notice = threading.Lock()


def real() -> ModuleType | None:
    """The real onnxruntime, unless it is missing or broken."""
    if not settings.is_installed:
        try:
            module = importlib.import_module("onnxruntime")
        except ImportError:
            return None
        # Under `pumice exec`, that import installs the drop-in. An empty folder imports too.
        if module is not sys.modules[__package__] and hasattr(module, "InferenceSession"):
            return module
    return settings.displaced


def is_named(device: str) -> bool:
    return device != "auto" or os.environ.get("PUMICE_DEVICE", "").strip() not in ("", "auto")


def device_for(device_id: int | str | None) -> str:
    """Pumice's name for the card that a program means. A device that the user named wins."""
    if device_id is None or (default := discovery.resolve(settings.device)) is discovery.CPU:
        return settings.device
    if not str(device_id).strip().isdecimal():
        raise errors.InvalidArgument(f"device_id must be a number from 0, got {device_id!r}")
    number, cards = int(device_id), [gpu.id for gpu in discovery.gpus_beside(default)]
    if is_named(settings.device):
        # Many programs pass 0 whatever the user wants.
        if number and cards[number : number + 1] != [default.id]:
            warnings.warn(
                f"device_id {number} is overruled, since Pumice was told to use {default.id}. "
                "Name no device, and device_id picks the card.",
                stacklevel=3,
            )
        return settings.device
    if number >= len(cards):
        raise errors.InvalidArgument(
            f"device_id is {number}, but counts from 0 over {', '.join(cards)}. "
            "PUMICE_DEVICE overrules it."
        )
    return settings.device if cards[number] == default.id else cards[number]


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
