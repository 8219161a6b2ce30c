"""In a float16 model, what leads to a discrete result has the one value that NumPy gives it."""

import numpy as np
import pytest

from tests.support.nodes import BOTH, run

X, C = np.random.default_rng(0).uniform(1, 9, (2, 4096)).astype(np.float16)
A = X * C
TOP = "wide = Cast<to = 1>(a) most = ReduceMax(wide) top = Cast<to = 10>(most)"
IN_A_BRANCH = """
    yes = Constant<value = bool {1}>()
    f = If(yes) <then_branch = t () => (float16[] u) { u = Floor(a) },
                 else_branch = e () => (float16[] v) { v = Identity(x) }>
"""


@BOTH
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("f = Floor(a) y = Sub(a, f)", A - np.floor(A)),
        (f"{IN_A_BRANCH} y = Sub(a, f)", A - np.floor(A)),
        ("s = Add(a, x) y = Floor(s)", np.floor(A + X)),
        ("i = Cast<to = 6>(a) f = Cast<to = 10>(i) y = Sub(a, f)", A - np.trunc(A)),
        (f"{TOP} d = Sub(a, top) y = Sign(d)", np.sign(A - A.max())),
    ],
    ids=["fraction", "branch", "sum", "cast", "maximum"],
)
def test_a_decision_and_its_neighbours_see_one_value(profile, body, expected):
    result = run(f"a = Mul(x, c) {body}", profile, {"x": X, "c": C}, outputs="float16 y")
    np.testing.assert_array_equal(result, expected)


@BOTH
def test_a_sum_before_a_decision_keeps_the_range_of_float32(profile):
    body = "s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) n = Div(x, r) y = Round(n)"
    x = np.float16([-1000, 1000, 1000, -1000])
    assert run(body, profile, {"x": x}, outputs="float16 y").tolist() == [-1, 1, 1, -1]


@BOTH
def test_arithmetic_on_sizes_wraps_as_int64_does(profile):
    body = "s = Shape(x) q = Mul(s, s) w = Mul(q, q) y = Add(x, w)"
    x = np.zeros(140_000, np.int64)
    assert run(body, profile, {"x": x}, outputs="int64 y")[0] == (np.int64([x.size]) ** 4)[0]
