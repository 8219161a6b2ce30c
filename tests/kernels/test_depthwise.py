"""Convolutions with small groups, in runs of every length, against `cpu` in float64."""

import random
from unittest import mock

import numpy as np
import pytest

from pumice import ops
from pumice.kernels.depthwise import DepthwiseTemplate, Run
from pumice.kernels.template import Option
from pumice.ops.nn.windows import Sliding, conv
from tests.support.running import Compiled, assert_close, normal

GROUPS = [(8, 1, 1), (5, 1, 1), (4, 1, 2), (3, 4, 4), (2, 8, 8), (3, 2, 3), (2, 4, 6), (3, 4, 3)]
"""Their number, and the channels and the features of each."""


@pytest.mark.parametrize("pixels", [1, 4])
@pytest.mark.parametrize("seed", range(2 * len(GROUPS)))
def test_any_window_and_any_small_group(seed, pixels):
    rng, (groups, depth, features) = random.Random(seed), GROUPS[seed % len(GROUPS)]
    rank, dtype = rng.choice([1, 2, 2, 3]), rng.choice(["float16", "float32"])
    extents, strides, dilations = (
        tuple(rng.choices(options, k=rank)) for options in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    padding = tuple((rng.randint(0, 2), rng.randint(0, 2)) for _ in range(rank))
    x = normal(2, groups * depth, *rng.choices(range(9, 15), k=rank), dtype=dtype)
    x[0, 0, ...] = np.nan  # which must stay within its group
    weights = normal(groups * features, depth, *extents, dtype=dtype, seed=1)

    def layer(x):
        x = ops.reshape(x, (x.shape[0], groups * depth, *x.shape[2:]))
        filters = ops.constant(weights.astype(x.dtype))
        return conv(x, filters, Sliding(extents, strides, dilations, padding), groups) * 2 + 1

    compiled = Compiled(layer, rng.choice(["gpu", "small"]), symbolic=rng.random() < 0.5)
    with mock.patch.object(DepthwiseTemplate, "options", return_value=[Option(Run(pixels))]):
        assert_close(compiled(x), Compiled(layer, "cpu")(x.astype(np.float64)))
        assert "depthwise" in compiled.kernels(x)
