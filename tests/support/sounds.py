"""Compares `pumice.audio` with references that are computed in float64."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.arrays import assert_same

TOLERANCES = {"float32": 1e-6, "float64": 1e-12}
"""Relative L2 errors. docs/audio.md states them."""

both_dtypes = pytest.mark.parametrize("dtype", list(TOLERANCES))


def on_cpu(x):
    return xp.asarray(x, device="cpu")


def assert_agrees(result, expected, dtype, tolerances=TOLERANCES):
    """`dtype` is that of the signal."""
    wanted = np.result_type(dtype, np.complex64) if np.iscomplexobj(expected) else dtype
    assert_same(result, np.asarray(expected).astype(wanted), tolerances[dtype])


def assert_refused(name, cause, call):
    with pytest.raises(pumice.Error, match=f"^{name}: .*{cause}"):
        call()
