import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support.arrays import assert_same, check, sample
from tests.support.sweeps import first


def random_key(rng, shape, *, arrays):
    """Sometimes with too few items, an ellipsis or new axes."""
    key, axis, count = [], 0, int(rng.integers(1, 4))
    while axis < len(shape) and rng.random() < 0.85:
        size, kind = shape[axis], rng.integers(8 if arrays else 5)
        if kind == 0 and size:
            key.append(int(rng.integers(-size, size)))
        elif kind == 1:
            key.append(None)
            continue
        elif kind == 2 and not any(item is Ellipsis for item in key):
            key.append(...)
            axis += int(rng.integers(len(shape) - axis + 1)) - 1
            shape = shape if axis < len(shape) else ()
            return (*key, *[slice(None, None, -1)] * (len(shape) - axis - 1))
        elif kind in (5, 6) and size:
            key.append(rng.integers(-size, size, (count,) if kind == 5 else (2, 1)))
        elif kind == 7 and not any(isinstance(item, np.ndarray) for item in key):
            key.append(rng.random(shape[axis : axis + rng.integers(1, 3)]) < 0.6)
            axis, count = axis + key[-1].ndim - 1, int(key[-1].sum())
        else:
            ends = [None, None, *range(-size - 1, size + 2)]
            start, stop = (ends[i] for i in rng.integers(len(ends), size=2))
            key.append(slice(start, stop, [None, None, 1, 2, -1, -3][rng.integers(6)]))
        axis += 1
    return tuple(key)


def on(device, key):
    return tuple(xp.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in key)


def get_and_put(device, seed):
    rng = np.random.default_rng(seed)
    expected = sample(rng.integers(1, 6, rng.integers(1, 5)), rng.choice(["int32", "complex64"]))
    x, key = xp.asarray(expected, device=device), random_key(rng, expected.shape, arrays=True)
    assert_same(x[on(device, key)], expected[key])
    shape = np.shape(expected[key])
    value = sample(shape[rng.integers(len(shape) + 1) :], expected.dtype, seed=1)
    x[on(device, key)] = expected[key] = value
    assert_same(x, expected)


@pytest.mark.parametrize("seeds", first(3, range(8)))
def test_random_keys_read_and_write_as_in_numpy(seeds):
    for seed in range(100 * seeds, 100 * seeds + 100):
        get_and_put("cpu", seed)


def test_random_keys_on_each_device(device):
    for seed in range(1000, 1025):
        get_and_put(device, seed)


def views_follow_one_another(device, seed):
    rng = np.random.default_rng(seed)
    first = sample((4, 6), rng.choice(["int32", "complex64"]))
    pairs = [(xp.asarray(first, device=device), first)]
    for step in range(12):
        ours, theirs = pairs[rng.integers(len(pairs))]
        key = (*random_key(rng, theirs.shape, arrays=False),)
        key = key if any(item is Ellipsis for item in key) else (*key, ...)
        match rng.integers(8):
            case 0 | 1:
                pairs.append((ours[key], theirs[key]))
            case 2:
                pairs.append((ours.T, theirs.T))
            case 3:
                shape = (2, -1) if theirs.size and theirs.size % 2 == 0 else (theirs.size,)
                pairs.append((ours.reshape(shape), theirs.reshape(shape)))
            case 4 if theirs.dtype.kind == "c":
                pairs += [(ours.real, theirs.real), (ours.imag, theirs.imag)]
            case 5:
                ours[key] += step
                theirs[key] += step
            case 6:
                ours[...] = xp.flip(ours)
                theirs[...] = np.flip(theirs)
            case _:
                pairs.append((ours.copy(), theirs.copy()))
                ours *= 2
                theirs *= 2
    for pair in pairs:
        assert_same(*pair)


@pytest.mark.parametrize("seeds", first(1, range(4)))
def test_views_share_their_elements_as_in_numpy(seeds):
    for seed in range(50 * seeds, 50 * seeds + 50):
        views_follow_one_another("cpu", seed)


def test_views_on_each_device(device):
    for seed in range(1000, 1004):
        views_follow_one_another(device, seed)


def test_work_that_was_recorded_sees_the_values_of_that_moment(device):
    source = np.arange(100.0)
    x = xp.asarray(source, device=device)
    doubled, number = x * 2, x[3]
    x[:] = source[:] = -1
    assert_same([doubled, number], [np.arange(100.0) * 2, 3.0])


def test_of_several_values_for_one_element_the_last_stays(device):
    def assign(_, x, index):
        x[index] = index.cumsum()
        return x

    check(assign, device, np.zeros(5, np.int64), np.random.default_rng(0).integers(0, 4, 3000))


def test_an_index_out_of_range_on_the_device_raises_and_spoils_nothing(device):
    x = xp.arange(100, device=device)
    with pytest.raises(IndexError):
        np.asarray(x[x + 1])
    with pytest.raises(IndexError):
        x[x + 1] = 0
    assert_same(x, np.arange(100))


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_index_along_a_broadcast_axis_is_checked(device, shape):
    row = sample(2)[: len(shape) + 1].reshape(shape)
    x = xp.broadcast_to(xp.asarray(row, device=device), (3, 2))
    index = xp.arange(3, device=device)
    assert_same(x[index], np.broadcast_to(row, (3, 2)))
    with pytest.raises(IndexError):
        np.asarray(x[index + 1])


def test_a_number_assigned_through_a_mask_reads_nothing_back(gpu):
    x = xp.asarray(source := sample(1000), device=gpu)
    x[x < 0] = 0
    assert pumice.explain(x).kernels == ("map",)
    assert_same(x, np.maximum(source, 0))
