"""The GPU under test, as it is and shrunk to stand for smaller ones, with every check on."""

import functools
import os
import subprocess
import weakref
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest

from pumice.codegen import spirv
from pumice.core.dtypes import ALL, BFLOAT16, BOOL, FLOAT16, FLOAT64
from pumice.runtime import discovery
from pumice.runtime.device import Buffer, Copy, Dispatch, Place, Region
from pumice.runtime.parameters import bound
from pumice.runtime.verifier import FlightVerifier, accesses, verify_levels
from tests.support.processors import PROCESSORS

PROFILES = {
    "gpu": {},
    # Many multiprocessors make the rules pick small tiles and splits, and one the largest tiles.
    "subgroup": {"unified_memory": False, "cores": 132},
    "registers": {"subgroup_matrix": None},
    "no-doubles": {},
    "one-core": {"cores": 1},
    # What tensors of over 2 GiB get.
    "wide": {"far": True, "cores": 132},
    # Vulkan 1.2's guaranteed limits, with a tiny grid and few bindings.
    "small": {
        "subgroup_matrix": None,
        "subgroup_size": 0,
        "max_threads": 128,
        "max_groups": 7,
        "shared_bytes": 16384,
        "argument_bytes": 32,
        "max_bindings": 8,
        "unified_memory": False,
        "cores": 40,
    },
}
# Nothing that Vulkan 1.2 leaves optional.
PROFILES["bare"] = PROFILES["small"] | {
    "emulated": frozenset(x for x in ALL if x.itemsize != 4) - {BOOL, BFLOAT16},
    "max_groups": 65535,
    "argument_bytes": 128,
    "max_allocation": 1 << 30,
    "strict_floats": frozenset(),
    **dict.fromkeys(["rounds_float16", "wide_atomics", "float_atomics"], False),
}
# WebGPU as the adapter has it, and with its default limits and only what an Apple GPU has.
WEBGPU = {
    "webgpu": {},
    "apple": {"wide_atomics": False, "max_bindings": 8, "max_threads": 256, "shared_bytes": 16384},
}
CUDA = {"cuda": {}, "ampere": {"warpgroup_bytes": 0}}
EVERYWHERE = ("cpu", "compiled", "gpu", "small")
POISON = 0xFF  # NaN in every float type
_GUARD = 256
_WANTED = os.environ.get("PUMICE_DEVICE")
_BACK_END = os.environ.get("PUMICE_TEST_BACK_END", "vulkan")
vulkan_only = pytest.mark.skipif(_BACK_END != "vulkan", reason="only Vulkan has this")
PREFERRED = discovery._PREFERRED
if _BACK_END != "cuda":  # "auto" must not find the simulated card, or leave the one under test
    discovery._PREFERRED = tuple(x for x in PREFERRED if x is not discovery.cuda)
_validated = set()
_on_host = weakref.WeakValueDictionary()  # by their handles, since commands only borrow them


@functools.cache
def id_of(back_end):
    """PUMICE_DEVICE if that is one of its GPUs, else its best GPU, else a software driver."""
    found = getattr(discovery, back_end).survey().devices
    order = sorted(
        found, key=lambda x: (x.id != _WANTED, x.kind != "discrete", x.kind == "software")
    )
    return order[0].id if order else None


def gpu_id(profile="gpu"):
    """PUMICE_TEST_BACK_END puts another back end in the place of Vulkan."""
    return id_of("webgpu" if profile in WEBGPU else "cuda" if profile in CUDA else _BACK_END)


def real(profile="gpu"):
    name = gpu_id(profile)
    return getattr(discovery, name.partition(":")[0]).survey().open(name)


def changed(features, **changes):
    """Those that are no fields of `Features` go to its performance model."""
    own = {x.name: changes.pop(x.name) for x in fields(features) if x.name in changes}
    return replace(features, **{"performance": replace(features.performance, **changes)} | own)


def device(profile, **changes):
    """None for a CPU. "small" puts guard bytes around tensors; the others poison the arena."""
    if profile in PROCESSORS or profile == "arm":
        return None
    features = real(profile).features
    if profile == "subgroup" and not features.limb_dtype:
        features = replace(features, limb_dtype=FLOAT16)  # lavapipe has no bfloat16 matrices
    if profile in ("apple", "no-doubles"):
        features = replace(features, emulated=features.emulated | {FLOAT64})
    features = changed(features, **(PROFILES | WEBGPU | CUDA)[profile] | changes)
    return CheckedDevice(real(profile), features, profile in ("small", "bare"))


def validate(code):
    if code not in _validated:
        target = "vulkan1.3" if code[4:8] == bytes([0, 6, 1, 0]) else "vulkan1.2"
        done = subprocess.run(
            ["spirv-val", "--target-env", target, "-"], input=code, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        _validated.add(code)


class CheckedDevice:
    """Validates each kernel, verifies each plan, and runs each level backwards."""

    def __init__(self, inner, features, guarded):
        self._inner = inner
        self.features, self.info, self._guarded = features, inner.info, guarded
        self.health, self.upload, self.download = inner.health, inner.upload, inner.download
        self.load, self.target, self.room = inner.load, inner.target, inner.room
        self.stopwatch, self.share, self.levels = inner.stopwatch, inner.share, None
        self.timeline, self._flights = inner.timeline, FlightVerifier(inner.timeline)

    def allocate(self, size, place):
        buffer = self._inner.allocate(size, place)
        if place is Place.HOST:
            _on_host[buffer.handle] = buffer
        return buffer

    def compile(self, kernel, features):
        assert kernel.dtypes.isdisjoint(self.features.emulated)
        if self.target != "SPIR-V":
            return self._inner.compile(kernel, features)
        validate(code := spirv.emit(kernel, features))
        return self._inner.load(kernel.signature, code, features)

    def pin(self, array):
        return self._inner.pin(array)

    def submit(self, levels):
        return self.record(list(levels)).submit()

    def record(self, levels):
        verify_levels(levels)
        backwards = [level[::-1] for level in levels]
        if self._guarded:
            recording = _Guarded(backwards)
        else:
            recording = self._inner.record(_poisoned(self._inner, backwards))
        return SimpleNamespace(submit=lambda: self._submit(levels, recording.submit))

    def record_open(self, levels, capacities):
        recording = self._inner.record_open([level[::-1] for level in levels], capacities)

        def submit(numbers, buffers, before, after):
            borrowed = {buffer: buffer.borrowed() for buffer in buffers}
            copies = [
                [
                    Copy(*(y._replace(buffer=borrowed.get(y.buffer, y.buffer)) for y in x[:2]))
                    for x in level
                ]
                for level in (before, after)
            ]
            own = bound(levels, numbers, [borrowed[buffer] for buffer in buffers])
            whole = [level for level in (copies[0], *own, copies[1]) if level]
            if self._guarded:
                return self.submit(whole)
            verify_levels(whole)
            return self._submit(whole, lambda: recording.submit(numbers, buffers, before, after))

        return SimpleNamespace(submit=submit)

    def _submit(self, levels, start):
        """Results on the host are NaN until the device has written them."""
        self.levels, inputs = levels, []
        touched = {access for level in levels for x in level for access in accesses(x)}
        written = {region[:2] for region, writes in touched if writes}
        for region, writes in touched:
            if (buffer := _on_host.get(region.buffer.handle)) is None:
                continue
            if writes and region.size > 4:
                buffer.host[region.offset :][: region.size] = POISON
            elif region[:2] not in written:
                unowned = Buffer(buffer.size, buffer.place, buffer.handle, buffer.host)
                inputs.append(region._replace(buffer=unowned))
        return self._flights.submit(inputs, start)


def _place(region):
    """It is the same for all versions of a tensor."""
    return region.buffer, region.offset, region.tensor


def _temporaries(levels):
    """The tensors that commands write afresh: a region, its first level, and that of its last read.

    The last is None for one that outlives the commands.
    """
    born, last_read = {}, {}
    for number, level in enumerate(levels):
        for region, writes in (access for command in level for access in accesses(command)):
            if writes:
                born.setdefault(_place(region), (region, number))
                last_read.pop(_place(region), None)
            elif region.tensor >= 0:
                last_read[_place(region)] = number
    lives = ((*first, last_read.get(place)) for place, first in born.items())
    return [life for life in lives if not life[0].version]


def _poisoned(inner, levels):
    """Fill each tensor with NaN before it is written, and again once nothing reads it."""
    lives = [life for life in _temporaries(levels) if life[0].size > 4]
    poison = inner.upload(np.full(max((x.size for x, *_ in lives), default=1), POISON, np.uint8))
    before = [[] for _ in range(len(levels) + 1)]
    after = [[] for _ in levels]
    for region, first, last in lives:
        fill = Copy(Region(poison, 0, region.size, -1), region)
        before[first].append(fill)
        if last is not None and region.buffer.place is Place.DEVICE:
            after[last].append(fill)
    return [part for trio in zip(before, levels, after, strict=False) for part in trio if part]


class _Guarded:
    """Moves each temporary to a buffer of its own, between bytes that must not change."""

    def __init__(self, levels):
        buffers = {
            _place(region): real().allocate(region.size + 2 * _GUARD, Place.HOST)
            for region, _, last in _temporaries(levels)
            if last is not None
        }

        def moved(region):
            buffer = buffers.get(_place(region))
            return region._replace(buffer=buffer, offset=_GUARD) if buffer else region

        def move(command):
            if isinstance(command, Dispatch):
                return command._replace(regions=[*map(moved, command.regions)])
            return Copy(*map(moved, command[:2]), command.offset)

        self._buffers = list(buffers.values())
        self._recording = real().record([[move(command) for command in level] for level in levels])

    def submit(self):
        # Each buffer has a NaN of its own, so one that a kernel passes on does not look untouched.
        fills = [
            np.resize(np.uint8([0xC1 + number % 60, 0x7F]), buffer.size)
            for number, buffer in enumerate(self._buffers)
        ]
        for buffer, fill in zip(self._buffers, fills, strict=True):
            buffer.host[:] = fill
        real().timeline.wait(ticket := self._recording.submit())
        for buffer, fill in zip(self._buffers, fills, strict=True):
            changed = buffer.host != fill
            assert not changed[:_GUARD].any(), "a kernel wrote before its tensor"
            assert not changed[-_GUARD:].any(), "a kernel wrote outside its tensor"
        return ticket
