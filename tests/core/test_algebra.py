import itertools
import math
import random

import numpy as np
import pytest

from pumice.core.algebra import (
    Index,
    Quotient,
    Remainder,
    Symbol,
    atoms,
    divide,
    evaluate,
    is_nonnegative,
    of,
    product,
    ravel,
    recombine,
    substitute,
    unravel,
)
from tests.support.sweeps import first

N, M = of(Symbol("n", 2)), of(Symbol("m", 2))


def random_term(rng, leaves, depth):
    """A term, and a function that computes the same with plain integers."""
    if not depth:
        leaf = rng.choice([*leaves, rng.randint(0, 9)])
        return leaf, lambda values: evaluate(leaf, values)
    (a, f), (b, g) = random_term(rng, leaves, depth - 1), random_term(rng, leaves, depth - 1)
    size = rng.choice([2, 3, 4, 6, 12, N, M, N * M, N + 1, 2 * M])
    return rng.choice(
        [
            lambda: (recombine(a + b), lambda v: f(v) + g(v)),
            lambda: (a - b, lambda v: f(v) - g(v)),
            lambda: (recombine(a * size + b), lambda v: f(v) * evaluate(size, v) + g(v)),
            lambda: (divide(a, size)[0], lambda v: f(v) // evaluate(size, v)),
            lambda: (divide(a, size)[1], lambda v: f(v) % evaluate(size, v)),
        ]
    )()


@pytest.mark.parametrize("seed", first(4, range(8)))
def test_simplifying_never_changes_a_value_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    indices = [Index("i", 4), Index("j", N), Index("k", 6 * M)]
    for _ in range(150):
        term, plain = random_term(rng, [N, M, *map(of, indices)], depth=rng.randint(1, 4))
        halved = substitute(term, indices[2], 2 * of(Index("h", 3 * M)) + 1)
        for _ in range(10):
            values = {"n": rng.randint(2, 7), "m": rng.randint(2, 7)}
            values |= {i.name: rng.randrange(evaluate(i.extent, values)) for i in indices}
            assert evaluate(term, values) == plain(values)
            assert plain(values) >= 0 or not is_nonnegative(term)
            odd = values | {"k": values["k"] | 1, "h": values["k"] // 2}
            assert evaluate(halved, odd) == plain(odd)


@pytest.mark.parametrize(
    "shape", [(2, 3, 4), (N, 12, M), (N, 1, M, 64), (N, divide(M - 1, 2)[0] + 1, 8)], ids=str
)
def test_a_contiguous_offset_has_no_division(shape):
    index = of(Index("i", product(shape)))
    assert ravel(unravel(index, shape), shape) == index


def test_a_vector_within_one_head_stays_a_vector():
    run = of(Index("run", 96))
    lanes = [divide(4 * run + lane, 32) for lane in range(4)]
    assert len({head for head, _ in lanes}) == 1
    assert [within - lanes[0][1] for _, within in lanes] == [0, 1, 2, 3]


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))), ids=str)
def test_reshaping_around_a_permutation_divides_only_what_is_not_negative(axes):
    """Kernels divide unsigned numbers."""
    source, shape = np.arange(120).reshape(4, 5, 6), (3, 10, 4)
    permuted = source.transpose(axes)
    position = unravel(of(Index("i", 120)), permuted.shape)
    offset = ravel([position[axes.index(axis)] for axis in range(3)], source.shape)
    offset = ravel(unravel(offset, shape)[::-1], shape[::-1])
    expected = np.arange(120).reshape(shape[::-1]).T.reshape(source.shape).transpose(axes)
    assert [evaluate(offset, {"i": i}) for i in range(math.prod(shape))] == list(expected.flat)
    pending = list(atoms(offset))
    while pending:
        if isinstance(atom := pending.pop(), Quotient | Remainder):
            assert all(evaluate(atom.dividend, {"i": i}) >= 0 for i in range(120))
            pending += atoms(atom.dividend)
