"""Looks into a model's bytes before they are parsed, which takes ten to a hundred times as many."""

import contextlib
from collections.abc import Iterator

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_ENTERED = 256  # bytes; a shorter node has too few inside it to be worth the search

_WAYS_TO_NODES = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {6: "graph"},
}
"""For each kind of message, the kinds in its fields, by their numbers in onnx.proto."""
_WAYS_TO_DATA = _WAYS_TO_NODES | {
    "graph": {1: "node", 5: "tensor"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {4: "data", 9: "data", 10: "data"},  # floats, raw bytes, doubles
}


def has_more_nodes(data: memoryview, most: int) -> bool:
    """Whether it evidently does. Damage ends the count, and is left for the parser to find."""
    count, pending = 0, [("model", data)]
    with contextlib.suppress(IndexError, KeyError):
        while pending and len(data) > most:
            outer, message = pending.pop()
            ways = _WAYS_TO_NODES[outer]
            for number, start, stop in _delimited_fields(message):
                kind = ways.get(number)
                if kind == "node" and (count := count + 1) > most:
                    return True
                if kind and (kind != "node" or stop - start >= _LEAST_ENTERED):
                    pending.append((kind, message[start:stop]))
    return False


def tensor_starts(data: memoryview, least: int) -> Iterator[int]:
    """The offsets of the tensors' data, where that has `least` bytes and needs no decoding."""
    pending = [("model", 0, len(data))]
    with contextlib.suppress(IndexError, KeyError):
        while pending:
            outer, first, end = pending.pop()
            if outer == "data":
                yield first
                continue
            for number, start, stop in _delimited_fields(data[first:end]):
                if stop - start >= least and (kind := _WAYS_TO_DATA[outer].get(number)):
                    pending.append((kind, first + start, first + stop))


def _delimited_fields(message: memoryview) -> Iterator[tuple[int, int, int]]:
    """The number, the start and the stop of each."""
    at, end = 0, len(message)
    while at < end:
        tag, at = _varint(message, at)
        if tag & 7 == _DELIMITED:
            length, start = _varint(message, at)
            yield tag >> 3, start, (at := start + length)
        elif tag & 7 == _VARINT:
            _, at = _varint(message, at)
        else:
            at += _FIXED_BYTES[tag & 7]


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it stops."""
    if (first := message[at]) < 128:
        return first, at + 1
    number = 0
    for length, byte in enumerate(message[at : at + 10]):
        number |= (byte & 127) << 7 * length
        if byte < 128:
            return number, at + length + 1
    raise IndexError
