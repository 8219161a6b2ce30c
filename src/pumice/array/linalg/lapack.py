"""On `cpu`, NumPy's LAPACK takes the factorisations that it has, unless they are being traced."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pumice.array.core.conversion import from_host_work
from pumice.array.core.ndarray import Array
from pumice.array.lazy import offload, tracing
from pumice.array.lazy.programs import walk


def by_lapack(
    name: str, function: Callable[..., Any], recorded: Sequence[Array], *operands: Array
) -> Sequence[Array] | None:
    """`function` in the place of the work behind `recorded`.

    It leaves to that work all that fails or is not finite, so that errors are the same everywhere.
    """
    if tracing.outermost() or recorded[0].dtype.char not in "fdFD":
        return None
    roots = [x.node for x in recorded]
    if offload.choose(roots, *walk(roots)).device.kind != "cpu":
        return None
    given = [*map(np.asarray, operands)]
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):
        found = found if isinstance(found := function(*given), tuple) else (found,)
        if all(np.isfinite(x).all() for x in (*given, *found)):
            device, reason = recorded[0].device, f"{name} ran in LAPACK on the host"
            return [from_host_work(np.asarray(x), device, reason) for x in found]
    return None
