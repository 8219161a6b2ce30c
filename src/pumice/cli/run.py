"""`pumice run`."""

import os
import zipfile
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from pumice.cli import models
from pumice.cli.images import Fitting, Layout
from pumice.cli.inputs import Feeds, Files, read_inputs, split_name
from pumice.cli.output_files import check_target, replacing
from pumice.cli.terminal import progress, say
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError
from pumice.core.text import printable

_IMAGES = "Images: (pixel * scale - mean) / deviation"
_SHOWN = 5


def _image_option(help: str, metavar: str | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        help=help, metavar=metavar, rich_help_panel=_IMAGES
    )
    return option


def run(
    model: models.Model,
    files: Files = None,
    device: models.DevicesOption = "auto",
    output: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Save the outputs.")
    ] = None,
    precision: models.PrecisionOption = models.Precision.high,
    optimize: models.OptimizeOption = True,
    memory_limit: models.MemoryOption = None,
    scale: Annotated[
        str | None, _image_option("Like --mean. 1/255 for a float input, else 1.", "R,G,B")
    ] = None,
    mean: Annotated[str, _image_option("One number, or one a channel.", "R,G,B")] = "0",
    deviation: Annotated[str, _image_option("One number, or one a channel.", "R,G,B")] = "1",
    layout: Annotated[Layout | None, _image_option("Where the shape leaves it open.")] = None,
    resize: Annotated[str | None, _image_option("Where the shape leaves it open.", "HxW")] = None,
    crop: Annotated[bool, _image_option("Crop to the input's proportions, not stretch.")] = False,
) -> None:
    """Run a model on files, and show or save its outputs."""
    means, deviations = _numbers("--mean", mean), _numbers("--deviation", deviation)
    if 0 in deviations:
        raise InputError("--deviation cannot be 0")
    scales = None if scale is None else _numbers("--scale", scale)
    fitting = Fitting(scales, means, deviations, layout, _size(resize), crop)
    session = models.open_session(model, device, precision, optimize, memory_limit=memory_limit)
    parameters = session._model.inputs
    if output is not None:
        _check_output(output, [Path(model), *(split_name(f, parameters)[1] for f in files or ())])
    feeds = read_inputs(files or (), parameters, fitting)
    place = ", ".join(f"{used.id} ({used.name})" for used in session.devices)
    with progress(f"Compiling and running on {place}"):
        arrays = session.run(None, feeds)
    outputs = {info.name: array for info, array in zip(session.get_outputs(), arrays, strict=True)}
    if output is not None:
        _save(output, outputs)
    say(f"Ran on {place}.")
    for name, array in outputs.items():
        say(f"{name}: {array.dtype}{list(array.shape)}")
        say(f"  {_summary(_widened(array))}")
    if output is not None:
        say(f"Saved {output}.")


def _numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(float(Fraction(part)) for part in text.split(","))
    except (ValueError, ArithmeticError):
        raise InputError(f"{option} takes numbers with commas between them, got {text!r}") from None


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    height, _, width = text.lower().partition("x")
    if not all(part.isdecimal() and 0 < int(part) <= 65535 for part in (height, width)):
        raise InputError(f"--resize takes a height and a width, as in 224x224; got {text!r}")
    return int(height), int(width)


def _widened(array: NDArray) -> NDArray:
    """NumPy's files have no bfloat16."""
    return array.astype(np.float32) if array.dtype == dtypes.BFLOAT16 else array


def _summary(array: NDArray) -> str:
    flat = array.reshape(-1)
    if flat.size <= _SHOWN:
        return f"values: {', '.join(map(str, flat))}" if flat.size else "empty"
    if flat.size in array.shape and array.dtype.kind == "f":  # one vector: probably class scores
        best = np.argsort(-flat, kind="stable")[:_SHOWN]
        nans = f"; {np.isnan(flat).sum()} are NaN" if np.isnan(flat).any() else ""
        return "largest: " + ", ".join(f"[{i}] {flat[i]!s}" for i in best) + nans
    first = ", ".join(map(str, flat[:_SHOWN]))
    return f"first: {first}; from {flat.min()!s} to {flat.max()!s}"


def _check_output(target: Path, sources: list[Path]) -> None:
    check_target("--output", target, ".npz")
    if os.path.exists(target) and any(os.path.exists(s) and s.samefile(target) for s in sources):
        raise InputError(f"--output {str(target)!r} would overwrite the model or an input")


def _save(target: Path, outputs: Feeds) -> None:
    """As `np.savez`, which cannot take every name."""
    with replacing(target) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            with archive.open(f"{printable(name)}.npy", "w", force_zip64=True) as member:
                np.save(member, _widened(array))
