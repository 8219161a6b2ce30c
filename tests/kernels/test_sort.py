import numpy as np
import pytest

from pumice.ops.sorting import argsort, sort
from tests.support.running import Compiled, normal
from tests.support.sweeps import covering


def expected(x, axis, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN ranks last
    return np.argsort(-ranks, axis, kind="stable")


@pytest.mark.parametrize("profile", ["cpu", "gpu", "small"])
def test_any_length_with_many_ties(profile):
    compiled = Compiled(lambda x: argsort(x, 1), profile, symbolic=True)
    for shape in [
        (3, 2),
        (70, 31),
        (2, 33),
        (3, 1024),
        (2, 1025),
        (3, 5000),
        (2, 40_001),
        (70, 4500),
    ]:
        x = np.round(normal(*shape) * 20)
        np.testing.assert_array_equal(compiled(x), expected(x, 1))
    assert compiled.traces == 1


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_is_greatest_and_the_zeros_tie(profile, descending, dtype):
    x = np.array([0.0, np.nan, -0.0, np.inf, -1, -np.nan, 0.0, -np.inf, 1e-4, -0.0], dtype)
    result = Compiled(lambda x: argsort(x, 0, descending=descending), profile)(x)
    np.testing.assert_array_equal(result, expected(x, 0, descending))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_over_their_whole_range_along_the_first_axis(dtype):
    x = np.random.default_rng(0).integers(-(2**63), 2**63, (50, 3)).astype(dtype)
    if dtype != "bool":
        x[:2] = [[np.iinfo(dtype).max], [np.iinfo(dtype).min]]
    result = Compiled(lambda x: argsort(x, 0, descending=True), "gpu")(x)
    np.testing.assert_array_equal(result, expected(x, 0, descending=True))


@pytest.mark.parametrize("profile", ["cpu", "gpu", "bare", "webgpu", "cuda"])
@pytest.mark.parametrize(
    ("dtype", "length"), [("f4", 700), ("f4", 9001), ("f2", 2049), ("i8", 4096)]
)
@covering("profile", "dtype length")
def test_values_keep_their_order_and_so_the_signs_of_zeros(profile, dtype, length):
    x = np.random.default_rng(0).integers(0, 256, (2, length * int(dtype[1])), np.uint8).view(dtype)
    x[:, ::5], x[:, ::7] = 0.0, -0.0
    x[np.isnan(x)] = np.nan if dtype[0] == "f" else 0
    result = Compiled(lambda x: sort(x, 1, descending=True), profile, features={"cores": 1})(x)
    wanted = np.take_along_axis(x, expected(x, 1, descending=True), 1)
    np.testing.assert_array_equal(result, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(result), np.signbit(wanted))
