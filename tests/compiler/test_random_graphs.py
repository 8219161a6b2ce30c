"""Random graphs: fused, unfused and on `cpu`, against the same steps in NumPy's float64."""

import os
import random

import numpy as np
import pytest

from pumice import ops
from pumice.core import sizes
from pumice.core.dtypes import INT64
from pumice.graph.host import host_sizes, keeping
from pumice.graph.loops import repeat
from pumice.ops.indexing import scatter
from pumice.ops.scan import scan
from pumice.ops.sorting import argsort
from tests.support.running import Compiled, normal
from tests.support.sweeps import covering

SEEDS = range(int(os.environ.get("PUMICE_TEST_GRAPHS", "40")))


def draw(rng, arrays):
    """One step on earlier results: what it does to the list of values, and to that of arrays."""
    i = max(rng.randrange(len(arrays)) for _ in range(3))
    shape, rank = arrays[i].shape, arrays[i].ndim
    axis, last = rng.randrange(rank), rank - 1
    axes = tuple(sorted(rng.sample(range(rank), rng.randint(1, rank))))
    order = tuple(rng.sample(range(rank), rank))
    step, before, after = rng.choice([1, 2, -1, -3]), rng.randint(0, 2), rng.randint(0, 4)
    widths = [(before, after) if other == axis else (0, 0) for other in range(rank)]
    seed = rng.randrange(1000)

    j = rng.choice([k for k, x in enumerate(arrays) if fits(x.shape, shape)])
    twin = rng.choice([k for k, x in enumerate(arrays) if x.shape == shape])
    scale = normal(*[n if a == axis else 1 for a, n in enumerate(shape)], seed=seed)
    weights = normal(shape[-1], rng.choice([2, 8, 13]), seed=seed) / np.float32(shape[-1] ** 0.5)
    picks = np.random.default_rng(seed).integers(-shape[axis], shape[axis], rng.choice([1, 4, 5]))

    def sliced(x):
        size = x.shape[axis]
        return ops.slice_axis(x, axis, *((size // 3, size) if step > 0 else (size - 1, -1)), step)

    def merged(x):
        return (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])

    def centered(x):
        return x - x.mean(axes, keepdims=True)

    def scattered(x):
        x = x.copy()
        np.add.at(x, (*[slice(None)] * axis, picks), x.take(picks[::-1], axis))
        return x

    def looped(x, y):
        def step(number, states):
            return [ops.sigmoid(states[0]) + y * 0.5], [states[0] * ops.convert(number, x.dtype)]

        (last,), (stacked,) = repeat(3, [x], step)
        return last + ops.reduce("add", stacked, [0], keepdims=False)

    def looped_arrays(x, y):
        states = [x]
        for _ in range(3):
            states.append(1 / (1 + np.exp(-states[-1])) + y * 0.5)
        return states[3] + states[1] + 2 * states[2]

    def cut(values):
        """Ends a segment, which keeps some of the values and computes the others again."""
        with keeping(lambda: values[seed % 2 :: 2]):
            count = ops.reduce("add", ops.cast(values[i] < 1e30, INT64), range(rank))
            return values[j] * (host_sizes(count)[0] // sizes.product(values[i].shape))

    key = (*[slice(None)] * axis, slice(shape[axis] // 3 if step > 0 else None, None, step))
    flipped = (*shape[::-1],)
    steps = [
        (lambda v: v[i] + v[j], lambda a: a[i] + a[j]),
        (lambda v: v[j] * 0.5 - v[i], lambda a: a[j] * 0.5 - a[i]),
        (lambda v: ops.maximum(v[i], v[j]), lambda a: np.maximum(a[i], a[j])),
        (lambda v: ops.sigmoid(v[i]) * v[j], lambda a: a[j] / (1 + np.exp(-a[i]))),
        (lambda v: v[i] * ops.constant(scale), lambda a: a[i] * scale),
        (lambda v: ops.elementwise("tanh", v[i] + 1), lambda a: np.tanh(a[i] + 1)),
        (lambda v: ops.permute(v[i], order), lambda a: a[i].transpose(order)),
        (lambda v: ops.reshape(v[i], v[i].shape[::-1]), lambda a: a[i].reshape(flipped)),
        (lambda v: sliced(v[i]), lambda a: a[i][key]),
        (
            lambda v: ops.pad(v[i], widths, before),
            lambda a: np.pad(a[i], widths, constant_values=before),
        ),
        (
            lambda v: ops.concat([v[i], v[twin], v[i]][: 2 + after % 2], axis),
            lambda a: np.concatenate([a[i], a[twin], a[i]][: 2 + after % 2], axis),
        ),
        (lambda v: ops.take(v[i], ops.constant(picks), axis), lambda a: a[i].take(picks, axis)),
        (lambda v: ops.mean(v[i] + 1, axes), lambda a: (a[i] + 1).mean(axes, keepdims=True)),
        (lambda v: ops.reduce("maximum", v[i], axes), lambda a: a[i].max(axes, keepdims=True)),
        (lambda v: v[i] - ops.mean(v[i], axes) + 1, lambda a: centered(a[i]) + 1),
        (
            lambda v: ops.softmax(v[i], axes),
            lambda a: np.exp(centered(a[i])) / np.exp(centered(a[i])).sum(axes, keepdims=True),
        ),
        (lambda v: ops.matmul(v[i], ops.constant(weights)) + 1, lambda a: a[i] @ weights + 1),
        (lambda v: scan("maximum", v[i], axis), lambda a: np.maximum.accumulate(a[i], axis)),
        (
            lambda v: ops.take_along_axis(v[i], argsort(v[i], axis), axis),
            lambda a: np.sort(a[i], axis),
        ),
        (
            lambda v: scatter(
                v[i],
                [ops.constant(picks)],
                ops.take(v[i], ops.constant(picks[::-1]), axis),
                axis,
                function="add",
            ),
            lambda a: scattered(a[i]),
        ),
        (lambda v: looped(v[i], v[j]), lambda a: looped_arrays(a[i], a[j])),
        (cut, lambda a: a[j]),
    ]
    if axis < last:
        steps.append(
            (lambda v: ops.reshape(v[i], merged(v[i])), lambda a: a[i].reshape(merged(a[i])))
        )
    if rank < 4:
        steps.append(
            (lambda v: ops.expand_dims(v[i], [axis]), lambda a: np.expand_dims(a[i], axis))
        )
    return rng.choice(steps)


def fits(small, shape):
    pairs = zip(small[::-1], shape[::-1], strict=False)
    return len(small) <= len(shape) and all(a in (1, b) for a, b in pairs)


def random_graph(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 5, 8, 12]) for _ in range(rng.randint(2, 4))]
    inputs = [normal(*shape, seed=seed), normal(*shape[1:], seed=seed + 1)]
    arrays, steps = [x.astype(np.float64) for x in inputs], []
    for _ in range(rng.randint(4, 22)):
        on_values, on_arrays = draw(rng, arrays)
        if (result := on_arrays(arrays)).size < 20_000:
            arrays.append(result)
            steps.append(on_values)
    kept = sorted({len(arrays) - 1, len(arrays) - 2, *rng.sample(range(len(arrays)), 2)})

    def build(*inputs):
        values = list(inputs)
        for step in steps:
            values.append(step(values))
        return [values[k] for k in kept]

    return build, inputs, [arrays[k] for k in kept]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("profile", "options"),
    [
        ("cpu", {"symbolic": True}),
        ("compiled", {}),
        ("avx2", {"symbolic": True}),
        ("gpu", {}),
        ("gpu", {"optimize": False}),
        ("small", {"symbolic": True}),
        ("wide", {}),
    ],
    ids=["cpu", "compiled", "avx2-symbolic", "fused", "unfused", "small-symbolic", "wide"],
)
@covering("seed", "profile options")
def test_random_graph(seed, profile, options):
    build, inputs, expected = random_graph(seed)
    for result, right in zip(Compiled(build, profile, **options)(*inputs), expected, strict=True):
        np.testing.assert_allclose(result, right, rtol=2e-5, atol=2e-5, strict=False)
        assert result.shape == right.shape
