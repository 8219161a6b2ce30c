"""Times a template's options on the device, when asked to, and remembers the fastest."""

import json
import math
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from pumice.compiler.lower.lowering import Step
from pumice.compiler.plan.calls import Chosen, bytes_of, dispatch
from pumice.compiler.plan.digests import digest
from pumice.compiler.plan.levels import LevelBuilder, Task
from pumice.core import algebra, dtypes
from pumice.core.algebra import Term
from pumice.core.dtypes import NDArray
from pumice.core.sizes import Bindings
from pumice.kernels.specialization import symbols
from pumice.kernels.template import Template
from pumice.runtime import cache, submits
from pumice.runtime.device import Buffer, Device, Dispatch, Level, Place, Region

SHORT_LIST = 6
_RUN_SECONDS = 0.002  # each timed run is about this long, so that submitting it costs little
_ROUNDS = 5
_MARGIN = 0.97  # a smaller gain may be noise
_NEAR = 1.5  # the greatest ratio of a size to the one that was tuned
_NOISE = 65537
_TOLERANCES = {8: 1e-10, 4: 1e-4, 2: 1e-2}  # by itemsize: options sum in different orders
_FOLDER = "tuning"
_lock = threading.Lock()


class Winners:
    """Those of one device and driver: for each template, the label of an option by its sizes."""

    def __init__(self, device: Device) -> None:
        info = device.info
        self._key = f"{info.name} {info.driver} {digest(device.features)}".encode()
        self._known = self._read()

    def _read(self) -> dict[str, dict[str, str]]:
        return dict(json.loads(cache.read(_FOLDER, self._key) or b"{}"))

    def knows(self, template: Template) -> bool:
        return bool(self._known) and digest(template) in self._known

    def find(self, template: Template, sizes: Bindings) -> str | None:
        labels = self._known.get(digest(template)) if self._known else None
        return labels.get(_sizes(template, sizes)) if labels else None

    def nearest(self, template: Template, sizes: Bindings) -> str | None:
        """The winner at the closest sizes that were tuned, if those are near."""
        labels = self._known.get(digest(template), {}) if self._known else {}
        own = [sizes[name] for name in symbols(template)] if labels else []

        def distance(tuned: str) -> float:
            pairs = zip(own, map(int, tuned.split()), strict=True)
            return max((max(pair) / max(min(pair), 1) for pair in pairs), default=1)

        closest = min(labels, key=distance, default=None)
        return labels[closest] if closest is not None and distance(closest) <= _NEAR else None

    def add(self, template: Template, sizes: Bindings, label: str) -> None:
        with _lock:
            self._known |= self._read()  # others may have added some
            self._known.setdefault(digest(template), {})[_sizes(template, sizes)] = label
            cache.write(_FOLDER, self._key, json.dumps(self._known).encode())


def _sizes(template: Template, sizes: Bindings) -> str:
    return " ".join(str(sizes[name]) for name in symbols(template))


def fastest(
    device: Device, step: Step, sizes: Bindings, usual: Chosen, ways: Mapping[str, Chosen]
) -> str | None:
    """Of `ways`, on made-up data. Only those count whose results are those of the `usual` way."""
    formula, written, random = step.template.formula, _written(usual), np.random.default_rng(0)
    lengths = [algebra.evaluate(bytes_of(key), sizes) for key in step.buffers]
    slots = zip(formula.dtypes, lengths, strict=True)
    buffers = [device.upload(_made_up(random, *slot)) for slot in slots]

    def results(chosen: Chosen) -> tuple[list[NDArray], list[Level]]:
        for slot in written:
            buffers[slot] = device.upload(np.zeros(lengths[slot], np.uint8))
        levels = _commands(device, step, chosen, buffers, sizes)
        submits.run(device, device.record(levels))
        return [device.download(buffers[n]).view(formula.dtypes[n]) for n in written], levels

    (expected, _), runs = results(usual), {}
    for label, chosen in ways.items():
        found, levels = results(chosen)
        if all(map(_agree, found, expected)):
            runs[label] = levels, math.ceil(_RUN_SECONDS / _seconds(device, levels, 1))
    times = dict.fromkeys(runs, math.inf)
    for _ in range(_ROUNDS if len(runs) > 1 else 0):  # in turns, since clocks drift
        for label, run in runs.items():
            times[label] = min(times[label], _seconds(device, *run))
    first = next(iter(ways))
    return min(times, key=lambda x: times[x] * (_MARGIN if x == first else 1), default=None)


def _written(chosen: Chosen) -> list[int]:
    keys = (call.buffers[i] for call in chosen.calls for i in call.program.kernel.writes)
    return sorted({key for key in keys if isinstance(key, int)})


def _made_up(random: "np.random.Generator", dtype: dtypes.DType, length: int) -> NDArray:
    """Floats are positive, so that no sum cancels. Integers may be indices, so they are 0."""
    count = length // dtype.itemsize
    if not dtypes.is_float(dtype):
        return np.zeros(count, dtype)
    return np.resize(random.uniform(0, 0.25, min(count, _NOISE)).astype(dtype), count)


def _commands(
    device: Device, step: Step, chosen: Chosen, slots: Sequence[Buffer], sizes: Bindings
) -> list[Level]:
    buffers, builder = list(slots), LevelBuilder()
    value = partial(algebra.evaluate, values=sizes)

    def new_scratch(size: Term) -> int:
        buffers.append(device.allocate(value(size), Place.DEVICE))
        return len(buffers) - 1

    builder.add_calls(step, chosen, range(len(slots)), new_scratch)
    regions = [Region(buffer, 0, buffer.size, n) for n, buffer in enumerate(buffers)]

    def command(task: Task) -> Dispatch:
        seconds = task.call.seconds(sizes)
        return dispatch(step, task.call, [regions[n] for n in task.tensors], value, seconds)

    return [[*map(command, level)] for level in cast(list[list[Task]], builder.levels)]


def _agree(result: NDArray, expected: NDArray) -> bool:
    if not dtypes.is_float(result.dtype):
        return np.array_equal(result, expected)
    tolerance = _TOLERANCES[result.itemsize]
    result, expected = (x.astype(dtypes.working(x.dtype)) for x in (result, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(result, expected, 0, tolerance * scale, equal_nan=True)


def _seconds(device: Device, levels: list[Level], repeats: int) -> float:
    recording, start = device.record(levels * repeats), time.perf_counter()
    submits.run(device, recording)
    return (time.perf_counter() - start) / repeats
