"""Times the ways to launch a user's kernel."""

import timeit
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from pumice.array.core.ndarray import Array
from pumice.array.functions import reductions
from pumice.array.functions.elementwise import isfinite
from pumice.array.functions.reductions import allclose, array_equal
from pumice.array.functions.searching import where
from pumice.array.lazy import execution
from pumice.core import dtypes
from pumice.core.errors import InputError, KernelError, UnsupportedError
from pumice.runtime.outcomes import synchronize

Run = Callable[[Mapping[str, Any]], list[Array]]

_REPEATS = 7
_TOLERANCES = {8: 1e-10, 4: 1e-4, 2: 1e-2}  # by itemsize: candidates may sum in different orders


def _computed(run: Run, candidate: Mapping[str, Any]) -> list[Array]:
    results = run(candidate)
    execution.compute_checked([x.node for x in results])
    synchronize()
    return results


def _agree(a: Array, b: Array) -> bool:
    if not dtypes.is_float(a.dtype) or not a.size:
        return array_equal(a, b)
    scale = reductions.max(where(isfinite(a), abs(a), 0))
    return allclose(a, b, 0, _TOLERANCES[a.itemsize] * scale, equal_nan=True)


def fastest(name: str, run: Run, candidates: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    timed: list[tuple[float, dict[str, Any]]] = []
    expected, lack = None, None
    for candidate in map(dict, candidates):
        try:
            results = _computed(run, candidate)
        except UnsupportedError as error:
            lack = error
            continue
        if not all(map(_agree, expected := expected or results, results)):
            raise KernelError(f"{name}: {timed[0][1]} and {candidate} give different results")
        once = partial(_computed, run, candidate)
        timed.append((min(timeit.repeat(once, number=1, repeat=_REPEATS)), candidate))
    if not timed:
        raise lack or InputError(f"{name}: there are no candidates to tune")
    return min(timed, key=lambda pair: pair[0])[1]
