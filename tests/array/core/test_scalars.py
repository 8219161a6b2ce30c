"""Where NumPy has a scalar, an augmented assignment rebinds. Arrays with no axes change."""

import copy
import operator
import pickle

import numpy as np
import pytest

import pumice
import pumice.array as xp

OF_A_VECTOR = (
    *("sum", "prod", "mean", "std", "max", "argmax", "ptp", "median", "average", "corrcoef", "cov"),
    *("nanmax", "nanmin", "nanvar", "nanmedian", "nanargmax", "nanargmin", "trapezoid"),
)
OF_NO_AXES = (
    *("asarray", "array", "copy", "zeros_like", "empty_like", "squeeze", "transpose", "flip"),
    *("sin", "real", "imag", "round", "nan_to_num", "sinc", "i0", "sum"),
)
CASES = {
    **{name: lambda np, v, name=name: getattr(np, name)(v) for name in OF_A_VECTOR},
    **{f"{name} of a scalar": lambda np, v, n=name: getattr(np, n)(v[0]) for name in OF_NO_AXES},
    **{
        f"{name} of an array": lambda np, v, name=name: getattr(np, name)(np.asarray(2.0))
        for name in OF_NO_AXES
        if name != "imag"
    },
    "element": lambda np, v: v[1],
    "computed element": lambda np, v: v[v.argmax()],
    "ellipsis": lambda np, v: v[1, ...],
    "computed ellipsis": lambda np, v: v[v.argmax(), ...],
    "row by an array": lambda np, v: v.reshape(3, 1)[np.asarray(1)],
    "zeros": lambda np, v: np.zeros(()),
    "reshape": lambda np, v: v[:1].reshape(()),
    "where": lambda np, v: np.where(v[0] > 0, v[1], v[2]),
    "dot": lambda np, v: v @ v,
    "inner": lambda np, v: np.inner(v, v),
    "tensordot": lambda np, v: np.tensordot(v, v, 1),
    "take": lambda np, v: np.take(v, 1),
    "unstack": lambda np, v: np.unstack(v)[0],
    "quantile": lambda np, v: np.quantile(v, 0.5),
    "interp": lambda np, v: np.interp(1.5, v, v),
    "rank": lambda np, v: np.linalg.matrix_rank(np.diag(v)),
    "cond": lambda np, v: np.linalg.cond(np.diag(v), 1),
    "astype of a scalar": lambda np, v: v[0].astype("float32"),
    "astype of an array": lambda np, v: np.ones(()).astype("float32"),
    "copied scalar": lambda np, v: copy.deepcopy(v[0].copy()),
    "copied array": lambda np, v: copy.deepcopy(np.ones(()).copy()),
    "pickled scalar": lambda np, v: pickle.loads(pickle.dumps(v[0])),
    "pickled array": lambda np, v: pickle.loads(pickle.dumps(np.ones(()))),
    "draw": lambda np, v: np.random.default_rng(0).normal(1, 0),
    "draw of a size": lambda np, v: np.random.default_rng(0).normal(1, 0, ()),
}


@pytest.mark.parametrize("name", CASES)
def test_other_names_see_what_they_do_in_numpy(name):
    def seen(np):
        vector = np.asarray([1.0, 2, 4])
        x = other = CASES[name](np, vector)
        if name.startswith("empty"):
            x[...] = 0
        x += 1
        return [float(np.sum(one)) for one in (x, other, vector)]

    np.testing.assert_allclose(seen(xp), seen(np), rtol=1e-12)


def times(np, step):
    t, found = 0.0, []
    for _ in range(3):
        t += step
        found.append(t)
    return np.stack(found)


def test_a_time_axis(device):
    step = xp.sum(xp.ones(2, device=device)) / 4
    assert times(xp, step).tolist() == [0.5, 1, 1.5]
    assert pumice.jit(lambda h: times(xp, h))(step).tolist() == [0.5, 1, 1.5]
    assert pumice.grad(lambda h: xp.sum(times(xp, h)))(step) == 6


def test_a_scalar_may_take_another_dtype_and_shape():
    x = xp.sum(xp.arange(3))
    x /= 2
    x += xp.arange(2)
    assert x.tolist() == [1.5, 2.5]


@pytest.mark.parametrize("spread", [xp.asarray, xp.atleast_1d, xp.ravel, lambda x: x[None]])
def test_a_scalar_has_no_views(spread):
    x = xp.sum(xp.ones(2))
    operator.iadd(spread(x), 1)
    assert x == 2


def test_a_scalar_can_be_assigned_to():
    x = xp.sum(xp.ones(2))
    x[...] += 1
    x[None] *= 2
    assert x == 6


def test_jit_tells_scalars_from_arrays():
    bump = pumice.jit(lambda x: operator.iadd(x, 1))
    array, scalar = xp.ones(()), xp.sum(xp.ones(1))
    assert [float(bump(x)) for x in (array, scalar, array, scalar)] == [2, 2, 3, 2]
    made, summed = pumice.jit(lambda x: (xp.asarray(x + 1), x + 1))(scalar)
    assert operator.iadd(made, 1) is made and operator.iadd(summed, 1) is not summed


def test_a_gradient_changes_in_place_if_its_argument_does():
    gradients = pumice.grad(lambda pair: pair[0] * pair[1])([xp.full((), 2.0), 3.0])
    for gradient in gradients:
        gradient *= 10
    assert [*map(float, gradients)] == [30, 2]
