"""Every primitive's gradient, against finite differences."""

import inspect

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import ops
from pumice.array.core.recording import record
from pumice.autodiff.elementwise import VJPS
from pumice.graph import primitives as p
from pumice.graph.functions import FUNCTIONS, REDUCTIONS
from pumice.graph.loops import repeat
from pumice.graph.value import apply
from pumice.ops.arithmetic import optimization_barrier as barrier
from pumice.ops.fourier import fft
from pumice.ops.indexing import scatter
from pumice.ops.scan import scan
from tests.support import slopes
from tests.support.arrays import sample

ROWS = ops.constant(np.array([2, 0, 2, -1, 9]))
CHOSEN = ops.constant(np.array([True, True, True, True, False]))
DOMAINS = {
    **dict.fromkeys(["sqrt", "log", "log2", "log10", "power"], (0.2, 3)),
    **dict.fromkeys(["asin", "acos", "atanh", "log1p", "tan"], (-0.9, 0.9)),
    "acosh": (1.1, 4),
}


def on_values(build):
    return lambda *arrays: record(build, *arrays, name="case")


def test_each_function_of_floats_has_a_gradient():
    assert set(VJPS) == {n for n, x in FUNCTIONS.items() if "f" in x.kinds and not x.is_test}


@pytest.mark.parametrize("name", sorted(set(VJPS) - {"where"}))
def test_elementwise(name):
    operands = np.random.default_rng(0).uniform(*DOMAINS.get(name, (-3, 3)), (len(VJPS[name]), 9))
    slopes.check(on_values(lambda *x: ops.elementwise(name, *x)), *operands)


def windows(extents, strides, dilations):
    return lambda x: apply(p.Window((0, 1)[: len(extents)], extents, strides, dilations), x)


def conv(strides, dilations, padding, groups=1):
    def build(x, w):
        return ops.conv(
            x, w, ops.Sliding((*map(int, w.shape[2:]),), strides, dilations, padding), groups
        )

    return build


def scattering(function):
    return lambda x, updates: scatter(x, [ROWS], updates, 1, function=function, mask=CHOSEN)


def recurrence(h, w, xs):
    def step(i, states):
        (h,) = states
        h = ops.elementwise("tanh", ops.matmul(h, w) + ops.take(ops.permute(xs, (1, 0, 2)), i, 0))
        return [h], [h * ops.take(ops.reshape(w, (9,)), i, 0)]

    (last,), (stack,) = repeat(4, [h], step)
    return stack + last


def nested(x, w):
    def outer(_, states):
        return repeat(2, states, lambda _, inner: ([ops.sigmoid(inner[0] * w) + states[0]], []))

    return repeat(3, [x], outer)[0][0]


CASES = {
    "stretch": (lambda x: apply(p.Stretch(1, 3), x), (2, 4, 2)),
    "deviations": (lambda x: apply(p.Deviations("add", (0, 2)), x), (3, 4, 2)),
    "where": (lambda a, b: ops.where(a < b, a * a, b), 7, 7),
    "barrier": (lambda x: apply(p.OptimizationBarrier(), x) * barrier(ops.constant(2.0)), 3),
    "reshape": (lambda x: ops.reshape(x, (x.shape[1], x.shape[0])), (2, 3)),
    "permute": (lambda x: ops.permute(x, (2, 0, 1)), (2, 3, 4)),
    "broadcast": (lambda x: ops.broadcast_to(x, (2, x.shape[0], 4)), (3, 1)),
    "slice": (lambda x: ops.slice_axis(x, 1, 1, 4), (2, 6)),
    "slice with steps": (lambda x: ops.slice_axis(x, 0, 1, 9, 3), (10, 2)),
    "slice backwards": (lambda x: ops.slice_axis(x, 0, 8, 0, -3), 10),
    "update": (lambda x, new: apply(p.UpdateSlice((1, 0)), x * x, new), (4, 3), (2, 2)),
    "pad": (lambda x, fill: ops.pad(x, [(1, 2), (-1, 3)], fill), (2, 3), ()),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), (2, 3), (2, 2)),
    "windows apart": (windows((2, 2), (2, 3), (1, 1)), (5, 6)),
    "windows that overlap": (windows((3, 2), (2, 1), (1, 2)), (8, 5)),
    "many windows that overlap": (windows((6,), (2,), (2,)), (18, 2)),
    "gather": (lambda x: ops.gather(x, [ops.slice_axis(ROWS, 0, 0, 4)], 1), (2, 4, 2)),
    **{f"scatter {f}": (scattering(f), (2, 4, 2), (2, 5, 2)) for f in (None, *REDUCTIONS)},
    **{f"reduce {f}": (lambda x, f=f: ops.reduce(f, x, [0, 2]), (2, 3, 2)) for f in REDUCTIONS},
    **{f"scan {f}": (lambda x, f=f: scan(f, x, 0), (6, 2)) for f in REDUCTIONS},
    "fourier": (fft, (2, 6, 2)),
    "matmul": (ops.matmul, (2, 5, 3), (2, 3, 5)),
    "matmul by a transpose": (lambda a, b: ops.matmul(a, ops.transpose(b)), (5, 3), (6, 3)),
    "conv": (conv((1, 1), (1, 1), ((1, 1), (1, 1))), (2, 2, 4, 3), (5, 2, 3, 3)),
    "conv with strides": (conv((2, 3), (1, 2), ((1, 0), (3, 1))), (1, 2, 7, 6), (2, 2, 3, 2)),
    "conv that skips": (conv((2,), (1,), ((0, 0),)), (2, 3, 6), (2, 3, 1)),
    "conv in groups": (conv((2,), (2,), ((2, -1),), 2), (2, 4, 9), (6, 2, 2)),
    "depthwise conv": (conv((1,), (1,), ((1, 1),), 3), (2, 3, 4), (3, 1, 3)),
    "loop": (recurrence, (2, 3), (3, 3), (2, 4, 3)),
    "nested loops": (nested, 3, 3),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_primitive(name, device):
    if name == "scatter None" and device != "cpu":
        pytest.skip("which of two updates wins is open, so the differences on cpu say nothing")
    build, *shapes = CASES[name]
    slopes.check(on_values(build), *shapes, device=device)


def test_the_cases_cover_the_primitives():
    seen = set()

    def spying(build):
        def spy(*operands):
            result = build(*operands)
            seen.update(type(x.primitive) for x in pumice.graph.value.in_order([result]))
            return result

        return spy

    for build, *shapes in CASES.values():
        on_values(spying(build))(*(xp.asarray(sample(x, "float64")) for x in shapes))
    every = {x for x in vars(p).values() if inspect.isclass(x) and p.Primitive in x.__mro__[1:]}
    give_no_slope = {p.Constant, p.Input, p.Iota, p.Sizes, p.Random, p.Sort, p.Bitcast, p.Unpack}
    elsewhere = {p.View, p.Cast, p.Launch, p.Attention, p.RowStatistics, p.RowSquares}
    assert every - seen <= give_no_slope | elsewhere


def test_cast():
    x = sample(5, "float32")
    found = pumice.grad(lambda x: xp.sum(xp.astype(x, xp.float64) ** 2))(x)
    assert found.dtype == xp.float32
    np.testing.assert_array_equal(found, 2 * x)


@pytest.mark.parametrize("zeros", [[1], [0], [1, 3], [4]])
def test_products_with_zeros(zeros):
    x = sample(5, "float64")
    x[zeros] = 0
    slopes.check(lambda x: (xp.prod(x), xp.cumprod(x)), x)
    slopes.check(on_values(scattering("multiply")), x[None, :4], x[None] * 2)


def test_digamma_over_its_range():
    from scipy.special import digamma

    x = np.array([-20.3, -1.001, -0.5, 1e-8, 0.3, 1.4616, 2, 11.5, 1e3, 1e200])
    found = pumice.grad(lambda x: xp.sum(xp.lgamma(x)))(xp.asarray(x, device="cpu"))
    np.testing.assert_allclose(found, digamma(x), rtol=1e-13, atol=2e-15)


def test_random_graphs(device):
    """Chains of views, sums and products, with values that are used twice."""
    steps = [
        lambda x: xp.tanh(x) * x,
        lambda x: x.T + 1,
        lambda x: x - xp.mean(x, axis=0),
        lambda x: x[::-1] / (2 + xp.sin(x)),
        lambda x: xp.concat([x, x[:1] * 2]),
        lambda x: x @ xp.cos(x.T @ x) / 4,
        lambda x: xp.cumsum(x, axis=1) / 2,
        lambda x: xp.maximum(x, xp.max(x, axis=1, keepdims=True) / 2),
        lambda x: xp.pad(x, 1, mode="reflect")[:, 1:],
    ]
    for seed in range(12 if device == "cpu" else 1):
        chosen = np.random.default_rng(seed).choice(steps, 5)

        def function(x, chosen=chosen):
            for step in chosen:
                x = step(x)
            return x

        slopes.check(function, (3, 4), device=device)
