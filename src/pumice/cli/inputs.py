"""Turns the command line's files and sizes into a model's inputs."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.lib.format import MAGIC_PREFIX

from pumice.cli.images import Fitting, read_image
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, MissingFileError
from pumice.execution import Parameter

Feeds = dict[str, NDArray]

Files = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]FILE...",
        help="A .npy file or an image for one input, or a .npz file that names its arrays.",
    ),
]
SizeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--size",
        metavar="NAME=N",
        help="A named size, for inputs that no file gives. Others are 1 in front, or else 128.",
    ),
]
_USUAL_SIZE = 128


def split_name(argument: str, parameters: Sequence[Parameter]) -> tuple[str | None, Path]:
    """Both a name and a path may hold "=", so the model's names and the disk decide."""
    for parameter in sorted(parameters, key=lambda parameter: -len(parameter.name)):
        if argument.startswith(f"{parameter.name}=") and not os.path.exists(argument):
            return parameter.name, Path(os.path.expanduser(argument[len(parameter.name) + 1 :]))
    name, _, rest = argument.partition("=")
    if rest and not os.path.exists(argument) and os.path.exists(rest):
        known = ", ".join(repr(parameter.name) for parameter in parameters)
        raise InputError(f"the model has no input {name!r}; it has {known}")
    return None, Path(argument)


def read_inputs(
    arguments: Sequence[str], parameters: Sequence[Parameter], fitting: Fitting
) -> Feeds:
    """Files without a name go, in order, to the inputs that nothing names."""
    by_name, feeds = {parameter.name: parameter for parameter in parameters}, dict[str, NDArray]()
    unnamed, images = list[NDArray | Path](), list[Path]()

    def give(name: str, data: NDArray | Path) -> None:
        if name in feeds:
            raise InputError(f"input {name!r} is given twice")
        if isinstance(data, Path):
            images.append(data)
            data = read_image(data, by_name[name], fitting)
        elif name in by_name:
            data = _converted(data, by_name[name])
        feeds[name] = data

    for name, path in (split_name(argument, parameters) for argument in arguments):
        if not os.path.exists(path):
            raise MissingFileError(f"the input file {str(path)!r} does not exist")
        data = _read_arrays(path) if path.suffix.lower() in (".npy", ".npz") else path
        if not isinstance(data, dict):
            items = [(name, data)]
        elif name is None:  # `np.savez` calls an array that has no name arr_0, arr_1 and so on
            items = [(None if _is_nameless(key, by_name) else key, x) for key, x in data.items()]
        elif name in data or len(data) == 1:
            items = [(name, data.get(name, *list(data.values())[:1]))]
        else:
            raise InputError(f"{str(path)!r} has no array {name!r}; it has {list(data)}")
        for key, item in items:
            if key is None:
                unnamed.append(item)
            else:
                give(key, item)
    free = [name for name in by_name if name not in feeds]
    if len(unnamed) > len(free):
        raise InputError(f"too many inputs were given: the model takes {list(by_name)}")
    for key, item in zip(free, unnamed, strict=False):
        give(key, item)
    if not images and fitting != Fitting():
        warnings.warn("no input is an image, so the options for those do nothing", stacklevel=1)
    return feeds


def _converted(array: NDArray, parameter: Parameter) -> NDArray:
    """To another width. Integers stay so: as pixels for a float input, they may need a scale."""
    dtype, kind = parameter.dtype, array.dtype.kind
    is_float = kind == "f" and dtypes.is_float(dtype)
    if array.dtype == dtype or not (is_float or (kind in "iu" and dtype.kind in "iu")):
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    lost = np.isfinite(array) & ~np.isfinite(converted) if is_float else array != converted
    if lost.any():
        raise InputError(f"input {parameter.name!r} is {dtype}, which cannot hold {array[lost][0]}")
    return converted


def _is_nameless(key: str, inputs: dict[str, Parameter]) -> bool:
    return key not in inputs and key.removeprefix("arr_").isdigit() and key.startswith("arr_")


def _read_arrays(path: Path) -> NDArray | Feeds:
    try:
        with path.open("rb") as file:
            stored = np.load(file)
            if isinstance(stored, np.ndarray):
                if (rest := file.read(len(MAGIC_PREFIX))) == MAGIC_PREFIX:
                    message = f"{str(path)!r} has several arrays, and the first is used"
                    warnings.warn(message, stacklevel=1)
                elif rest:
                    raise ValueError("it is longer than its header says, as after a copy as text")
                return stored
            return {key: np.asarray(stored[key]) for key in stored}
    except Exception as error:  # from the zip, zlib and header parsers
        reason = "it holds something else, or Python objects" if "pickle" in str(error) else error
        raise InputError(f"cannot read {str(path)!r} as NumPy arrays: {reason}") from None


def given_or_invented(
    files: Sequence[str] | None, parameters: Sequence[Parameter], sizes: Sequence[str] | None
) -> Feeds:
    return _complete(read_inputs(files or (), parameters, Fitting()), parameters, sizes or ())


def _complete(feeds: Feeds, parameters: Sequence[Parameter], settings: Sequence[str]) -> Feeds:
    """Invent the missing inputs: normal floats, and ones for the rest, which suit indices."""
    named = {
        name: size
        for parameter in parameters
        if parameter.name in feeds
        for name, size in zip(parameter.shape or (), feeds[parameter.name].shape, strict=False)
        if isinstance(name, str)
    }
    known = sorted({size for p in parameters for size in p.shape or () if isinstance(size, str)})
    for setting in settings:
        name, _, number = setting.rpartition("=")
        if name not in known or not number.isdecimal():
            raise InputError(f"--size takes NAME=N, with a name among {known}; got {setting!r}")
        named[name] = int(number)

    def invent(parameter: Parameter) -> NDArray:
        if parameter.shape is None:
            raise InputError(f"input {parameter.name!r} declares no shape: give it as a file")
        shape = [
            size if isinstance(size, int) else named.get(size or "", _USUAL_SIZE if axis else 1)
            for axis, size in enumerate(parameter.shape)
        ]
        try:
            if dtypes.is_float(parameter.dtype):
                return np.random.default_rng(0).standard_normal(shape).astype(parameter.dtype)
            return np.ones(shape, parameter.dtype)
        except ValueError:
            raise InputError(f"input {parameter.name!r} would be too large: {shape}") from None

    return feeds | {p.name: invent(p) for p in parameters if p.name not in feeds}


def describe(feeds: Feeds) -> str:
    return ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in feeds.items())
