"""Scatters, and the operators that sort or select."""

import numpy as np
import pytest

import pumice
from tests.support.nodes import BOTH, check, ints, run
from tests.support.running import assert_close, normal

INF, NAN = np.inf, np.nan


def draw(low, high, *shape, dtype="int64"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


@BOTH
@pytest.mark.parametrize("reduction", ["add", "max"])
def test_scatter_nd_joins_repeated_indices(profile, reduction):
    def feeds(rows, count):
        return {"x": normal(rows, 4, 3), "i": draw(-4, 4, count, 2), "u": normal(count, 3)}

    body = f'y = ScatterND<reduction="{reduction}">(x, i, u)'
    check(body, profile, feeds(5, 40), feeds(9, 70), rare=[feeds(5, 0)], fixed=["i1"])


@BOTH
def test_scatter_nd_with_no_coordinates(profile):
    feeds = {"x": normal(2, 3), "i": np.zeros((4, 0), np.int64), "u": normal(4, 2, 3)}
    result = run('y = ScatterND<reduction="add">(x, i, u)', profile, feeds)
    assert_close(result, feeds["x"] + feeds["u"].sum(0))


@BOTH
@pytest.mark.parametrize(("name", "opset"), [("Scatter", 9), ("ScatterElements", 18)])
def test_scatter_elements_of_a_smaller_shape(profile, name, opset):
    def feeds(rows, columns):
        places = np.argsort(normal(rows - 1, columns), 1)[:, :3] - 2
        halves = (normal(*shape, dtype="float16") for shape in [(rows, columns), places.shape])
        return dict(zip("xu", halves, strict=True), i=places)

    body = f"y = {name}<axis=-1>(x, i, u)"
    check(body, profile, feeds(4, 6), feeds(7, 9), outputs="float16 y", opset=opset)


@BOTH
@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_a_scattered_mean_rounds_down_and_cannot_overflow(profile, dtype):
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, u = np.array([most, least, 5], dtype), np.array([most, most - 1, least + 1], dtype)
    body = 'y = ScatterElements<reduction="mean">(x, i, u)'
    result = run(body, profile, {"x": x, "i": ints(0, 0, 1), "u": u}, outputs=f"{dtype} y")
    assert result.tolist() == [most - 1, least, 5]


@BOTH
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_is_stable_at_any_k(profile, largest):
    def feeds(length, k):
        return {"x": draw(0, 9, 3, length, 2, dtype="float32"), "k": ints(k)}

    body = f"y, i = TopK<axis=1, largest={largest}>(x, k)"
    rare = [feeds(20, 1), feeds(20, 0), feeds(20, 20)]
    check(body, profile, feeds(20, 5), feeds(31, 12), rare=rare, outputs="float y,int64 i")


@BOTH
@pytest.mark.parametrize("k", [1, 4])
def test_top_k_takes_nan_as_the_greatest(profile, k):
    feeds = {"x": np.float16([1, -INF, NAN, INF, NAN])}
    _, places = run(f"y, i = TopK<k={k}>(x)", profile, feeds, outputs="float16 y,int64 i", opset=9)
    assert places.tolist() == [2, 4, 3, 0][:k]


@BOTH
def test_nonzero(profile):
    calls = [{"x": draw(0, 2, *shape, dtype="float32")} for shape in [(3, 4, 5), (6, 7, 4)]]
    odd = np.float32([[[NAN, -0.0], [INF, 0]]])
    rare = [{"x": x} for x in (odd, np.zeros((3, 4, 5), "f"), normal(3, 0, 2))]
    check("y = NonZero(x)", profile, *calls, rare=rare, outputs="int64 y")


@BOTH
@pytest.mark.parametrize("attributes", ["", "<axis=-2>"])
def test_compress_with_a_short_condition(profile, attributes):
    calls = [{"x": normal(2, n + 3, 3), "c": np.arange(n) % 3 != 1} for n in (5, 11)]
    none = {**calls[0], "c": np.zeros(5, bool)}
    check(f"y = Compress{attributes}(x, c)", profile, *calls, rare=[none])


UNIQUE = "y, first, inverse, counts = Unique<{}>(x)"
UNIQUE_OUTPUTS = "float y,int64 first,int64 inverse,int64 counts"


@BOTH
@pytest.mark.parametrize("attributes", ["sorted=1", "sorted=0, axis=1", "axis=-2"])
def test_unique(profile, attributes):
    calls = [{"x": draw(-1, 2, *shape, dtype="float32")} for shape in [(2, 90, 2), (3, 70, 2)]]
    check(UNIQUE.format(attributes), profile, *calls, outputs=UNIQUE_OUTPUTS)


@BOTH
@pytest.mark.parametrize("x", [[NAN, 0, INF, -0.0, NAN, -INF], [7, 7], []])
def test_unique_as_in_numpy(profile, x):
    x = np.float32(x)
    results = run(UNIQUE.format("sorted=1"), profile, {"x": x}, outputs=UNIQUE_OUTPUTS)
    for result, expected in zip(results, np.unique(x, True, True, True), strict=True):
        np.testing.assert_array_equal(result, expected)


@BOTH
@pytest.mark.parametrize(
    ("body", "feeds", "message"),
    [
        ("ScatterND(x, i, u)", {"i": ints([4]), "u": normal(1)}, "out of range"),
        ("ScatterND(x, i, u)", {"i": ints([0], [1]), "u": normal(1)}, "do not fit"),
        ("ScatterElements(x, i, u)", {"i": ints(-5), "u": normal(1)}, "out of range"),
        ("ScatterElements(x, i, u)", {"i": ints(0, 1), "u": normal(1)}, "one shape"),
        ('ScatterElements<reduction="or">(x, i, x)', {"i": ints(0, 1, 2, 3)}, "one of none"),
        ("TopK(x, k)", {"k": ints(5)}, "cannot take 5"),
        ("TopK(x, k)", {"k": ints(-1)}, "cannot take -1"),
        ("Compress(x, c)", {"c": np.ones(5, bool)}, "out of range"),
        ("Unique<axis=1>(x)", {}, "axis 1"),
    ],
)
def test_bad_input(profile, body, feeds, message):
    with pytest.raises(pumice.Error, match=f"node 'y'.*{message}"):
        run(f"y = {body}", profile, {"x": normal(4), **feeds})
