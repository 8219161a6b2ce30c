"""Keeps windows and filter banks on their devices between calls."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable

from pumice import array as xp
from pumice.array.core.ndarray import Array
from pumice.array.lazy.tape import MEBIBYTE
from pumice.core.dtypes import DType, NDArray

_MOST_TABLES = 256
_MOST_BYTES = 128 * MEBIBYTE

_kept: OrderedDict[Hashable, Array] = OrderedDict()
_lock = threading.Lock()


def table(make: Callable[..., NDArray], *settings: Hashable, dtype: DType, device: str) -> Array:
    """`make(*settings)`. Callers share the array, so it must not reach a user uncopied."""
    key = (make, settings, dtype, device)
    with _lock:
        if key in _kept:
            _kept.move_to_end(key)
            return _kept[key]
    made = xp.asarray(make(*settings), dtype, device=device)
    with _lock:
        held = made.nbytes + sum(x.nbytes for x in _kept.values())
        while _kept and (held > _MOST_BYTES or len(_kept) >= _MOST_TABLES):
            held -= _kept.popitem(last=False)[1].nbytes
        _kept[key] = made
    return made
