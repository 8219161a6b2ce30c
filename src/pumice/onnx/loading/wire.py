"""Looks into a model's bytes before they are parsed, which takes ten to a hundred times as many."""

import contextlib
from collections.abc import Iterator, Sequence

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LEAST_ENTERED = 256  # bytes; a shorter node has too few inside it to be worth the search
_LEAST_DETACHED = 1 << 16
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA = 7, 5, 9, 13
_IS_EXTERNAL = bytes([14 << 3 | _VARINT, 1])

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


def detached(data: memoryview, location: str) -> bytes | memoryview:
    """The model, with its large initialisers as external data that lies in `data` itself.

    Parsing then copies none of them. A damaged model stays as it is, for the parser to refuse.
    """

    def rebuilt(first: int, end: int, path: Sequence[int]) -> bytes:
        """`path` has the numbers of the fields that lead from this message to the raw bytes."""
        parts, done, fields = (
            list[bytes | memoryview](),
            first,
            [*_delimited_fields(data[first:end])],
        )
        if fields and first + fields[-1][2] > end:
            raise IndexError
        for number, start, stop in fields:
            if number != path[0] or stop - start < _LEAST_DETACHED:
                continue
            head = _field(number, b"", stop - start)
            if data[first + start - len(head) : first + start] != head:
                continue
            if len(path) > 1:
                new = _field(number, rebuilt(first + start, first + stop, path[1:]))
            elif sum(other in (_RAW_DATA, _EXTERNAL_DATA) for other, _, _ in fields) == 1:
                entries = {"location": location, "offset": first + start, "length": stop - start}
                tail = b"".join(_entry(*entry) for entry in entries.items()) + _IS_EXTERNAL
                return b"".join(
                    [data[first : first + start - len(head)], data[first + stop : end], tail]
                )
            else:
                continue
            parts += [data[done : first + start - len(head)], new]
            done = first + stop
        return b"".join([*parts, data[done:end]])

    with contextlib.suppress(IndexError, KeyError):
        return rebuilt(0, len(data), (_GRAPH, _INITIALIZER, _RAW_DATA))
    return data


def _entry(key: str, value: object) -> bytes:
    return _field(_EXTERNAL_DATA, _field(1, key.encode()) + _field(2, str(value).encode()))


def _field(number: int, content: bytes, length: int | None = None) -> bytes:
    """Its number is under 16."""
    length = len(content) if length is None else length
    shifts = range(0, max(length.bit_length(), 1), 7)
    digits = [length >> shift & 127 | (length >> shift > 127) << 7 for shift in shifts]
    return bytes([number << 3 | _DELIMITED, *digits]) + content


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
