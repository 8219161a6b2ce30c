"""Keeps models' outlines on disk, so that a later process with stored plans parses nothing.

An entry also tells where each weight lies in the model's files. Only a model that has passed all
checks gets one.
"""

import importlib
import json
import math
import sys
from contextlib import suppress
from dataclasses import astuple
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from pumice.compiler.plan import programs
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import Error
from pumice.core.source import source_digest
from pumice.graph.value import SMALL, Value, at_hand, constant
from pumice.onnx import registry
from pumice.onnx.contents import OWN_FILE, Checksums, WeightFiles
from pumice.onnx.descriptions import Metadata
from pumice.onnx.loading import wire
from pumice.onnx.loading.model import Model, Outline
from pumice.onnx.ports import Port
from pumice.runtime import cache

_FOLDER = "outlines"
_HEAD = 64  # the bytes by which a weight is looked up


def _onnx_version() -> list[str]:
    """From the name of its installation, since it is slow to import."""
    spec = find_spec("onnx")
    found = Path(spec.origin).parents[1].glob("onnx-*.dist-info") if spec and spec.origin else ()
    return sorted(x.name for x in found) or [importlib.import_module("onnx").__version__]


SOURCE = source_digest("execution", "graph", "onnx", "ops")
LIBRARIES = sys.version, np.__version__, ml_dtypes.__version__, *_onnx_version()


def _key(sums: Checksums) -> bytes:
    return str([SOURCE, programs.SOURCE, LIBRARIES, sums]).encode()


def restore(sums: Checksums, files: WeightFiles) -> tuple[Outline, list[Value]] | None:
    """With the model's weights, which are views of `files`."""
    if not (entry := json.loads(cache.read(_FOLDER, _key(sums)) or "null")):
        return None
    ports, metadata, operators, is_random, spans, places = entry
    if registry.may_reach_users(operators):
        return None

    def weight(location: str, offset: int, dtype: str, shape: list[int]) -> Value:
        whole = files.open(location).data
        array = np.frombuffer(whole, dtypes.BY_NAME[dtype], math.prod(shape), offset).reshape(shape)
        return constant(array, verify=files.verifier(location))

    with suppress(Error, OSError, ValueError):  # the parser says what is wrong with a file
        for location, used in spans.items():
            for span in used:
                files.read(location, *span)
        files.verify()
        inputs, overridable, outputs = (tuple(_port(*x) for x in kind) for kind in ports)
        outline = Outline(inputs, overridable, outputs, Metadata(*metadata), operators, is_random)
        return outline, [weight(*place) for place in places]
    return None


def _port(name: str, dtype: str, shape: list[Any] | None, *kinds: bool) -> Port:
    return Port(name, dtypes.BY_NAME[dtype], None if shape is None else tuple(shape), *kinds)


def store(model: Model) -> None:
    """A model with a weight that has to be decoded gets an empty entry, and is searched once."""
    if cache.read(_FOLDER, key := _key(model.checksums)):
        return
    inputs, overridable, outputs, metadata, operators, is_random = model.outline
    ports = [[astuple(port) for port in kind] for kind in (inputs, overridable, outputs)]
    places, entry = _places(model), None
    if places is not None:
        entry = ports, astuple(metadata), operators, is_random, model.files.spans(), places
    cache.write(_FOLDER, key, json.dumps(entry, default=lambda dtype: dtype.name).encode())


def _places(model: Model) -> list[tuple[Any, ...]] | None:
    """The file, the offset, the dtype and the shape of each weight."""
    starts, data = dict[bytes, list[int]](), model.files.open(OWN_FILE).data.data
    for start in wire.tensor_starts(data, least=SMALL):
        starts.setdefault(bytes(data[start : start + _HEAD]), []).append(start)

    def in_own_file(array: NDArray) -> tuple[str, int] | None:
        wanted, own = array.reshape(-1).view(np.uint8), np.frombuffer(data, np.uint8)
        for start in starts.get(wanted[:_HEAD].tobytes(), ()):
            if np.array_equal(own[start : start + wanted.size], wanted):
                return OWN_FILE, start
        return None

    places = []
    for array in map(at_hand, model.weights):
        if array is None or not (place := model.files.find(array) or in_own_file(array)):
            return None
        places.append((*place, array.dtype, array.shape))
    return places
