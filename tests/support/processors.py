"""Runs `cpu` in NumPy, or compiled for some processor with every check on.

Each tensor then ends where an unreadable page begins, and has guard bytes before it. Working
memory starts as NaN, and three threads share even the smallest kernel.
"""

import ctypes
import mmap
import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest

from pumice.array.lazy import offload
from pumice.core import algebra
from pumice.core.features import Processor
from pumice.execution.executor import cpu, tables
from pumice.runtime.cpu import device, host, llvm, pool
from pumice.runtime.device import Buffer, Place
from pumice.runtime.workers import Finished

_HOST = host.processor() or Processor("", "", frozenset())
_AVX2 = frozenset({"avx2", "fma", "f16c"})
PROCESSORS = {
    "cpu": None,
    "compiled": _HOST,
    "avx2": Processor(_HOST.triple, "x86-64-v3", _AVX2),
    "avx-vnni": Processor(_HOST.triple, "x86-64-v3", _AVX2 | {"avxvnni"}),
    "avx512": Processor(_HOST.triple, "x86-64-v4", _AVX2 | {"avx512bw", "avx512dq", "avx512vl"}),
}
PROCESSORS["compiled"] = PROCESSORS[os.environ.get("PUMICE_TEST_PROCESSOR", "compiled")]
COMPILED = [*PROCESSORS][1:]
ARM = {
    "armv8": Processor("aarch64-unknown-linux-gnu", "cortex-a72", frozenset({"neon"})),
    "apple": Processor("arm64-apple-darwin", "apple-m1", frozenset({"neon", "dotprod"})),
}
_GUARD, _POISON = 256, 0xFF
_MOST_GUARDED = 2000  # tensors of one table. Each takes two of a process's mappings.
_protect = ctypes.CDLL(None).mprotect


class _Guarded(Buffer):
    def __init__(self, size):
        length = -(-(size + _GUARD) // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, length + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        end = memory.ctypes.data + length
        assert not _protect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
        self._guard = memory[length - size - _GUARD : length - size]
        super().__init__(size, Place.HOST, end - size, memory[length - size : length])
        self._guard[:] = 0xA5

    def check(self):
        assert (self._guard == 0xA5).all(), "a kernel wrote before its tensor"


class _Table(tables.Table):
    def __init__(self, schedule):
        spots = schedule.arena.spots if len(schedule.arena.spots) <= _MOST_GUARDED else ()
        self.buffers = {n: _Guarded(schedule.room[n]) for n in spots if n not in schedule.flags}
        self.bindings = {}
        super().__init__(schedule)

    def _address(self, tensor, more=0):
        buffer = self.buffers.get(self.schedule.home(tensor))
        return (tables.ZERO, buffer.handle + more) if buffer else super()._address(tensor, more)

    def sized(self, bindings, threads):
        with mock.patch.object(tables, "_SHORTEST_CHUNK", 1e-15):
            sized = super().sized(bindings, threads)
        self.bindings[id(sized)] = bindings
        return sized


class _Executor(cpu.CpuExecutor):
    def _table(self, bound, spent):
        with (
            mock.patch.object(cpu, "Table", _Table),
            mock.patch.object(device, "allocate", _Guarded),
        ):
            return super()._table(bound, spent)

    def _execute(self, replay, frame):
        table, given, moved = replay.table, frame[:], {}
        schedule, bindings = table.schedule, table.bindings[id(replay.sized)]
        for place, tensor in enumerate(schedule.external, tables.EXTERNAL):
            moved[place] = buffer = _Guarded(algebra.evaluate(schedule.lengths[tensor], bindings))
            ctypes.memmove(buffer.handle, given[place], buffer.size)
            frame[place] = buffer.handle
            if tensor in schedule.fresh_outputs:
                buffer.host[:] = _POISON
        with self._lock:  # the table's buffers serve one call at a time
            for buffer in (*table.buffers.values(), *(x.caller._scratch for x in self._idle)):
                buffer.host[:] = _POISON
            super()._execute(replay, frame)
        for buffer in (*table.buffers.values(), *moved.values()):
            buffer.check()
        for (place, buffer), tensor in zip(moved.items(), schedule.external, strict=True):
            if tensor in schedule.device_outputs:
                ctypes.memmove(given[place], buffer.handle, buffer.size)
            else:
                assert ctypes.string_at(given[place], buffer.size) == buffer.host.tobytes()


@contextmanager
def on(profile):
    """Executors that are made meanwhile have that profile. Any other than ours changes nothing."""
    with ExitStack() as stack:
        if profile in PROCESSORS:
            own = PROCESSORS[profile]
            if own and not (_HOST.flags and own.flags <= _HOST.flags):
                pytest.skip(f"this processor cannot run {profile}")
            stack.enter_context(mock.patch.object(host, "processor", lambda: own))
        if profile in COMPILED:
            stack.enter_context(mock.patch("pumice.execution.CpuExecutor", _Executor))
            stack.enter_context(mock.patch.object(host, "usable_threads", lambda: 3))
            stack.enter_context(mock.patch.object(offload, "_LEAST_COMPILED", 0))
        yield


@contextmanager
def only_compiling(processor):
    """Gives a list that gets each kernel's assembly. Nothing may be run."""
    found = []
    assert pool.is_usable()  # its own code is for the host

    def compiled(text, own):
        found.append(llvm.machine_code(text, own, as_assembly=True).decode())
        return llvm.machine_code(text, own)

    with (
        mock.patch.object(host, "processor", lambda: processor),
        mock.patch.object(device, "_compiled", compiled),
        mock.patch.object(device, "_loaded", lambda _: Finished(llvm.Library([], None))),
    ):
        yield found
