import tracemalloc

import numpy as np
import pytest

import pumice.array as xp
from tests.support.agreement import DTYPES, agree, both_refuse
from tests.support.arrays import assert_same, sample
from tests.support.running import counted

NAMES = pytest.mark.parametrize("name", ["convolve", "correlate"])


@NAMES
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_modes(name, mode):
    for n, m in ((9, 4), (9, 3), (4, 9), (3, 8), (4, 4), (5, 1), (1, 1), (2, 5)):
        agree(name, sample(n, "complex64"), sample(m, "complex64", seed=1), mode)


@NAMES
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(name, dtype):
    agree(name, sample(20, dtype), sample(4, dtype))
    agree(name, sample(20, dtype), sample(4, "int16"))


@pytest.mark.parametrize("mode", ["full", "same"])
def test_nan_spoils_only_the_sums_that_it_is_in(mode):
    for place in range(5):
        signal, taps = sample(12), sample(5)
        taps[place] = np.nan
        agree("convolve", signal, taps, mode)
        signal[place], signal[-1] = np.nan, np.inf
        agree("convolve", signal, sample(5), mode)


@NAMES
def test_errors(name):
    for args in ((sample(3), []), (sample((2, 2)), [1]), (sample(3), [1], "most")):
        both_refuse(name, *args)


def test_on_every_device(device):
    agree("convolve", sample(700), sample(300), on=device)


def test_a_new_length_of_the_signal_compiles_nothing(gpu):
    agree("correlate", sample(100), sample(7), "same", on=gpu)
    again = counted(lambda: agree("correlate", sample(131), sample(7), "same", on=gpu))
    assert again["dispatches"] and not again["kernels_compiled"]


def test_a_long_filter_takes_little_memory():
    signal, taps = sample(20_000), sample(2_000)
    tracemalloc.start()
    result = xp.convolve(xp.asarray(signal, device="cpu"), taps).compute()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * signal.nbytes
    assert_same(result, np.convolve(signal, taps))
