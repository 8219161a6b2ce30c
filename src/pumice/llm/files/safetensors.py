"""The tensors of a safetensors file, as views. The format's own library would copy them."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pumice.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, NDArray
from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Weight
from pumice.llm.files.reading import map_file, parse_object

_FLOATS = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


def read_safetensors(path: Path, is_spare: Callable[[str], object]) -> dict[str, Weight]:
    data = map_file(path)
    length = int.from_bytes(data[:8], "little")
    if length > min(len(data) - 8, _MOST_HEADER_BYTES):
        raise ModelError(
            f"{path} is truncated or damaged: it has {len(data)} bytes, "
            f"and its header claims {length}"
        )
    header = parse_object(data[8 : 8 + length], f"the header of {path}")
    body = np.frombuffer(data, UINT8)[8 + length :]
    return {
        name: _weight(body, entry, f"{path}: the tensor {name[:120]!r}")
        for name, entry in header.items()
        if name != "__metadata__" and not is_spare(name)
    }


def _weight(body: NDArray, entry: Any, label: str) -> Weight:
    match entry:
        case {"dtype": str(kind), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if (
            len(shape) <= 4 and all(type(size) is int and size > 0 for size in shape)
        ):
            pass
        case _:
            raise ModelError(f"{label} has a damaged description")
    if kind not in _FLOATS:
        raise UnsupportedError(f"{label} has the format {kind[:20]}, which Pumice cannot read")
    if start < 0 or stop - start != math.prod(shape) * _FLOATS[kind].itemsize:
        raise ModelError(f"{label} is {kind} {shape}, which bytes {start} to {stop} cannot hold")
    if stop > len(body):
        raise ModelError(f"{label} ends {stop - len(body)} bytes past the file, which is truncated")
    return Weight(tuple(shape), body[start:stop].view(_FLOATS[kind]).reshape(shape))
