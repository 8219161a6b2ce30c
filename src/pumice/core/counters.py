"""The running totals behind `pumice.stats()`."""

import threading

from pumice.core.interrupts import bury

_lock = threading.RLock()  # re-entrant: a finaliser may count while its thread is counting
_totals = {
    "dispatches": 0,
    "barriers": 0,
    "kernels_compiled": 0,
    "kernels_compiled_ahead": 0,
    "bytes_uploaded": 0,
    "bytes_downloaded": 0,
    "device_bytes": 0,
}


def count(**amounts: int) -> None:
    with _lock:
        for name, amount in amounts.items():
            _totals[name] += amount


def stats() -> dict[str, int]:
    """Totals of GPU work since the process began, and "device_bytes", the memory in use now."""
    bury()
    with _lock:
        return dict(_totals)
