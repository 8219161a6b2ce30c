import itertools
import math
import operator
import warnings

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.array.lazy import execution
from tests.support.arrays import assert_same, check, sample

DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
UFUNCS = {
    name: ufunc
    for name in xp.__all__
    if isinstance(ufunc := getattr(np, name, None), np.ufunc)
    and not ufunc.signature
    and name not in ("divmod", "fabs")
    and ufunc.__name__ == name
}
ORDERING = ("less", "less_equal", "greater", "greater_equal", "maximum", "minimum", "fmax", "fmin")
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, math.inf, -math.inf, math.nan]


def test_the_table_of_functions_is_not_empty():
    assert len(UFUNCS) > 70


@pytest.mark.parametrize("name", UFUNCS)
def test_dtypes_are_numpys_for_arrays_and_python_numbers(name):
    ufunc, kinds = UFUNCS[name], [*(np.ones(2, dtype) for dtype in DTYPES), True, 2, 1.5, 1j]
    for operands in itertools.product(kinds, repeat=ufunc.nin):
        if not any(isinstance(x, np.ndarray) for x in operands):
            continue
        ours = [xp.asarray(x, device="cpu") if isinstance(x, np.ndarray) else x for x in operands]
        try:
            with np.errstate(all="ignore"):
                expected = ufunc(*operands)
            if name in ORDERING and np.result_type(*operands).kind == "c":
                raise TypeError
        except TypeError:
            with pytest.raises(TypeError, match="not defined for"):
                getattr(xp, name)(*ours)
        else:
            assert getattr(xp, name)(*ours).dtype == expected.dtype, operands


def _all_at_once(device, operands, names):
    """One program, since each costs a compilation."""
    pairs = {}
    for name in names:
        given = operands[: UFUNCS[name].nin]
        try:
            with np.errstate(all="ignore"):
                expected = UFUNCS[name](*given)
        except TypeError:
            continue
        pairs[name] = getattr(xp, name)(*(xp.asarray(x, device=device) for x in given)), expected
    execution.compute([ours.node for ours, _ in pairs.values()])
    return {name: (np.asarray(ours), expected) for name, (ours, expected) in pairs.items()}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_floats_have_numpys_infinities_nans_and_zeros(gpu, where, dtype):
    operands = np.array(list(itertools.product(EDGES, repeat=2)), dtype).T
    for name, (ours, expected) in _all_at_once(
        gpu if where == "gpu" else where, operands, UFUNCS
    ).items():
        tolerance = 5 * np.finfo(dtype).eps if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours, expected, tolerance, err_msg=name)
        if expected.dtype.kind == "f" and name not in (*ORDERING, "nextafter"):
            zeros = expected == 0
            assert (np.signbit(ours) == np.signbit(expected))[zeros].all(), name


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_integers_are_exact_up_to_their_limits(gpu, where, dtype):
    info = np.iinfo("uint8" if dtype == "bool" else dtype)
    edges = np.array([info.min, info.max, info.max - 1, 0, 1, 2, 7, 70], info.dtype)
    edges = np.concatenate([edges, -edges[4:]]).astype(dtype)
    operands = np.array(list(itertools.product(edges, repeat=2)), dtype).T
    names = [x for x in UFUNCS if "ii->i" in UFUNCS[x].types or "i->i" in UFUNCS[x].types]
    names = [*(x for x in names if x not in ("power", "reciprocal")), "less", "equal", "greater"]
    for name, (ours, expected) in _all_at_once(
        gpu if where == "gpu" else where, operands, names
    ).items():
        np.testing.assert_array_equal(ours, expected, name, strict=True)


def test_complex_numbers_go_through_every_function():
    operands = [sample(50, "complex128", seed) for seed in (0, 1)]
    names = [name for name in UFUNCS if name not in ORDERING]
    results = _all_at_once("cpu", operands, names)
    assert len(results) > 35
    for name, (ours, expected) in results.items():
        np.testing.assert_allclose(ours, expected, 1e-13, err_msg=name)


@pytest.mark.parametrize(
    "compare", [operator.lt, operator.le, operator.eq, operator.ne, operator.gt]
)
def test_signed_and_unsigned_integers_compare_exactly(gpu, compare):
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)

    def compared(_, a, b):
        a, small = a[:, None], a.astype("int8")
        return compare(a, b), compare(b, a), compare(small, 1000), compare(-1, b)

    check(compared, gpu, signed, unsigned)


def test_float16_is_rounded_after_each_operation(device):
    x = np.array([2048, 60000], np.float16)
    result = (xp.asarray(x, device=device) + 1 - 2048, xp.asarray(x, device=device) * 2 / 2)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.asarray(xp.stack(result)), [x + 1 - 2048, x * 2 / 2])


@pytest.mark.parametrize("name", ["erf", "erfc", "gamma", "lgamma"])
def test_special_functions_take_integers_too(gpu, name):
    result = getattr(xp, name)(xp.asarray([1, 2, 5], device=gpu))
    assert_same(result, np.array([getattr(math, name)(x) for x in (1, 2, 5)]))


@pytest.mark.parametrize(
    "function",
    [
        lambda np, x: np.clip(x, -0.5, x[0]),
        lambda np, x: np.clip(x.astype("int8"), -1000, 0),
        lambda np, x: (np.round(x * 100, -1), np.round(x, 2), np.round((x * 99).astype(int), -1)),
        lambda np, x: np.where(x > 0, x, 0),
        lambda np, x: np.where(x > 0, 1, 2j),
        lambda np, x: np.nan_to_num(np.log(x) / x.round(), nan=3, posinf=4, neginf=5),
        lambda np, x: np.isclose(x, x.round(), atol=0.2),
        lambda np, x: (np.sinc(x), np.angle(x + 1j), divmod(x, 0.3), 2**x, x**2, x**3),
        lambda np, x: x * np.float32(2) + [1, 2, 3, 4] if np is not xp else x * 2 + (1, 2, 3, 4),
    ],
)
def test_other_functions_of_each_element(gpu, function):
    check(function, gpu, sample((3, 4), "float64"))


def test_discarding_an_imaginary_part_warns():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        xp.astype(xp.asarray([1j]), xp.float32)
    assert [warning.category for warning in seen] == [np.exceptions.ComplexWarning]


MISTAKES = {
    "shapes": lambda np, x: x + x.T,
    "product": lambda np, x: x @ x,
    "bits of floats": lambda np, x: x & 1,
    "bools": lambda np, x: (x > 0) - (x > 0),
    "large number": lambda np, x: x.astype("int8") + 1000,
    "negative power": lambda np, x: x.astype("int8") ** -1,
    "in place": lambda np, x: operator.iadd(x.astype("int8"), 1.5),
    "in place shape": lambda np, x: operator.iadd(x[0], x),
    "axis": lambda np, x: x.sum(axis=2),
    "axis twice": lambda np, x: x.sum(axis=(0, 0)),
    "float axis": lambda np, x: x.sum(axis=1.0),
    "no maximum": lambda np, x: x[:0].max(),
    "no position": lambda np, x: x[:0].argmax(),
    "reshape": lambda np, x: x.reshape(5, -1),
    "transpose": lambda np, x: x.transpose(0, 0),
    "squeeze": lambda np, x: x.squeeze(0),
    "concat": lambda np, x: np.concat([x, x.T]),
    "stack": lambda np, x: np.stack([x, x[0]]),
    "broadcast": lambda np, x: np.broadcast_to(x, (3,)),
    "where": lambda np, x: np.where(x > 0, x, x.T),
    "index": lambda np, x: x[2],
    "indices": lambda np, x: x[[0, 5]],
    "many indices": lambda np, x: x[0, 0, 0],
    "float index": lambda np, x: x[1.5],
    "float slice": lambda np, x: x[1.5:],
    "mask": lambda np, x: x[(x > 0).T],
    "assignment": lambda np, x: operator.setitem(x, 0, [1, 2]),
    "read-only": lambda np, x: operator.setitem(np.broadcast_to(x, (2, 2, 3)), 0, 1),
    "truth": lambda np, x: bool(x),
    "number": lambda np, x: float(x),
    "length": lambda np, x: len(x[0, 0, ...]),
    "negative shape": lambda np, x: np.zeros(-1),
    "float shape": lambda np, x: np.zeros(2.0),
    "dtype": lambda np, x: x.astype("no such"),
    "ragged": lambda np, x: np.asarray([[1], [1, 2]]),
    "einsum": lambda np, x: np.einsum("ij,jk", x, x),
    "tensordot": lambda np, x: np.tensordot(x, x, 1),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_at_once_as_in_numpy(name):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as expected:
        MISTAKES[name](np, np.ones((2, 3)))
    public = next(kind for kind in expected.type.__mro__ if "._" not in f"{kind}")
    with pytest.raises(public) as raised:
        MISTAKES[name](xp, xp.ones((2, 3), device="cpu"))
    assert isinstance(raised.value, pumice.Error)
