"""The task of inference: one block's rows through a session, a batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import pumice.array as xp
from pumice.core.errors import Error, InputError
from pumice.dask.serialization import SerializedSession
from pumice.execution import Parameter
from pumice.onnx import InferenceSession


@dataclass(frozen=True)
class Job:
    """What the tasks of one call of `run` have in common."""

    inputs: tuple[str, ...]
    """Those that come in blocks."""
    outputs: tuple[Parameter, ...]
    """With the sizes that were promised to Dask, and None for the rest."""
    batch_size: int | None
    is_padded: bool
    """Whether the model takes no other size of batch."""
    block_count: int
    seed: int
    first_call: int

    def arrays(
        self, index: int, serialized: SerializedSession, constants: Mapping[str, Any], *blocks: Any
    ) -> list[Any]:
        """A block of each output. They are Pumice arrays if any of `blocks` is."""
        batches = self._batches(index, serialized, constants, blocks)
        if not batches:
            batches = [self._no_rows(serialized, constants, blocks)]
        library = xp if any(isinstance(block, xp.Array) for block in blocks) else np
        joined = []
        for output, parts in zip(self.outputs, zip(*batches, strict=True), strict=True):
            if len(shapes := sorted({part.shape[1:] for part in parts})) > 1:
                raise InputError(
                    f"run: output {output.name!r} has rows of shape {shapes[0]} in one batch of "
                    f"block {index} and {shapes[1]} in another, so they make no array"
                )
            joined.append(library.concatenate(parts) if parts[1:] else library.asarray(parts[0]))
        return joined

    def lists(
        self,
        index: int,
        serialized: SerializedSession,
        constants: Mapping[str, Any],
        *partitions: Any,
    ) -> list[list[Any]]:
        """A partition of each output."""
        batches = self._batches(index, serialized, constants, [list(x) for x in partitions])
        return [[row for batch in batches for row in batch[i]] for i in range(len(self.outputs))]

    def _batches(
        self,
        index: int,
        serialized: SerializedSession,
        constants: Mapping[str, Any],
        blocks: Sequence[Any],
    ) -> list[list[Any]]:
        rows, results = len(blocks[0]), list[list[Any]]()
        for name, block in zip(self.inputs, blocks, strict=True):
            if len(block) != rows:
                raise InputError(
                    f"run: block {index} has {rows} rows of input {self.inputs[0]!r}, "
                    f"but {len(block)} of {name!r}"
                )
        size = self.batch_size or rows or 1
        with serialized.opened() as session:
            for number, start in enumerate(range(0, rows, size)):
                batch = [block if size >= rows else block[start : start + size] for block in blocks]
                try:
                    call = index + number * self.block_count
                    results.append(self._run(session, call, constants, batch))
                except Error as error:
                    last = start + len(batch[0]) - 1
                    error.add_note(
                        f"in rows {start} to {last} of block {index}, on {session.device.id}"
                    )
                    raise
        return results

    def _no_rows(
        self, serialized: SerializedSession, constants: Mapping[str, Any], blocks: Sequence[Any]
    ) -> list[Any]:
        shapes: list[Any] = [(0, *(output.shape or ())[1:]) for output in self.outputs]
        if not any(None in shape for shape in shapes):
            return [np.empty(s, x.dtype) for s, x in zip(shapes, self.outputs, strict=True)]
        # Only the model knows the shapes, and few models take a batch of no rows.
        zeros = [np.zeros((1, *block.shape[1:]), block.dtype) for block in blocks]
        with serialized.opened() as session:
            return [result[:0] for result in self._run(session, 0, constants, zeros)]

    def _run(
        self,
        session: InferenceSession,
        call: int,
        constants: Mapping[str, Any],
        batch: Sequence[Any],
    ) -> list[Any]:
        rows = size = len(batch[0])
        if self.is_padded and self.batch_size and rows < self.batch_size:
            size = self.batch_size
            batch = [_padded(x, size) for x in batch]
        feed = {**constants, **dict(zip(self.inputs, batch, strict=True))}
        drawing = session._drawing(self.seed, self.first_call + call)  # alike on every worker
        results = drawing.run([output.name for output in self.outputs], feed)
        for output, result in zip(self.outputs, results, strict=True):
            _require_promised(output, result.shape, size)
        return results if size == rows else [result[:rows] for result in results]


def _padded(batch: Any, size: int) -> Any:
    """With its last row repeated: zeros may be no valid input."""
    if isinstance(batch, list):
        return batch + batch[-1:] * (size - len(batch))
    return batch[np.minimum(np.arange(size), len(batch) - 1)]


def _require_promised(output: Parameter, shape: tuple[int, ...], rows: int) -> None:
    if shape[:1] != (rows,):
        raise InputError(
            f"run: output {output.name!r} must have a row for each row of the inputs, "
            f"but a batch of {rows} gave the shape {list(shape)}"
        )
    if output.shape is not None and not _fits(output.shape[1:], shape[1:]):
        raise InputError(f"run: output {output.name!r} is declared {output}, but is {list(shape)}")


def _fits(promised: Sequence[Any], shape: tuple[int, ...]) -> bool:
    pairs = zip(promised, shape, strict=False)
    return len(promised) == len(shape) and all(a in (None, b) for a, b in pairs)
