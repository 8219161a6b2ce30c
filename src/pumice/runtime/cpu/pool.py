"""The threads that run a table of commands, with the GIL released. `pool.ll` has their code."""

import ctypes
import os
import sys
import threading
import warnings
from array import array
from functools import cache
from importlib import resources
from typing import Any, NamedTuple, cast

from pumice.codegen.llvm import STOP
from pumice.core import stopping
from pumice.core.dtypes import NDArray
from pumice.core.errors import CompileError
from pumice.core.features import Processor
from pumice.core.interrupts import deferred
from pumice.runtime import cache as disk
from pumice.runtime.cpu import host, llvm
from pumice.runtime.cpu.device import allocate
from pumice.runtime.device import Buffer

MOST_THREADS = 256
_LINES = 128  # the bytes of each part of a pool's state
_PATIENCE = 1 << 15  # the spins after which an idle helper sleeps, in about a millisecond
_POLL_SECONDS = 0.02
_FOLDER = "pipelines"


class _Code(NamedTuple):
    execute: Any
    serve: Any
    copy: int
    give_way: int | None
    library: llvm.Library


def source(processor: Processor) -> str:
    text = resources.files(__package__).joinpath("pool.ll").read_text().replace("STOP", str(STOP))
    pause, types = (
        ("aarch64.hint(i32 1)", "aarch64.hint(i32)")
        if processor.is_arm
        else ["x86.sse2.pause()"] * 2
    )
    return text.replace("PAUSE", f"call void @llvm.{pause}") + f"declare void @llvm.{types}\n"


@cache
def _code() -> _Code:
    processor = cast(Processor, host.processor())
    key = str([text := source(processor), llvm.version(), processor.key]).encode()
    if not (code := disk.read(_FOLDER, key)):
        disk.write(_FOLDER, key, code := llvm.machine_code(text, processor))
    library = llvm.load(code, "execute", "serve", "copy")
    execute, serve, copy = library.addresses
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    return _Code(
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)(execute),
        ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(serve),
        copy,
        ctypes.cast(give_way, ctypes.c_void_p).value,
        library,
    )


@cache
def is_usable() -> bool:
    """A system may forbid a process to make code."""
    try:
        _code()
    except CompileError as error:
        warnings.warn(f"`cpu` runs in NumPy, which is slow: {error}", stacklevel=2)
        return False
    return True


def copying_kernel() -> int:
    """Its workgroups are bytes, and its operands a source and a target."""
    return _code().copy


def _state(threads: int) -> Buffer:
    state = allocate(_LINES * (3 + threads))
    cast(NDArray, state.host).fill(0)
    return state


class _Pool:
    """One call at a time has the helpers. Any other runs on its own thread alone."""

    def __init__(self) -> None:
        self.state, self.lock = _state(MOST_THREADS), threading.Lock()
        self._bells: list[threading.Lock] = []

    def wake(self, helpers: int) -> None:
        while len(self._bells) < helpers:
            arguments = len(self._bells) + 1, threading.Lock(), allocate(host.SCRATCH_BYTES)
            try:
                with deferred():
                    threading.Thread(None, self._help, "pumice-cpu", arguments, daemon=True).start()
                    self._bells.append(arguments[1])
            except RuntimeError:  # Python is exiting, or the process may have no more threads
                break
        for bell in self._bells[:helpers]:
            if bell.locked():
                bell.release()

    def _help(self, number: int, bell: threading.Lock, scratch: Buffer) -> None:
        code = _code()
        while bell.acquire():
            code.serve(self.state.handle, number, _PATIENCE, scratch.handle, code.give_way)


class Caller:
    """The memory that a calling thread needs of its own."""

    def __init__(self) -> None:
        self._scratch, self._state = allocate(host.SCRATCH_BYTES), _state(1)

    def run(self, frame: "array[int]", table: "array[int]", threads: int) -> None:
        code, pool, (start, count), has_pool = _code(), _pool, table.buffer_info(), [False]
        given = frame.buffer_info()[0], start, start + count * table.itemsize
        rest = self._scratch.handle, code.give_way
        if threads == 1:
            return cast(None, code.execute(*given, self._state.handle, 1, *rest))
        try:
            has_pool += map(pool.lock.acquire, [False])  # in C, so no interrupt can lose the lock
            if has_pool[-1]:
                pool.wake(threads - 1)
                return cast(None, code.execute(*given, pool.state.handle, threads, *rest))
        finally:
            if has_pool[-1]:
                pool.lock.release()
        return self.run(frame, table, 1)

    def run_long(self, frame: "array[int]", table: "array[int]", threads: int) -> None:
        """On another thread, so that Ctrl-C can reach this one and end the work."""
        running, has_started = threading.Lock(), False
        running.acquire()
        errors: list[BaseException] = []

        def work() -> None:
            try:
                self.run(frame, table, threads)
            except BaseException as error:
                errors.append(error)
            finally:
                running.release()

        thread = threading.Thread(target=work, name="pumice-cpu", daemon=True)
        try:
            with deferred():
                try:
                    thread.start()
                    has_started = True
                except RuntimeError:
                    work()
            while not running.acquire(timeout=_POLL_SECONDS):
                stopping.poll()
        except BaseException:
            with deferred():
                frame[STOP] = 1
                if has_started:
                    thread.join()
            raise
        if errors:
            raise errors[0]


def _start_over() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_over)
