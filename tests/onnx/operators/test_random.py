"""The random operators, by their statistics: each bound is five standard errors."""

import math

import numpy as np
import pytest

import pumice
from tests.support.nodes import BOTH, run, symbolic
from tests.support.running import assert_close, counted, normal, session

COUNT = 100_000
ZEROS = {"x": np.zeros((COUNT // 100, 100), np.float32)}
TYPES = {"float": 1, "float16": 10, "double": 11}


def draw(body, profile, feeds=ZEROS, **options):
    return session(symbolic(body, feeds, **options), profile, seed=1).run(None, feeds)


def assert_share(hits, chance):
    assert abs(hits.mean() - chance) <= 5 * math.sqrt(chance * (1 - chance) / hits.size)


def assert_independent(a, b):
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 5 / math.sqrt(a.size)


@BOTH
@pytest.mark.parametrize("kind", TYPES)
def test_uniform_stays_below_its_end(profile, kind):
    attributes = f"dtype={TYPES[kind]}, low=-2.0, high=6.0"
    body = (
        f"y = RandomUniformLike<{attributes}>(x) z = RandomUniform<{attributes}, shape=[{COUNT}]>()"
    )
    y, z = draw(body, profile, outputs=f"{kind} y,{kind} z")
    assert (y.shape, z.shape) == (ZEROS["x"].shape, (COUNT,))
    for x in (y.ravel(), z):
        assert x.min() >= -2 and x.max() < 6
        for point in (-1.5, 0, 2, 5.5):
            assert_share(x < point, (point + 2) / 8)
        assert_independent(x[1:], x[:-1])
    assert_independent(y, z)


@BOTH
@pytest.mark.parametrize("kind", TYPES)
def test_normal(profile, kind):
    attributes = f"dtype={TYPES[kind]}, mean=1.0, scale=2.0"
    body = (
        f"y = RandomNormalLike<{attributes}>(x) z = RandomNormal<{attributes}, shape=[{COUNT}]>()"
    )
    y, z = draw(body, profile, outputs=f"{kind} y,{kind} z")
    for x in (y, z):
        assert np.isfinite(x).all()
        for point in (-3, -1, 0, 0.5, 2):
            assert_share(x < 1 + 2 * point, (1 + math.erf(point / math.sqrt(2))) / 2)
    assert_independent(y, z)


@BOTH
def test_bernoulli(profile):
    chances = np.float32([0, 0.01, 0.5, 0.8, 1])
    feeds = {"x": np.tile(chances, (COUNT // 5, 1))}
    (hits,) = draw("y = Bernoulli<dtype=9>(x)", profile, feeds, outputs="bool y")
    for column, chance in zip(hits.T, chances, strict=True):
        assert_share(column, chance)


@BOTH
def test_multinomial_never_draws_what_is_masked(profile):
    chances = np.array([[0, 0.1, 0, 0.6, 0.3, 0], [0.5, 0, 0, 0, 0.25, 0.25]])
    with np.errstate(divide="ignore"):
        feeds = {"x": np.float32(np.log(chances) + 500)}
    (drawn,) = draw("y = Multinomial<sample_size=20000>(x)", profile, feeds, outputs="int32 y")
    for (row, number), chance in np.ndenumerate(chances):
        assert_share(drawn[row] == number, chance)


DROPOUT = "y, m = Dropout(x, r, t)"


@BOTH
def test_dropout_trains_only_when_told(profile):
    feeds = {"x": normal(COUNT), "r": np.array(0.25, "f"), "t": np.array(True)}
    ours = session(symbolic(DROPOUT, feeds, "float y,bool m"), profile, seed=1)
    y, kept = ours.run(None, feeds)
    assert_share(kept, 0.75)
    assert_close(y, feeds["x"] * kept / 0.75)
    y, kept = ours.run(None, {**feeds, "t": np.array(False)})
    assert kept.all() and np.array_equal(y, feeds["x"])
    with pytest.raises(pumice.InputError, match="ratio must be"):
        ours.run(None, {**feeds, "r": np.array(1, "f")})


@pytest.mark.parametrize("opset", [7, 10, 21])
def test_dropout_costs_nothing_in_inference(opset):
    feeds = {"x": normal(5, 6)}
    ours = session(symbolic("a = Relu(x) b = Dropout(a) y = Neg(b)", feeds, opset=opset), "gpu")
    assert_close(ours.run(None, feeds)[0], -np.maximum(feeds["x"], 0))
    assert counted(lambda: ours.run(None, feeds))["dispatches"] == 1


@BOTH
def test_calls_differ_and_seeds_repeat(profile):
    def calls(attributes, seed, device=profile):
        source = symbolic(f"y = RandomUniformLike{attributes}(x)", ZEROS)
        ours = session(source, device, seed=seed)
        return np.array([ours.run(None, ZEROS)[0] for _ in range(2)])

    first = calls("", 7)
    assert_independent(*first)
    assert_independent(first, calls("", 8))
    assert np.array_equal(first, calls("", 7, "cpu"))
    assert not np.array_equal(calls("", None), calls("", None))
    own = calls("<seed=0.0>", None)
    assert_independent(*own)
    assert_independent(own, calls("<seed=0.5>", None))
    assert np.array_equal(own, calls("<seed=0.0>", None))


@BOTH
def test_nothing_to_draw(profile):
    assert run("y = RandomNormalLike(x)", profile, {"x": normal(3, 0)}).shape == (3, 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("RandomUniformLike<dtype=6>(x)", "draws floats"),
        ("RandomNormal<shape=[-1]>()", "not a shape"),
        ("Multinomial(x)", "cannot draw"),
    ],
)
def test_bad_input(body, message):
    with pytest.raises(pumice.Error, match=message):
        run(f"y = {body}", "cpu", {"x": normal(4)})
