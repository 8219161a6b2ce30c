"""The GPU under test, as it is and shrunk to stand for smaller ones, with every check on."""

import functools
import os
import subprocess
import weakref
from dataclasses import replace

import numpy as np

from pumice.codegen import spirv
from pumice.core.dtypes import FLOAT16
from pumice.runtime import discovery, vulkan
from pumice.runtime.device import Copy, Dispatch, Place, Region
from pumice.runtime.verifier import accesses, verify_levels

PROFILES = {
    "gpu": {},
    # Many multiprocessors make the rules pick small tiles and splits, and one the largest tiles.
    "subgroup": {"unified_memory": False, "multiprocessors": 132},
    "registers": {"subgroup_matrix": None},
    "one-core": {"multiprocessors": 1},
    # What tensors of over 2 GiB get.
    "wide": {"far": True, "multiprocessors": 132},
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
        "multiprocessors": 40,
    },
}
EVERYWHERE = ("cpu", "gpu", "small")
POISON = 0xFF  # NaN in every float type
_GUARD = 256
_validated = set()
_allocated = weakref.WeakSet()  # a buffer that is not here is lent, and outlives the call


@functools.cache
def vulkan_id():
    """PUMICE_DEVICE if that names a GPU, else the best GPU, else a software driver."""
    ids = [device.id for device in discovery.devices() if device.id != "cpu"]
    wanted = os.environ.get("PUMICE_DEVICE"), getattr(discovery.best_gpu(), "id", None)
    return next((name for name in (*wanted, *ids) if name in ids), None)


def real():
    return vulkan.open_device(vulkan_id())


def device(profile, **changes):
    """None for "cpu". "small" puts guard bytes around tensors; the others poison the arena."""
    if profile == "cpu":
        return None
    features = real().features
    if profile == "subgroup" and not features.matrix_pieces:
        features = replace(features, matrix_pieces=FLOAT16)  # lavapipe has no bfloat16 matrices
    return CheckedDevice(replace(features, **PROFILES[profile] | changes), profile == "small")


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

    def __init__(self, features, guarded):
        self.features, self.info, self._guarded = features, real().info, guarded
        self.require, self.upload, self.download = real().require, real().upload, real().download
        self.load, self.target = real().load, real().target
        self.stopwatch, self.share, self.levels = real().stopwatch, real().share, None

    def allocate(self, size, place):
        buffer = real().allocate(size, place)
        _allocated.add(buffer)
        return buffer

    def compile(self, kernel, features):
        validate(spirv.emit(kernel, features))
        return real().compile(kernel, features)

    def pull(self, array):
        return real().pull(array)

    def run(self, levels):
        self.record(list(levels)).run()

    def record(self, levels):
        verify_levels(levels)
        self.levels = levels
        backwards = [level[::-1] for level in levels]
        return _Guarded(backwards) if self._guarded else real().record(_poisoned(backwards))


def _temporaries(levels):
    """The regions that commands both write and read, with the first and last level of each."""
    born, last_read = {}, {}
    for number, level in enumerate(levels):
        for region, writes in (access for command in level for access in accesses(command)):
            if writes:
                born.setdefault(region, number)
            elif region.buffer in _allocated:
                last_read[region] = number
    return {region: (number, last_read.get(region)) for region, number in born.items()}


def _poisoned(levels):
    """Fill each tensor with NaN before it is written, and again once nothing reads it."""
    lives = {region: life for region, life in _temporaries(levels).items() if region.size > 4}
    poison = real().upload(np.full(max((r.size for r in lives), default=1), POISON, np.uint8))
    before = [[] for _ in range(len(levels) + 1)]
    after = [[] for _ in levels]
    for region, (first, last) in lives.items():
        fill = Copy(Region(poison, 0, region.size, -1), region)
        before[first].append(fill)
        if last is not None and region.buffer.place is Place.DEVICE:
            after[last].append(fill)
    return [part for trio in zip(before, levels, after, strict=False) for part in trio if part]


class _Guarded:
    """Moves each temporary to a buffer of its own, between bytes that must not change."""

    def __init__(self, levels):
        moved = {}
        for region, (_, last) in _temporaries(levels).items():
            if last is not None:
                buffer = real().allocate(region.size + 2 * _GUARD, Place.HOST)
                moved[region] = Region(buffer, _GUARD, region.size, region.tensor)

        def move(command):
            if isinstance(command, Dispatch):
                return command._replace(regions=[moved.get(r, r) for r in command.regions])
            return Copy(*(moved.get(region, region) for region in command[:2]), command.offset)

        self._buffers = [region.buffer for region in moved.values()]
        self._recording = real().record([[move(command) for command in level] for level in levels])

    def run(self):
        # Each buffer has a NaN of its own, so one that a kernel passes on does not look untouched.
        fills = [
            np.resize(np.uint8([0xC1 + number % 60, 0x7F]), buffer.size)
            for number, buffer in enumerate(self._buffers)
        ]
        for buffer, fill in zip(self._buffers, fills, strict=True):
            buffer.host[:] = fill
        self._recording.run()
        for buffer, fill in zip(self._buffers, fills, strict=True):
            changed = buffer.host != fill
            assert not changed[:_GUARD].any(), "a kernel wrote before its tensor"
            assert not changed[-_GUARD:].any(), "a kernel wrote outside its tensor"
