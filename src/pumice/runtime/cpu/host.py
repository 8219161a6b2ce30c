"""What this machine's processor can do, and how much of it this process may use."""

import math
import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from pumice.core.dtypes import FLOATS
from pumice.core.features import Features, Processor
from pumice.core.performance import Performance

SCRATCH_BYTES = 1 << 20
"""Those of a thread, for the shared arrays of a kernel."""
_NEEDED = {"avx2", "fma", "f16c"}, {"neon"}
_CLOCK, _BANDWIDTH = 2.5e9, 15e9  # of one core, mostly from its caches
_LEAST_LLVMLITE = 0, 50
_CGROUPS = Path("/sys/fs/cgroup")


@cache
def has_compiler() -> bool:
    """Another package may have brought an llvmlite that is too old."""
    try:
        import llvmlite
    except ImportError:
        return False
    return tuple(map(int, re.findall(r"\d+", llvmlite.__version__)[:2])) >= _LEAST_LLVMLITE


@cache
def processor() -> Processor | None:
    """None without llvmlite, and for a processor that we generate no code for."""
    if not has_compiler():
        return None
    from llvmlite import binding

    triple, offered = binding.get_process_triple(), binding.get_host_cpu_features()
    flags = {name for name, is_there in offered.items() if is_there}
    flags |= {"neon"} if triple.startswith(("aarch64", "arm64")) else set()
    found = Processor(
        triple, binding.get_host_cpu_name(), frozenset(flags), frozenset(offered) - flags
    )
    return found if any(flags >= needed for needed in _NEEDED) else None


def features(own: Processor, threads: int) -> Features:
    rates, bandwidth = (2 * own.lanes, own.lanes, 2 * own.lanes, 0), _BANDWIDTH * threads
    sizes = own.lanes, own.registers, SCRATCH_BYTES
    return Features(
        Performance("CPU", threads, _CLOCK, bandwidth, *rates, *sizes, dispatch=0, unrolled=0),
        max_threads=1024,
        max_groups=2**31 - 1,
        shared_bytes=SCRATCH_BYTES,
        argument_bytes=4096,
        max_bindings=64,
        max_allocation=2**34 - 256,
        unified_memory=True,
        strict_floats=frozenset(FLOATS),
        rounds_float16=True,
        subgroup_size=own.lanes,
        wide_atomics=True,
        float_atomics=True,
        byte_dots=True,
        processor=own,
    )


def usable_threads() -> int:
    """The least of the process's affinity, its CPU quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = [cores or 1, *_quotas(), *([int(wanted)] if wanted.isdecimal() else [])]
    return max(1, min(limits))


@cache
def _quotas() -> list[int]:
    """In cores, for this process's control group and for those around it."""
    groups, found = ["/"], []
    with suppress(OSError):
        groups += [x.split(":", 2)[2] for x in Path("/proc/self/cgroup").read_text().splitlines()]
    for group in {x for name in groups for x in (Path(name), *Path(name).parents)}:
        own, old = (root / str(group).lstrip("/\\") for root in (_CGROUPS, _CGROUPS / "cpu"))
        for files in [own / "cpu.max"], [old / "cpu.cfs_quota_us", old / "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # it has none
                quota, period = (int(x) for file in files for x in file.read_text().split())
                found += [math.ceil(quota / period)] * (quota > 0)
    return found
