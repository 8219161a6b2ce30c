import copy

import numpy as np
import pytest
from scipy import stats

import pumice
import pumice.array as xp
from pumice.core import philox
from tests.support import arrays

LAWS = {"random": "uniform", "standard_normal": "norm", "standard_exponential": "expon"}


def everything(device):
    rng = xp.random.default_rng(2**40 + 7, device=device)
    drawn = [getattr(rng, name)((37, 271), t) for name in LAWS for t in ("float32", "float64")]
    drawn += [rng.normal(3, 0.7, 1001), rng.uniform(-1, 4, 1001, dtype="float32")]
    drawn += [rng.integers(-5, 9, 1001), rng.integers(2**63 + 9, size=1001, dtype="uint64")]
    return [np.asarray(x).tobytes() for x in (*drawn, rng.permutation(1001), rng.random())]


@pytest.mark.parametrize("profile", ["gpu", "small"])
def test_the_bits_are_the_same_on_every_device(profile):
    with arrays.on(profile) as device:
        assert everything(device) == everything("cpu")


def test_the_numbers_of_a_seed_never_change():
    """The first block of seed 0 is the published one of Philox4x32-10 for a counter of zeros."""
    published = np.array([0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8], np.uint32)
    rng = xp.random.default_rng(0, device="cpu")
    np.testing.assert_array_equal(rng.random(4, xp.float32).tolist(), (published >> 8) / 2**24)
    with np.errstate(over="ignore"):
        words = philox.block(philox.NUMPY, np.uint32([0, 0, 1, 0]), np.uint32([0, 0]))
    expected = -np.log((np.array(words) + 0.5) / 2**32)
    np.testing.assert_allclose(rng.standard_exponential(4, xp.float32).tolist(), expected, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("name", "law"), LAWS.items())
def test_each_follows_its_law_and_neighbours_are_independent(name, law, dtype):
    rng = xp.random.default_rng(1, device="cpu")
    x, y = (np.asarray(getattr(rng, name)(400_000, dtype)) for _ in range(2))
    assert x.dtype == dtype
    assert stats.kstest(x, law).pvalue > 1e-3
    ranks = getattr(stats, law).cdf([x[:-1], x[1:], y[1:]])
    for other in ranks[1:]:
        counts = np.histogram2d(ranks[0], other, 16, [(0, 1)] * 2)[0]
        assert stats.chisquare(counts.ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(-3, 3, "int8"), (0, 3 << 30, "uint32"), (0, 3 << 62, "uint64"), (-(2**63), 2**63, "int64")],
)
def test_integers_are_uniform_over_any_range(low, high, dtype):
    x = xp.random.default_rng(2, device="cpu").integers(low, high, 30_000, dtype).tolist()
    assert low <= min(x) and max(x) < high
    for classes in ([(n - low) * 6 // (high - low) for n in x], [n % 3 for n in x]):
        assert stats.chisquare(np.bincount(classes)).pvalue > 1e-3


def test_permutations_are_uniform_and_keep_rows_whole():
    rng = xp.random.default_rng(3, device="cpu")
    orders = [rng.permutation(3).tolist() for _ in range(600)]
    kinds, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(kinds) == 6 and stats.chisquare(counts).pvalue > 1e-3
    rng.shuffle(x := xp.reshape(xp.arange(40), (20, 2)))
    assert x.tolist() != sorted(x.tolist()) == np.arange(40).reshape(20, 2).tolist()


def test_parameters_broadcast():
    x = np.asarray(xp.random.default_rng(4, device="cpu").normal([[0], [50]], [1, 4], (9999, 2, 2)))
    np.testing.assert_allclose(x.mean(0), [[0, 0], [50, 50]], atol=0.2)
    np.testing.assert_allclose(x.std(0), [[1, 4], [1, 4]], rtol=0.05)


def test_a_draw_fuses_into_its_reader(gpu):
    rng = xp.random.default_rng(5, device=gpu)
    x, y = (rng.uniform(-1, 1, 200_000, dtype=xp.float32) for _ in range(2))
    share = xp.mean(x * x + y * y < 1, dtype=xp.float32)
    assert pumice.explain(share).kernels == ("reduce", "combine")
    assert abs(4 * float(share) - np.pi) < 0.02


def test_a_copy_goes_on_from_the_same_place_and_no_seed_is_a_fresh_one():
    rng = xp.random.default_rng()
    first, twin = float(rng.random()), copy.deepcopy(rng)
    assert float(twin.random()) == float(rng.random()) != first
    assert float(xp.random.default_rng().random()) != first


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rng: rng.integers(5, 5),
        lambda rng: rng.integers(300, dtype="uint8"),
        lambda rng: rng.normal(scale=-1),
        lambda rng: rng.normal([1, 2], size=3),
        lambda rng: rng.random(-1),
        lambda rng: xp.random.default_rng(-1),
    ],
)
def test_bad_arguments_raise(mistake):
    with pytest.raises(pumice.InputError):
        mistake(xp.random.default_rng(0))
