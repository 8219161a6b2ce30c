"""The container format of one GGUF file. No number in it is trusted."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pumice.core.blocks import FORMATS
from pumice.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, NDArray
from pumice.core.errors import ModelError, UnsupportedError
from pumice.llm.checkpoint import Weight
from pumice.llm.files.reading import map_file
from pumice.llm.files.settings import Settings

TYPES = {
    0: "f32", 1: "f16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 9: "q8_1",
    10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs",
    17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s", 22: "iq2_s",
    23: "iq4_xs", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 29: "iq1_m",
    30: "bf16", 34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0", 42: "q2_0",
    43: "f8_e4m3",
}  # fmt: skip
_FLOATS = {"f32": FLOAT32, "f16": FLOAT16, "bf16": BFLOAT16}
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
# Far above any real file's, these bound what a wrong length can cost in a file of gigabytes.
_MOST_HEADER_BYTES, _MOST_STRINGS, _MOST_ENTRIES = 2**27, 2**22, 2**17


@dataclass(frozen=True)
class _Entry:
    name: str
    shape: tuple[int, ...]
    code: int
    offset: int


class GgufFile:
    """It reads the header at once, and looks at the tensors only when asked."""

    def __init__(self, path: Path) -> None:
        self.path, self._data, self._at, self._part = path, map_file(path), 0, "its header"
        self._end = min(len(self._data), _MOST_HEADER_BYTES)
        self._check_version()
        tensors, entries = self._count("tensors"), self._count("entries")
        self.metadata: dict[str, Any] = {}
        for index in range(entries):
            self._part = f"the key of entry {index}"
            (key,) = self._strings(1)
            self._part = f"the entry {key[:80]!r}"
            if key in self.metadata:
                raise self._damaged("it occurs twice")
            self.metadata[key] = self._value()
        self._entries = [self._entry(index) for index in range(tensors)]

    def weights(self) -> dict[str, Weight]:
        alignment = Settings(self.metadata, str(self.path)).count("general.alignment", 32)
        if alignment.bit_count() != 1:
            raise ModelError(f"{self.path}: the alignment {alignment} is no power of two")
        start, free = self._at + -self._at % alignment, 0
        weights: dict[str, Weight] = {}
        for entry in sorted(self._entries, key=lambda entry: entry.offset):
            self._part = f"the tensor {entry.name[:80]!r}"
            if entry.name in weights:
                raise self._damaged("it occurs twice")
            if entry.offset != free + -free % alignment:
                raise self._damaged("it does not begin where the one before it ends")
            weights[entry.name] = self._weight(entry, start + entry.offset)
            free = entry.offset + weights[entry.name].data.nbytes
        return weights

    def _weight(self, entry: _Entry, start: int) -> Weight:
        kind = TYPES.get(entry.code, f"number {entry.code}")
        if kind not in _FLOATS and kind not in FORMATS:
            raise UnsupportedError(
                f"{self.path}: {self._part} has the format {kind}, which Pumice cannot read"
            )
        elements, size = (1, _FLOATS[kind].itemsize) if kind in _FLOATS else FORMATS[kind][:2]
        if entry.shape[-1] % elements or 0 in entry.shape:
            raise self._damaged(f"{list(entry.shape)} is not whole blocks of {kind}")
        length = math.prod(entry.shape) // elements * size
        if start + length > len(self._data):
            raise self._truncated(start + length)
        data = np.frombuffer(self._data, UINT8, length, start)
        if kind in _FLOATS:
            return Weight(entry.shape, data.view(_FLOATS[kind]).reshape(entry.shape))
        return Weight(entry.shape, data, kind)

    def _check_version(self) -> None:
        if not b"GGUF".startswith(self._data[:4]):
            raise ModelError(f"{self.path} is not a GGUF file: it begins with {self._data[:4]!r}")
        self._skip(4)
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self.path} is big-endian, which Pumice cannot read")
        if version not in (2, 3):
            raise UnsupportedError(f"{self.path} is GGUF version {version}; Pumice reads 2 and 3")

    def _entry(self, index: int) -> _Entry:
        self._part = f"the description of tensor {index}"
        (name,), rank = self._strings(1), self._number("I")
        if not 1 <= rank <= 4:
            raise self._damaged(f"it has {rank} axes")
        shape = tuple(self._numbers("Q", rank)[::-1].tolist())
        return _Entry(name, shape, self._number("I"), self._number("Q"))

    def _value(self) -> Any:
        code = self._number("I")
        is_array = code == _ARRAY
        code, count = (self._number("I"), self._number("Q")) if is_array else (code, 1)
        if code == _STRING:
            return self._strings(count) if is_array else self._strings(1)[0]
        if code not in _NUMBERS:
            raise self._damaged(f"it has the unknown type {code}")
        return self._numbers(_NUMBERS[code], count) if is_array else self._number(_NUMBERS[code])

    def _strings(self, count: int) -> list[str]:
        if count > _MOST_STRINGS:
            raise self._damaged(f"it claims {count} strings")
        # A vocabulary takes this loop 400,000 times, so it calls no method of ours.
        data, at, end, length = self._data, self._at, self._end, struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = at + 8
                at = start + length(data, at)[0] if start <= end else start
                if at > end:
                    break
                strings.append(data[start:at].decode())
        except UnicodeDecodeError:
            raise self._damaged("a string is not UTF-8") from None
        self._skip(at - self._at)
        return strings

    def _count(self, things: str) -> int:
        count: int = self._number("Q")
        if count > _MOST_ENTRIES:
            raise self._damaged(f"it claims {count} {things}")
        return count

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1).item()

    def _numbers(self, code: str, count: int) -> NDArray:
        dtype = np.dtype(code)
        return np.frombuffer(self._data, dtype, count, self._skip(count * dtype.itemsize))

    def _skip(self, length: int) -> int:
        start, self._at = self._at, self._at + length
        if self._at > _MOST_HEADER_BYTES:
            raise self._damaged(f"it claims {length} bytes")
        if self._at > self._end:
            raise self._truncated(self._at)
        return start

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self.path} is damaged in {self._part}: {cause}")

    def _truncated(self, end: int) -> ModelError:
        return ModelError(
            f"{self.path} is truncated or damaged: it has {len(self._data)} bytes, "
            f"and {self._part} needs {end}"
        )
