"""Puts the drop-in where `import onnxruntime` finds it."""

import importlib
import importlib.metadata
import os
import pkgutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import ModuleType
from typing import Any

from pumice.compiler.options import Options, Precision
from pumice.core.errors import InputError, UnsupportedError
from pumice.onnxruntime import routing
from pumice.onnxruntime.routing import settings
from pumice.runtime import discovery

_IN_CAPI = ("_pybind_state", "onnxruntime_inference_collection", "onnxruntime_pybind11_state")
_PROBE = "from pumice.runtime.discovery import best_gpu; raise SystemExit(best_gpu() is None)"

_displaced: dict[str, ModuleType] = {}


def install(
    *, device: str = "auto", precision: Precision = "high", exclude: Iterable[str] = ()
) -> None:
    """Make `import onnxruntime` give `pumice.onnxruntime`, from now on.

    Sessions get `device` and `precision`. Models whose file name matches a glob in `exclude` are
    left to the real onnxruntime. So is everything, where there is no GPU and no device is named.
    """
    Options(precision)
    real, patterns = routing.real(), checked_patterns(exclude)
    settings.device, settings.precision, settings.exclude = device, precision, patterns
    if settings.is_installed:
        return
    if real and not routing.is_named(device) and not _has_gpu():
        routing.say_no_gpu()
        return

    package: Any = sys.modules[__package__]
    modules = {"onnxruntime": package, "onnxruntime.capi": package.capi}
    modules |= {f"onnxruntime.capi.{name}": getattr(package.capi, name) for name in _IN_CAPI}
    if real:
        _displaced.update(
            (modules[name].__name__, sys.modules[name]) for name in modules if name in sys.modules
        )
        package.__version__ = real.__version__
        package.__path__ += real.__path__  # for its tools, such as onnxruntime.quantization
        package.capi.__path__ += real.capi.__path__
    else:
        sys.meta_path.append(_Metadata())
    sys.modules.update(modules)
    settings.displaced, settings.is_installed = real, True


def install_while_importing(**arguments: Any) -> None:
    """Another thread that imports onnxruntime meanwhile is handed the real module, as it loads.

    So that module takes the drop-in's names, and a copy keeps its own.
    """
    install(**arguments)
    if real := settings.displaced:
        package, settings.displaced = sys.modules[__package__], ModuleType(real.__name__)
        vars(settings.displaced).update(vars(real))
        vars(real).update((name, getattr(package, name)) for name in package.__all__)


def checked_patterns(exclude: Iterable[str]) -> tuple[str, ...]:
    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    for pattern in patterns:
        if not isinstance(pattern, str) or not PurePath(pattern).parts:
            raise InputError(f"models are excluded by globs such as 'vad*.onnx', got {pattern!r}")
    if patterns and not routing.real():
        raise UnsupportedError("excluded models need the real onnxruntime, which is not installed")
    return patterns


def _has_gpu() -> bool:
    """Asked in another process where workers are often forked: after asking, they get no GPU."""
    if sys.platform != "linux" or not sys.executable or hasattr(sys, "frozen"):
        return discovery.best_gpu() is not None
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    command = [sys.executable, "-P", "-c", _PROBE]
    return not subprocess.run(command, env=environment, capture_output=True).returncode


def borrowed(module: str, name: str) -> Any:
    """What one of the drop-in's modules lacks comes from the module that it displaced."""
    if module in _displaced and not name.startswith("__"):
        real = _displaced[module]
        if hasattr(real, name):
            return getattr(real, name)
        if any(found.name == name for found in pkgutil.iter_modules(getattr(real, "__path__", []))):
            return importlib.import_module(f"{real.__name__}.{name}")
    raise AttributeError(f"{module}, the drop-in for onnxruntime, has no attribute {name!r}")


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        version = sys.modules[__package__].__version__
        text = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {version}\n"
        return text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return PurePath(__file__).parents[1] / path


class _Metadata(importlib.metadata.DistributionFinder):
    """Packages ask `importlib.metadata` whether onnxruntime is there, before they import it."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if context and context.name == "onnxruntime":
            yield _Distribution()
