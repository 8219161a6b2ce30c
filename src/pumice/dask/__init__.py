"""Pumice past one machine: inference over Dask's collections, and Dask arrays of our chunks."""

try:
    import dask.array  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("pumice.dask needs `pip install 'dask[array,distributed]'`") from error

from pumice.dask.bar import progress
from pumice.dask.chunks import from_numpy, to_numpy
from pumice.dask.inference import run

__all__ = ["from_numpy", "progress", "run", "to_numpy"]
