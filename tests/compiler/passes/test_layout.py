"""Reductions work on a transposed tensor where it lies, also through a reshape."""

import math
import random
from itertools import pairwise

import numpy as np
import pytest

from pumice import ops
from tests.support.running import Compiled, assert_close, model, normal, reference, session

GROUP_NORMS = {
    "as PyTorch exports it": """size = Shape(c)  rows = Reshape(c, groups)
        normal = InstanceNormalization(rows, one, zero)  back = Reshape(normal, size)
        z = Mul(back, column)""",
    "the operator": "z = GroupNormalization<num_groups = 8>(c, row, row)",
}


@pytest.mark.parametrize("nodes", GROUP_NORMS.values(), ids=GROUP_NORMS)
@pytest.mark.parametrize("sizes", ["2,8,12,10", "n,8,h,w"])
def test_a_group_norm_between_convolutions_stays_channels_last(nodes, sizes):
    source = model(
        f"""(float[{sizes}] x) => (float[a,b,c,d] y) {{
        c = Conv<pads = [1,1,1,1]>(x, w)  {nodes}  y = Conv<pads = [1,1,1,1]>(z, v) }}""",
        w=normal(32, 8, 3, 3),
        v=normal(8, 32, 3, 3),
        groups=np.array([0, 8, -1]),
        one=np.ones(8, np.float32),
        zero=np.zeros(8, np.float32),
        column=normal(32, 1, 1),
        row=normal(32),
    )
    loaded, feed = session(source, "gpu"), {"x": normal(2, 8, 12, 10)}
    assert_close(loaded.run(None, feed)[0], reference(source, feed)[0], 1e-5)
    results = [x for operation in loaded._report(feed).operations for x in operation.results]
    assert "float32[2, 32, 12, 10]" not in results
    assert "float32[2, 1, 1, 8, 4]" in results  # the sums over the picture come first


@pytest.mark.parametrize("seed", range(30))
def test_a_norm_of_a_transposed_and_reshaped_tensor(seed):
    rng = random.Random(seed)
    factors = rng.choices([1, 2, 3, 4, 9], k=6)

    def grouped():
        cuts = [0, *sorted(rng.sample(range(1, 6), rng.randint(1, 3))), 6]
        return [math.prod(factors[a:b]) for a, b in pairwise(cuts)]

    seen, shape = grouped(), tuple(grouped())
    order = rng.sample(range(len(seen)), len(seen))
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    x = normal(*[seen[order.index(axis)] for axis in range(len(seen))], seed=seed)
    gain = normal(*[rng.choice([1, size]) for size in shape])

    def norm(x, gain):
        y = ops.reshape(ops.permute(x, order), shape) * gain
        centered = y - ops.mean(y, axes)
        top = ops.reduce("maximum", centered * centered, axes)
        return ops.reshape(centered / (top + 1), tuple(seen)), top

    y = x.astype(float).transpose(order).reshape(shape) * gain
    centered = y - y.mean(axes, keepdims=True)
    top = (centered**2).max(axes, keepdims=True)
    expected = (centered / (top + 1)).reshape(seen), top
    for pair in zip(Compiled(norm, "gpu")(x, gain), expected, strict=True):
        assert_close(*pair, 1e-5)
