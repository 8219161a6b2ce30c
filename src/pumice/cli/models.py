"""The arguments that name a model and say how to run it."""

import posixpath
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pumice.cli.terminal import progress
from pumice.core.errors import InputError, MissingFileError, UnsupportedError

if TYPE_CHECKING:
    from pumice.onnx import InferenceSession

_HUB = "hf:"


class Precision(StrEnum):
    exact = "exact"
    high = "high"
    half = "half"


Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf:owner/repo/file.onnx.")
]
DeviceOption = Annotated[str, typer.Option(help='"auto", or an id from `pumice devices`.')]
DevicesOption = Annotated[
    str,
    typer.Option(help='"auto", an id from `pumice devices`, or several ids with commas between.'),
]
MemoryOption = Annotated[
    int | None, typer.Option(help="The most memory to use on each device, in bytes.")
]
PrecisionOption = Annotated[Precision, typer.Option(help="Of float32 matmuls.")]
OptimizeOption = Annotated[bool, typer.Option(help="Fuse nodes into kernels.")]


def open_session(
    model: str,
    device: str,
    precision: Precision,
    optimize: bool,
    tune: bool = False,
    memory_limit: int | None = None,
) -> "InferenceSession":
    from pumice.onnx import InferenceSession
    from pumice.onnx.contents import MissingWeightsError

    path = _download(model) if model.startswith(_HUB) else Path(model)
    fetched = {model}
    while True:
        try:
            with progress(f"Loading {path.name}"):
                session = InferenceSession(
                    path,
                    device=device.split(","),
                    memory_limit=memory_limit,
                    precision=precision.value,
                    optimize=optimize,
                    tune=tune,
                )
            break
        except MissingWeightsError as missing:
            weights = posixpath.join(posixpath.dirname(model), missing.location)
            if not model.startswith(_HUB) or weights in fetched:
                raise
            fetched.add(weights)
            _download(weights)
    for port in (*session._model.inputs, *session._model.outputs):
        if not port.is_tensor:
            raise UnsupportedError(f"{port.name!r} is not a tensor: run this model from Python")
    return session


def _download(name: str) -> Path:
    parts = name.removeprefix(_HUB).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{name!r} must have the form hf:owner/repo/file.onnx")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UnsupportedError("hf: models need `pip install huggingface_hub`") from None
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # the hub's client raises those of several libraries
        reason = " ".join(str(error).split())
        raise MissingFileError(f"cannot download {name!r}: {reason}") from None
