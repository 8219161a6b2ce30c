"""Runs a compiled structure on the data of its leaves. A step also replaces some of those."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from pumice.array.lazy.compiling import Compiled, executor_of
from pumice.array.lazy.tape import Dims, Node
from pumice.core.dtypes import NDArray
from pumice.core.interrupts import deferred
from pumice.execution.executor.calls import Donation
from pumice.execution.executor.cpu import CpuExecutor
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.segments import BoundSegment
from pumice.execution.executor.uncompiled import NumpyExecutor
from pumice.execution.trace.progress import Progress
from pumice.graph.overwriting import Overwriting
from pumice.runtime import outcomes, ownership
from pumice.runtime.arrays import Data, DeviceArray, on_device, require_valid
from pumice.runtime.device import DeviceInfo

MOST_ON_HOST = 256
"""The bytes up to which data travels with each call, and is not worth memory on a device."""

_LONGEST_IN_PLACE, _NUMPY_SLOWDOWN = 0.05, 8  # seconds at the peak rates, and a factor of those
lock = threading.RLock()
"""Over the nodes' fields, and over a run only if that writes over a leaf."""

Commit = Callable[[list[Data], BoundSegment], None]
Unneeded = Callable[[], Sequence[bool]]
"""It tells for each leaf whether that dies once the results are taken."""


@dataclass
class _Steps:
    """Those of one thread on one device."""

    running: DeviceArray
    """False, for a step that follows none in flight."""
    halted: Data | None = None
    """What the last step gave."""
    reports: int = 0


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps = WeakKeyDictionary[GpuExecutor, _Steps]()


_thread = _Thread()


def move(data: Data, device: DeviceInfo) -> Data:
    """`data` as `device` keeps it."""
    if isinstance(data, np.ndarray) and data.nbytes <= MOST_ON_HOST:
        return data
    return on_device(data, executor_of(device).device)


def _bind(program: Compiled, leaves: Sequence[Node], sizes: Dims) -> tuple[BoundSegment, Progress]:
    if (device := program.device).kind != "cpu":
        home = executor_of(device).device
        for leaf in leaves:
            if leaf.shape and not (type(leaf.data) is DeviceArray and leaf.data._device is home):
                leaf.data = move(cast(Data, leaf.data), device)
    data: list[Any] = [leaf.data for leaf in leaves]
    function, inputs = program.bind(data + [np.array(False)] * program.is_step, sizes)
    progress = Progress(function.executor, inputs)
    return function.last_segment((), progress), progress


def run(
    program: Compiled,
    leaves: Sequence[Node],
    sizes: Dims,
    commit: Commit,
    unneeded: Unneeded | None,
    *,
    reads_first: bool = False,
) -> None:
    """`commit` takes the results."""
    bound, progress = _bind(program, leaves, sizes)
    executor, data = progress.executor, progress.data
    if program.replaces and not program.is_step:
        finish_steps()
    if isinstance(executor, CpuExecutor):
        _on_cpu(program, executor, bound, data, commit, unneeded)
    elif not isinstance(executor, GpuExecutor):
        _in_numpy(program, cast(NumpyExecutor, executor), bound, data, commit, unneeded)
    elif program.is_step or (unneeded and executor.plan(bound.segment).overwritten):
        _in_place(program, executor, bound, data, commit, unneeded)
    else:
        staying = frozenset(range(reads_first, len(bound.segment.outputs)))
        commit(executor.run(bound, data, staying), bound)


def _dying(program: Compiled, positions: Iterable[int], unneeded: Unneeded | None) -> list[int]:
    """Those of the inputs whose leaves die with this run."""
    count = len(program.arrays) - program.is_step
    if not (unneeded and (arrays := [i for i in positions if i < count])):
        return []
    dies = unneeded()
    return [i for i in arrays if dies[program.arrays[i]]]


def _on_cpu(
    program: Compiled,
    executor: CpuExecutor,
    bound: BoundSegment,
    data: list[Data],
    commit: Commit,
    unneeded: Unneeded | None,
) -> None:
    """Kernels cannot undo their writes, so only a short run that cannot fail writes over a leaf.

    Any other copies the leaf, unless that would take longer than the work does in NumPy.
    """
    plan, nothing = executor.plan(bound.segment), frozenset[int]()
    if olds := frozenset(plan.replaced.values()):
        seconds = executor.seconds(bound, olds)
        if seconds < _LONGEST_IN_PLACE and not plan.has_checks:
            with lock:
                if spent := ownership.own_host_memory(data, _dying(program, olds, unneeded)):
                    executor.seconds(bound, spent)
                    with deferred():
                        return commit(executor.run(bound, data, nothing, spent), bound)
        elif bound.segment.has_updates and _NUMPY_SLOWDOWN * seconds < executor.seconds(
            bound, nothing
        ):
            return _in_numpy(program, executor.numpy, bound, data, commit, unneeded)
    results = executor.run(bound, data, frozenset())
    with deferred():
        commit(results, bound)


def _in_numpy(
    program: Compiled,
    executor: NumpyExecutor,
    bound: BoundSegment,
    data: list[Data],
    commit: Commit,
    unneeded: Unneeded | None,
) -> None:
    if not bound.segment.has_updates:
        results = executor.run(bound, data, frozenset())
        with deferred():
            return commit(results, bound)

    def run_over(spent: Iterable[int]) -> None:
        overwriting = Overwriting(cast(NDArray, data[i]) for i in spent)
        try:
            results = executor.run(bound, data, frozenset(), overwriting)
            with deferred():
                overwriting.keep()
                commit(results, bound)
        finally:
            overwriting.undo()

    with lock:
        if spent := ownership.own_host_memory(data, _dying(program, range(len(data)), unneeded)):
            return run_over(spent)
    run_over(())


def _in_place(
    program: Compiled,
    executor: GpuExecutor,
    bound: BoundSegment,
    data: list[Data],
    commit: Commit,
    unneeded: Unneeded | None,
) -> None:
    plan, everything = executor.plan(bound.segment), frozenset(range(len(bound.segment.outputs)))
    is_guarded, steps = program.is_step and plan.results[0] is not None, None
    if program.is_step:
        steps = _begin_step(executor, data, len(program.arrays) - 1, is_guarded)

    def finish(results: list[Data]) -> None:
        if steps and is_guarded:
            steps.halted = results[0]
        commit(results[program.is_step :], bound)

    if program.is_step and plan.has_checks and not is_guarded:
        require_all(results := executor.run(bound, data, everything))
        with deferred():
            return finish(results)
    with lock:
        spent = ownership.own_memory(data, _dying(program, plan.overwritten, unneeded))
        kept = (0, *program.updates) if is_guarded else ()
        executor.run(bound, data, everything, Donation(spent, finish, kept))


def _begin_step(executor: GpuExecutor, data: list[Data], place: int, is_guarded: bool) -> _Steps:
    """Raise what earlier work has found. Wait for the checks that the device cannot act on."""
    if (steps := _thread.steps.get(executor)) is None:
        running = cast(DeviceArray, on_device(np.array(False), executor.device))
        steps = _thread.steps[executor] = _Steps(running)
    thread, last = threading.current_thread(), cast(DeviceArray | None, steps.halted)
    before = last._check[0] if last and last._check else None
    if before and (not is_guarded or steps.reports != outcomes.Fault.reports):
        before.wait()
    steps.reports = outcomes.Fault.reports
    for outcome in {x._check[0] for x in data if isinstance(x, DeviceArray) and x._check}:
        if not (is_guarded and outcome.is_step and outcome.thread is thread):
            outcome.wait()
    executor.device.timeline.poll()
    data[place] = last if last and before and before.is_pending else steps.running
    outcomes.raise_unreported(thread)
    return steps


def finish_steps() -> None:
    """For a step that the device cannot halt: wait for this thread's, and raise their error."""
    for steps in list(_thread.steps.values()):
        if isinstance(steps.halted, DeviceArray) and steps.halted._check:
            steps.halted._check[0].wait()
    outcomes.raise_unreported(threading.current_thread())


def require_all(results: Sequence[Data | None]) -> None:
    """Wait for their checks, and raise if one has failed."""
    if checks := [x._check for x in results if isinstance(x, DeviceArray) and x._check]:
        if any(outcome.spoiled(position) for outcome, position in checks):
            outcomes.raise_unreported(threading.current_thread())
        for data in results:
            require_valid(data)
