"""onnxruntime's functions that concern the whole process."""

from pumice.onnxruntime.routing import settings
from pumice.runtime import discovery


def get_device() -> str:
    return "CPU" if discovery.resolve(settings.device) is discovery.CPU else "GPU"


def set_seed(seed: int, /) -> None:
    """For the random operators of the sessions that are made from now on."""
    settings.seed = int(seed) % 2**64


def set_default_logger_severity(severity: int, /) -> None:
    """Pumice keeps no log, so this reaches only the models left to the real onnxruntime."""
    settings.log_severity = severity


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Pumice keeps no log."""


def disable_telemetry_events() -> None:
    """Pumice sends none, but the real onnxruntime may."""
    if settings.displaced:
        settings.displaced.disable_telemetry_events()


def enable_telemetry_events() -> None:
    """Pumice sends none."""


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Pumice needs none of these libraries, but a model left to the real onnxruntime may."""
    if settings.exclude and (preload := getattr(settings.displaced, "preload_dlls", None)):
        preload(cuda, cudnn, msvc, directory)
