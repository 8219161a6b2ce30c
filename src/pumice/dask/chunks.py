"""Dask arrays whose chunks are `pumice.array.Array`s, and what Dask must know of those."""

import os
import uuid
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.array.dispatch import percentile_lookup
from dask.sizeof import sizeof
from dask.tokenize import normalize_token
from distributed import shuffle

import pumice.array as xp
from pumice.core.errors import ArgumentError
from pumice.dask import eager

_IMPORT = uuid.uuid4().hex
_DASKS_SHUFFLE = shuffle.rechunk_p2p


def from_numpy(x: da.Array, /) -> da.Array:
    """The same, with each chunk a `pumice.array.Array` on the device of the worker that has it."""
    _require_dask("from_numpy", x)
    if holds_ours(x):
        return x
    return cast(da.Array, x.map_blocks(xp.asarray, meta=xp.asarray(x._meta)))


def to_numpy(x: da.Array, /) -> da.Array:
    """The same, with each chunk a NumPy array."""
    _require_dask("to_numpy", x)
    meta = np.empty((0,) * x.ndim, x.dtype)
    return cast(da.Array, x.map_blocks(np.asarray, meta=meta))


def holds_ours(x: da.Array) -> bool:
    return isinstance(x._meta, xp.Array)


def _require_dask(name: str, x: Any) -> None:
    if not isinstance(x, da.Array):
        raise ArgumentError(
            f"{name}: x must be a Dask array, got {type(x).__name__}; "
            "`dask.array.from_array` makes one"
        )


def _token(x: xp.Array) -> tuple[Any, ...]:
    """A node never changes, so its number stands for its elements, and nothing is downloaded."""
    elements = (_IMPORT, os.getpid(), x.node.serial) if x.size else None
    return "pumice", x.shape, x.dtype.name, x.device, elements


def _shuffled(x: da.Array, *args: Any, **options: Any) -> da.Array:
    """Dask picks this for a large `rechunk` on a cluster, and it moves only the host's buffers."""
    if not holds_ours(x):
        return _DASKS_SHUFFLE(x, *args, **options)
    return from_numpy(_DASKS_SHUFFLE(to_numpy(x), *args, **options))


da.register_chunk_type(xp.Array)
normalize_token.register(xp.Array, _token)
percentile_lookup.register(xp.Array, percentile_lookup.dispatch(np.ndarray))
sizeof.register(xp.Array, lambda x: x.nbytes)
shuffle.rechunk_p2p = _shuffled
eager.install()
