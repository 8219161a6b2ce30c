"""Checkpoints, as safetensors files.

A tensor is named by the keys that lead to it, with dots between them. A generator is two uint64:
its seed, and the draws that it has made. The metadata has the format's version under
"pumice.format", and under "pumice.crc32" a JSON object with the checksum of each tensor's bytes.
"""

import json
import numbers
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pumice import array as xp
from pumice.array.core import views
from pumice.array.core.ndarray import Array
from pumice.array.lazy import tracing
from pumice.array.random import Generator
from pumice.array.transforms.parameters import Member, everything, named
from pumice.core import drafts, dtypes, interrupts
from pumice.core.dtypes import UINT64, NDArray
from pumice.core.errors import (
    ArgumentError,
    CheckpointError,
    FileError,
    MissingFileError,
    TracingError,
    UnsupportedError,
)
from pumice.nn.optimizers import Optimizer
from pumice.nn.scaling import LossScaler
from pumice.runtime import outcomes

_VERSION, _CHECKSUMS, _FORMAT = "pumice.format", "pumice.crc32", "1"


class Loaded(NamedTuple):
    metadata: dict[str, str]
    missing: list[str]
    """The names that the file lacks."""
    unused: list[str]
    """The names that only the file has."""


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        message = "checkpoints need safetensors: pip install safetensors"
        raise UnsupportedError(message) from None
    return safetensors


def _is_foreign(place: Member) -> bool:
    """A number within an object is a setting, which the program gives again."""
    is_number = isinstance(place.item, numbers.Number) and not place.is_attribute
    return is_number or isinstance(place.item, np.ndarray | np.random.Generator)


def _stored(name: str, path: Any, state: Any) -> dict[str, Array | Generator]:
    if tracing.active.get():
        raise TracingError(f"{name} cannot be traced: call it outside `jit`, `loop` and `grad`")
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"{name} takes a path first, not a {type(path).__name__}")
    for key, item in named(state, _is_foreign).items():
        raise ArgumentError(
            f"{name}: {key!r} is of type {type(item).__name__}, and a checkpoint holds only "
            "Pumice's arrays and generators; use `asarray`, or `metadata`"
        )
    if not (found := named(state, lambda place: isinstance(place.item, Array | Generator))):
        raise ArgumentError(f"{name}: a {type(state).__name__} with no arrays is nothing to store")
    return found


def _checksum(tensor: NDArray) -> int:
    return zlib.crc32(tensor.reshape(-1).view(np.uint8).data)


def save(
    path: str | os.PathLike[str], state: Any, *, metadata: Mapping[str, str] | None = None
) -> None:
    """Store the arrays and generators of a model, an optimiser, or any nest of such.

    The file is replaced only once all is written. `load` gives `metadata` back.
    """
    sources, library, metadata = _stored("save", path, state), _safetensors(), dict(metadata or {})
    if not all(isinstance(x, str) for pair in metadata.items() for x in pair):
        raise ArgumentError("save: the keys and values of `metadata` are strings")
    outcomes.synchronize()  # so that a step that has failed does not go unnoticed
    tensors = {
        name: np.array(x._counter.state, UINT64) if isinstance(x, Generator) else np.asarray(x)
        for name, x in sources.items()
    }
    for name, tensor in tensors.items():
        if tensor.dtype == np.complex128 or name == "__metadata__":
            raise UnsupportedError(f"save: safetensors cannot hold {name!r}, of {tensor.dtype}")
    sums = json.dumps({name: _checksum(tensor) for name, tensor in tensors.items()})
    contents = library.numpy.save(tensors, metadata | {_VERSION: _FORMAT, _CHECKSUMS: sums})
    try:
        with drafts.replacing(path) as file:
            file.write(contents)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None


def load(path: str | os.PathLike[str], state: Any, *, strict: bool = True) -> Loaded:
    """Assign to all in `state` what `save` stored of its like. An error changes nothing.

    Without `strict`, names that only one side has are passed over, and floats are converted. A
    file with no version, such as PyTorch's, is taken as it is. One whose names match none of the
    weights is always refused.
    """
    targets, library = _stored("load", path, state), _safetensors()
    if not Path(path).is_file():
        raise MissingFileError(f"there is no file {path}")
    try:
        with library.safe_open(path, "numpy") as file:
            metadata, names = dict(file.metadata() or {}), file.keys()
            absent = _absent_masters(state, names)
            missing = [name for name in targets if name not in names and name not in absent]
            unused = [name for name in names if name not in targets]
            sums = _checksums(metadata, names)
            if missing and strict:
                raise CheckpointError(f"it lacks {_listed(missing)}")
            if unused and strict:
                raise CheckpointError(f"it has {_listed(unused)}, for which there is no place")
            _require_some_match(state, targets, missing, unused)
            read = {
                name: _read(file, name, x, sums, strict)
                for name, x in targets.items()
                if name in names
            }
            _require_same_where_shared(file, {name: targets[name] for name in read})
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
    except library.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged, or is no safetensors file: {error}") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error}") from None
    # A master of 0 adds nothing to any parameter, so the next update starts from that itself.
    read |= {name: xp.zeros_like(master) for name, master in absent.items()}
    with interrupts.deferred():
        for name, value in read.items():
            if isinstance(target := targets[name], Generator):
                target._counter.restore(*value)
            else:
                views.assign(target, value)
    return Loaded(metadata, missing, unused)


def _prefix(place: Member) -> str:
    return place.name and f"{place.name}."


def _absent_masters(state: Any, names: list[str]) -> dict[str, Array]:
    """The master weights of each optimiser that was saved without any."""
    absent, stored = dict[str, Array](), set(names)
    for place in everything(state):
        if isinstance(place.item, Optimizer) and f"{_prefix(place)}steps" in stored:
            own = {f"{_prefix(place)}masters.{key}": x for key, x in place.item.masters.items()}
            absent |= own if stored.isdisjoint(own) else {}
    return absent


def _require_some_match(
    state: Any, targets: dict[str, Array | Generator], missing: list[str], unused: list[str]
) -> None:
    """A counter, a generator or an optimiser that matches must not hide that no weight does."""
    aids = tuple(
        _prefix(x) for x in everything(state) if isinstance(x.item, Optimizer | LossScaler)
    )
    weights = [
        name
        for name, x in targets.items()
        if isinstance(x, Array)
        and x.ndim
        and dtypes.is_float(x.dtype)
        and not name.startswith(aids)
    ]
    if len(missing) == len(targets) or (unused and weights and set(weights) <= set(missing)):
        raise CheckpointError(
            f"it lacks {_listed(weights or missing)}, so no weight would be loaded; "
            f"it has {_listed(unused) or 'no tensor'}"
        )


def _require_same_where_shared(file: Any, targets: dict[str, Any]) -> None:
    firsts: dict[int, str] = {}
    for name, target in targets.items():
        first = firsts.setdefault(id(target), name)
        if first != name and file.get_tensor(first).tobytes() != file.get_tensor(name).tobytes():
            raise CheckpointError(f"{first!r} and {name!r} differ there, and are one array here")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more


def _checksums(metadata: dict[str, str], names: list[str]) -> dict[str, int] | None:
    """It takes our own entries out of `metadata`."""
    version, text = metadata.pop(_VERSION, None), metadata.pop(_CHECKSUMS, None)
    if version is None and text is None:
        return None
    if version != _FORMAT:
        raise CheckpointError(f"its format is {version!r}, and this Pumice reads {_FORMAT!r}")
    try:
        sums = dict(json.loads(text or ""))
    except (ValueError, TypeError, RecursionError):
        raise CheckpointError("its checksums are damaged") from None
    if odd := sorted(map(str, sums.keys() ^ names)):
        raise CheckpointError(f"it is damaged around {_listed(odd)}")
    return sums


def _read(
    file: Any, name: str, target: Array | Generator, sums: dict[str, int] | None, strict: bool
) -> Any:
    try:
        tensor = file.get_tensor(name)
    except (TypeError, AttributeError):
        raise CheckpointError(f"{name!r} has a dtype that arrays lack") from None
    if sums is not None and sums[name] != _checksum(tensor):
        raise CheckpointError(f"the tensor {name!r} is damaged")
    like = target if isinstance(target, Array) else np.empty(2, UINT64)
    converts = not strict and dtypes.is_float(tensor.dtype) and dtypes.is_float(like.dtype)
    if tensor.shape != like.shape or (tensor.dtype != like.dtype and not converts):
        raise CheckpointError(
            f"{name!r} is {tensor.dtype} {list(tensor.shape)} there, "
            f"and {like.dtype} {list(like.shape)} here"
        )
    if isinstance(target, Generator):
        return tensor.tolist()
    if target._view is not None and not target._view.is_writable:
        raise CheckpointError(f"{name!r} is a read-only view here")
    return xp.asarray(tensor, target.dtype, device=target.device)
