"""What NumPy's users write without thinking."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy
import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support import arrays
from tests.support.arrays import assert_same, check, sample
from tests.support.running import measured
from tests.support.sweeps import covering


def through_a_computed_index(np, m):
    k = m[:, 0].argmax()
    m[k][0] = 9
    row = m[k - 1, ::-1]
    row += 1
    m *= 2
    row[m[0].argmin()] = 0
    return m, row


def in_place(np, m):
    np.fill_diagonal(m, 7)
    np.copyto(m, -m, where=m > 1)
    numpy.add.at(m, ([0, 0, 1], [1, 1, 2]), 5)
    return numpy.divide(1, m.round(), out=m, where=m.round() != 0)


IDIOMS = [
    through_a_computed_index,
    in_place,
    lambda np, m: (np.flipud(m), np.fliplr(m), np.dstack([m, m]), np.ascontiguousarray(m.T)),
    lambda np, m: (np.select([m > 1, m < 0], [m, -m], 3), np.cross(m[0, :3], m[1, :3])),
    lambda np, m: (*np.unravel_index(m.argmax(), m.shape), np.partition(m, 1)[:, 1], np.array(m)),
    lambda np, m: (np.isin(m.astype("int8"), 300), np.isclose(m.astype("int8"), 300)),
    lambda np, m: np.linspace(m[0, 0], m[0, 1], 4),
]


@pytest.mark.parametrize("idiom", IDIOMS)
def test_idiom(gpu, idiom):
    for device in ("cpu", gpu):
        check(idiom, device, sample((4, 5)))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: (np.clip(m, a_min=0, a_max=1), np.tile(m, reps=2), np.reshape(m, -1, order="C")),
        lambda m: np.sum((m * 0 + 6e4).astype("float16"), out=m[0, 0, ...].astype("float64")),
        lambda m: np.abs(m * 1j, dtype="float32"),
        lambda m: np.split(m[0], np.ones_like(m[0, 0], dtype=int) * 5),
    ],
)
def test_numpys_own_keywords(call):
    assert_same(call(xp.asarray(sample((4, 5)), device="cpu")), call(sample((4, 5))))


@pytest.mark.parametrize(
    ("error", "mistake"),
    [
        (TypeError, lambda x: np.add(x, 0.5, dtype=int)),
        (OverflowError, lambda x: np.add(x.astype("int8"), 300, dtype="int8")),
        (ValueError, lambda x: np.sum(x, out=x)),
        (ValueError, lambda x: x.imag.fill(1)),
        (ValueError, lambda x: x.fill(np.float64("nan"))),
    ],
)
def test_what_numpy_refuses(error, mistake):
    with pytest.raises(error):
        mistake(xp.arange(3))


def test_python_numbers_from_an_array():
    x = xp.asarray([[1.26, 2.5]])
    assert (round(x[0, 0], 1), round(x[0, 1]), x.item(1), x.item(0, 0)) == (1.3, 2, 2.5, 1.26)


def test_a_row_of_a_loops_state_is_a_view(device):
    def body(i, m):
        m[i][1] = 1
        return m

    assert pumice.loop(2, body, xp.zeros((3, 2), device=device)).tolist() == [[0, 1]] * 2 + [[0, 0]]


def test_the_largest_unsigned_index_is_not_the_last(gpu):
    with pytest.raises(IndexError):
        xp.arange(9, device=gpu)[xp.zeros(99, xp.uint32, device=gpu) - 1].tolist()


def test_threads_fill_different_rows():
    x = xp.zeros((300, 2), device="cpu")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(x.__setitem__, range(300), itertools.repeat(1)))
    assert x.all()


@pytest.mark.parametrize("profile", ["cpu", "gpu", "webgpu"])
@pytest.mark.parametrize("dtype", ["int8", "complex64"])
@covering("profile", "dtype")
def test_joining_many_arrays_compiles_nothing_for_their_count(profile, dtype):
    def joined(np, x, count):
        parts = [x * (i % 7) for i in range(count)]
        return np.stack(parts), np.concat([*parts, x[:, :0]], axis=1)

    with arrays.on(profile) as device:
        check(lambda np, x: joined(np, x, 20), device, sample((3, 101), dtype))
        with measured() as changes:
            check(lambda np, x: joined(np, x, 90), device, sample((3, 101), dtype))
    assert changes["kernels_compiled"] == 0


def test_a_history_of_small_results_does_not_keep_the_large_ones(unchecked):
    u, history = xp.zeros(1 << 20, device=unchecked), []
    with measured() as changes:
        for _ in range(40):
            u = (u + 1).compute()
            history += [u.max(), u[5]]
    assert changes["device_bytes"] < 16 * u.nbytes
    assert xp.asarray(history).tolist() == np.repeat(np.arange(1, 41), 2).tolist()


# jit


def test_jit_notices_what_has_changed_around_it():
    weights, steps = np.ones(3), xp.zeros(())

    @pumice.jit
    def function(x):
        steps[...] += 1
        return x * weights[1:].T[0:1] * float(steps)

    assert [float(function(xp.ones(1))[0]) for _ in range(2)] == [1, 2]
    scaled = pumice.jit(lambda x: x * weights)
    assert scaled(xp.ones(3)).tolist() == [1, 1, 1]
    weights[:] = 5
    assert scaled(xp.ones(3)).tolist() == [5, 5, 5]


def test_jit_refuses_state_that_it_could_not_renew_but_allows_a_constant():
    kept = {}

    def accumulate(x):
        kept.setdefault("sum", xp.zeros(2))[...] += x
        return kept["sum"]

    with pytest.raises(TypeError, match="keeps an array"):
        pumice.jit(accumulate)(xp.ones(2))
    cached = pumice.jit(lambda x: x + kept.setdefault("table", xp.arange(2.0)))
    assert cached(xp.ones(2)).tolist() == cached(xp.ones(2)).tolist() == [1, 2]


def test_a_float_under_jit_acts_as_one():
    @dataclass
    class Rate:
        steps: int
        share = 1.0

        def __post_init__(self):
            self.share = 1 / self.steps

    def function(x, dt, rate):
        time = 0.0
        for _ in range(2000):
            time = time + dt * (1 - time / 1e4)
        turned = xp.exp(-1j * dt * x) if isinstance(dt, float) else x
        return turned * (np.float32(2) * dt) * time * divmod(dt, 2)[1] * rate.share

    jitted, x = pumice.jit(function), xp.ones(2, xp.float32)
    for dt in (0.5, 0.25):
        assert_same(jitted(x, dt, Rate(4)), np.asarray(function(x, dt, Rate(4))))


def test_a_bad_index_under_jit_leaves_its_target_whole():
    w = xp.zeros((2, 3))

    @pumice.jit
    def put(row, other, i):
        row[i] = other[i] + 1

    put(w[0], w[1], xp.asarray([1]))
    with pytest.raises(IndexError):
        put(w[0], w[1], xp.asarray([7]))
    assert w.tolist() == [[0, 1, 0], [0, 0, 0]]
