"""The closed forms for the gradients of systems, determinants and factorisations."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import autodiff
from pumice.graph import primitives as p
from pumice.graph.loops import Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import apply
from pumice.ops.linalg import lu, qr
from pumice.ops.linalg.cholesky import cholesky
from pumice.ops.linalg.matrices import summed
from tests.support import slopes
from tests.support.arrays import sample

LA = xp.linalg


def positive_qr(x):
    """LAPACK's signs jump where a column is clear below the diagonal, and these do not."""
    q, r = LA.qr(x)
    signs = xp.sign(xp.diagonal(r).real)
    return q * signs, r * signs[:, None]


CASES = {
    "solve": (LA.solve, (2, 3, 3), (3, 2)),
    "triangle": (LA.solve_triangular, (2, 3, 3), (2, 3, 1)),
    "unit triangle": (lambda a, b: LA.solve_triangular(a, b, "C", False, True), (3, 3), (3,)),
    "inv": (LA.inv, (2, 3, 3)),
    "det": (LA.det, (2, 1, 4, 4)),
    "det of one": (LA.det, (1, 1)),
    "slogdet": (LA.slogdet, (2, 3, 3)),
    "cholesky": (lambda x: LA.cholesky(x + 9 * xp.eye(3)), (2, 3, 3)),
    "square qr": (LA.qr, (2, 3, 3)),
    "tall qr": (LA.qr, (4, 2)),
    "wide qr": (LA.qr, (2, 4)),
    "complete qr": (lambda x: LA.qr(x, "complete"), (2, 5, 2)),
    "square lu": (LA.lu, (2, 3, 3)),
    "tall lu": (LA.lu, (4, 2)),
    "wide lu": (LA.lu, (2, 4)),
}
REAL = ("inv", "det", "det of one", "square qr", "square lu", "wide lu")
"""Complex numbers take thrice as long, and other cases try them on the same formulas."""


@pytest.mark.parametrize("name", CASES)
def test_function(name):
    function, *shapes = CASES[name]
    dtype = "float64" if name in REAL else "complex128"
    slopes.check_twice(function, *(sample(shape, dtype, i) for i, shape in enumerate(shapes)))


@pytest.mark.parametrize("x", [np.eye(3, dtype=complex), np.triu(np.arange(1.0, 13).reshape(4, 3))])
def test_qr_of_a_triangle(x):
    slopes.check_twice(positive_qr, x)


def test_columns_of_q_that_are_not_used_spoil_nothing():
    found = [
        pumice.grad(lambda x, mode=mode: xp.sum(LA.qr(x, mode).Q[:, :2]))(xp.eye(3, 2))
        for mode in ("reduced", "complete")
    ]
    np.testing.assert_array_equal(*found)


def test_lu_with_a_last_pivot_of_zero():
    slopes.check_twice(LA.lu, np.array([[1.0, 2], [2, 4]]))


def cofactors(x):
    found = np.zeros_like(x)
    for i, j in np.ndindex(x.shape):
        found[i, j] = (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(x, i, 0), j, 1))
    return found


SINGULAR = [
    [[1, 2, 0], [2, 4, 0], [0, 0, 1]],
    [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    [[0, 1, 2], [0, 3, 4], [0, 5, 7]],
    np.eye(3, k=1),
    np.ones((3, 3)),
    np.zeros((3, 3)),
]


def test_determinants_of_singular_matrices(gpu):
    x = np.array(SINGULAR, np.float32)
    expected = np.array([*map(cofactors, x)])
    for device in ("cpu", gpu):
        (found,) = slopes.gradients(lambda x: xp.sum(LA.det(x)), [x], device)
        np.testing.assert_allclose(found, expected, atol=1e-6 * abs(expected).max())


def test_cofactors_of_a_determinant_out_of_range():
    found = pumice.grad(LA.det)(xp.eye(2, dtype=xp.float32) * 1e-30)
    np.testing.assert_allclose(found, np.eye(2) * 1e-30, rtol=1e-6)


def test_second_derivatives_of_singular_determinants():
    slopes.check_twice(LA.det, np.array(SINGULAR) * (1 + 2j))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lu.solve(x, x)[0],
        lambda x: lu.determinant(x) * x,
        lambda x: lu.lu(x, 40).packed,
        lambda x: qr.qr(x, 40, 40)[0],
        cholesky,
    ],
)
def test_no_loop_keeps_a_matrix_for_each_step(function):
    x = apply(p.Input(0, (1, 40, 40), np.dtype("float32")))
    _, found = autodiff.gradients(lambda xs: [summed(function(*xs), range(3))], [x])
    loops = [y.primitive for y in nodes(found) if isinstance(y.primitive, Repeat)]
    assert loops
    for loop in loops:
        assert set(loop.results[loop.states :]).isdisjoint(loop.parameters)


def test_several_panels():
    x = sample((34, 34), "float64") / 6 + 2 * np.eye(34)
    (found,) = slopes.gradients(LA.det, [x], "cpu")
    np.testing.assert_allclose(found, np.linalg.det(x) * np.linalg.inv(x).T, rtol=1e-9)
