import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse, holed
from tests.support.arrays import assert_same, sample
from tests.support.running import counted

METHODS = (
    *("linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "closest_observation"),
    *("averaged_inverted_cdf", "interpolated_inverted_cdf", "hazen", "weibull"),
    *("median_unbiased", "normal_unbiased"),
)
FOLDS = ("median", "nanmedian", "nansum", "nanprod", "nanmean", "nanvar", "nanstd")
ORDERED = ("nanmin", "nanmax")
QUANTILES = ("quantile", "percentile", "nanquantile", "nanpercentile")


def with_an_empty_row(dtype="float32"):
    x = holed((4, 7), dtype)
    x[1], x[2] = np.nan, sample(7, dtype)
    return x


@pytest.mark.parametrize("name", [*FOLDS, *ORDERED, "nancumsum", "nancumprod"])
def test_dtypes(name):
    for dtype in DTYPES[: -1 if name in ORDERED else None]:
        agree(name, holed((3, 6), dtype), 1)


@pytest.mark.parametrize("name", [*FOLDS, *ORDERED])
def test_axes_and_special_values(name):
    for axis in (None, 0, (2, 0)):
        agree(name, holed((3, 4, 2)), axis, keepdims=axis != 0)
    agree(name, with_an_empty_row(), -1)
    agree(name, np.array([[np.inf, 1, np.nan], [np.inf, -np.inf, 2], [np.inf] * 3]), 1)
    agree(name, np.array(2.0))
    (both_refuse if name in ORDERED else agree)(name, sample((2, 0)), 1)
    agree(name, sample((0, 2)), 1)
    both_refuse(name, sample(3), 1)


def test_options_of_nan_reductions():
    x = with_an_empty_row()
    for ddof in (1, 5, 7):
        agree("nanvar", x, 1, ddof=ddof)
    agree("nanstd", x, 1, correction=1)
    for name in ("nansum", "nanprod", "nanmean", "nancumsum", "nancumprod"):
        agree(name, x, None, "float64")
    # NumPy would subtract the mean in float32.
    assert_same(xp.nanvar(x, None, "float64"), np.nanvar(x.astype("float64")))
    both_refuse("nanmean", x, None, "int32")


@pytest.mark.parametrize("name", ["nanargmin", "nanargmax"])
def test_positions(name):
    for dtype in DTYPES[:-1]:
        agree(name, holed((3, 9), dtype), 1)
    agree(name, holed((3, 9)), keepdims=True)
    both_refuse(name, with_an_empty_row(), 1)
    both_refuse(name, sample(0))
    with pytest.raises(ValueError, match="all NaN"):
        pumice.jit(getattr(xp, name))(with_an_empty_row(), 1).tolist()


@pytest.mark.parametrize("method", METHODS)
def test_methods(method):
    levels = np.arange(41) / 40
    for length in (1, 2, 10, 11):
        agree("quantile", sample(length, "float64"), levels, method=method)
    agree("quantile", sample(11), np.float32([0.3, 0.7, 0.9]), method=method)
    agree("percentile", sample((3, 8), "int32"), [0, 25, 33, 100], 1, method=method)
    agree("nanquantile", with_an_empty_row("float64"), levels, 1, method=method)


@pytest.mark.parametrize("name", QUANTILES)
def test_quantiles(name):
    for dtype in DTYPES[1:-1]:
        agree(name, sample((3, 6), dtype), 0.3, 1)
    x = with_an_empty_row()
    for q in (1, [0.2, 0.9], np.float32(0.3), [[0.1], [0.6]], []):
        agree(name, x[2:], q, 1, tolerance=3e-6)
    agree(name, x, 0.4, 1)
    agree(name, sample((2, 3, 4), "float64"), [0.5, 0.7], (0, 2), keepdims=True)
    agree(name, sample(5, "int16"), 1)
    agree(name, sample(5, "bool"), 0.5, method="lower")
    (agree if name.startswith("nan") else both_refuse)(name, sample(0), 0.5)
    for args in ((x, -0.1), (x, 101), (x, np.nan), (x * 1j, 0.5), (x > 0, 0.5)):
        both_refuse(name, *args)
    both_refuse(name, x, 0.5, method="best")


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_of_weighted_statistics(dtype):
    x = sample((3, 8), dtype)
    agree("average", x, 1, returned=True)
    agree("average", x, 1, np.arange(8, dtype="int8"), True)
    agree("cov", x)
    agree("corrcoef", x)


def test_average():
    x, weights = sample((2, 3, 4)), np.abs(sample((2, 3, 4), seed=1))
    agree("average", x, weights=weights)
    agree("average", x, (2, 0), weights[:, 0].T, True, keepdims=True)
    agree("average", sample(0))
    both_refuse("average", x, weights=weights[0])
    both_refuse("average", x, 1, weights[0, 0])
    both_refuse("average", x, 0, [1, -1])


def test_covariances():
    x, y = sample((3, 8)), sample((2, 8))
    counts, trust = np.arange(8), np.abs(sample(8))
    for args in ((x, y), (x[0],), (x[0], y[0]), (x.T, y.T, False), (x.T, y[:1], False)):
        agree("cov", *args)
        agree("corrcoef", *args)
    for options in ({"bias": True}, {"ddof": 3}, {"ddof": 9}, {"dtype": "float32"}):
        agree("cov", x, **options)
    agree("cov", x, fweights=counts)
    agree("cov", x, aweights=trust)
    agree("cov", x + 1j * x[::-1], None, True, False, 2, counts * 1.0, trust)
    for special in (sample((0, 3)), sample((2, 0)), sample((2, 1)), holed((4, 3))):
        agree("cov", special)
    agree("corrcoef", np.array([[1, 1, 1], [1, 2, 4]]))
    both_refuse("cov", sample((2, 2, 2)))
    both_refuse("cov", x, ddof=0.5)
    for weights in (trust, -counts, counts[1:], counts * 0):
        both_refuse("cov", x, fweights=weights)


def test_numpy_dispatches_and_refuses_what_is_not_supported():
    x = sample(9)
    assert_same(np.median(xp.asarray(x, device="cpu")), np.median(x))
    with pytest.raises(TypeError, match="weights"):
        np.quantile(xp.asarray(x), 0.5, method="inverted_cdf", weights=np.ones(9))


def test_on_every_device(device):
    agree("nanmedian", with_an_empty_row(), 1, on=device)


@pytest.mark.parametrize(
    "name", [*FOLDS, *ORDERED, "nanargmin", "nanargmax", "nancumsum", "nancumprod"]
)
def test_folds_on_the_gpu(gpu, name):
    agree(name, holed((4, 7)), 1, on=gpu)


def test_others_on_the_gpu(gpu):
    x = with_an_empty_row()
    for name in QUANTILES:
        agree(name, x, 0.3, 1, on=gpu)
    agree("average", sample((4, 7)), 1, np.abs(sample(7)), on=gpu)
    agree("cov", sample((4, 7)), on=gpu)
    agree("corrcoef", sample((4, 7)), dtype="float32", on=gpu)


def test_nothing_is_computed_before_it_is_read(gpu):
    x = xp.asarray(holed((4, 70)), device=gpu)
    spent = counted(lambda: (xp.nanquantile(x, [0.5], 1), xp.median(x), xp.nanstd(x), xp.cov(x)))
    assert not spent["dispatches"] and not spent["bytes_downloaded"]


def test_under_jit():
    def work(lib, x, q):
        weights = lib.abs(x[0])
        means = lib.average(x, 1, weights), lib.cov(x, aweights=weights)
        return *means, lib.nanquantile(x, q, 1), lib.percentile(x, q), lib.nanmedian(x)

    traced, x = pumice.jit(work), sample((3, 8), "float64")
    for q in (0.2, 0.7):
        assert_same(traced(xp, x, q), work(np, x, q))
