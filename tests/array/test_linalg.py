import inspect
from itertools import cycle

import numpy as np
import pytest
import scipy.linalg

import pumice
import pumice.array as xp
from pumice.array import linalg
from tests.support.arrays import assert_same, check, sample
from tests.support.running import assert_close, measured
from tests.support.sweeps import covering

DTYPES = ["float32", "float64", "complex64", "complex128"]
SQUARE = [(1, 1), (2, 3, 5, 5), (32, 32), (33, 33), (2, 64, 64), (70, 70)]
OBLONG = [(1, 4), (4, 1), (2, 7, 3), (3, 7), (80, 20), (2, 75, 40), (40, 75)]


def on_cpu(x):
    return xp.asarray(x, device="cpu")


def wide(x):
    x = np.asarray(x)
    return x.astype(np.result_type(x, np.float64))


def adjoint(x):
    return x.conj().mT


def definite(shape, dtype):
    x = wide(sample(shape, dtype))
    return (x @ adjoint(x) + np.eye(shape[-1])).astype(dtype)


def ill_conditioned(size, dtype):
    """Its singular values fall to 100 times the rounding error."""
    u, _, vh = np.linalg.svd(wide(sample((size, size), dtype)))
    return (u * np.geomspace(1, 100 * np.finfo(dtype).eps, size) @ vh).astype(dtype)


def assert_product(left, right, expected, dtype):
    """Backward stability: the residual is a few rounding errors of the factors' size."""
    assert left.dtype == right.dtype == dtype
    left, right = wide(left), wide(right)
    assert (left @ right).shape == expected.shape
    bound = 4 * np.finfo(dtype).eps * np.linalg.norm(abs(left) @ abs(right))
    assert np.linalg.norm(left @ right - expected) <= bound


def check_solve(a, device):
    b = sample((*a.shape[:-1], 3), a.dtype, seed=1)
    assert_product(a, linalg.solve(xp.asarray(a, device=device), b), b, a.dtype)


def check_cholesky(a, device):
    factor = np.asarray(linalg.cholesky(xp.asarray(np.tril(a), device=device)))
    assert not np.triu(factor, 1).any()
    assert (np.linalg.diagonal(factor) == abs(np.linalg.diagonal(factor))).all()
    assert_product(factor, adjoint(factor), a, a.dtype)


def check_qr(a, device, mode="reduced"):
    q, r = map(np.asarray, linalg.qr(xp.asarray(a, device=device), mode=mode))
    expected = np.linalg.qr(wide(a), mode)
    assert (q.shape, r.shape) == (expected.Q.shape, expected.R.shape)
    assert not np.tril(r, -1).any()
    assert_product(q, r, a, a.dtype)
    assert_product(adjoint(q), q, adjoint(expected.Q) @ expected.Q, a.dtype)
    return r, expected.R


def check_determinants(a, device):
    x, (sign, logarithm) = xp.asarray(a, device=device), np.linalg.slogdet(wide(a))
    tolerance = np.finfo(a.dtype).eps * a.shape[-1] * np.linalg.cond(wide(a)).max()
    assert_same(linalg.det(x), np.linalg.det(wide(a)).astype(a.dtype), 4 * tolerance)
    result = linalg.slogdet(x)
    assert_same(result.sign, sign.astype(a.dtype), 4 * tolerance)
    assert result.logabsdet.dtype == a.real.dtype
    np.testing.assert_allclose(np.asarray(result.logabsdet), logarithm, 0, 4 * tolerance)


@pytest.mark.parametrize(("shape", "dtype"), [*zip(SQUARE + SQUARE[::-1], cycle(DTYPES))], ids=str)
@covering("shape", "dtype")
def test_square_matrices(shape, dtype):
    a = sample(shape, dtype)
    check_solve(a, "cpu")
    assert_product(a, linalg.inv(on_cpu(a)), np.broadcast_to(np.eye(shape[-1]), shape), dtype)
    check_cholesky(definite(shape, dtype), "cpu")
    check_determinants(a / shape[-1] ** 0.5, "cpu")


@pytest.mark.parametrize(("shape", "dtype"), [*zip(SQUARE + OBLONG, cycle(DTYPES))], ids=str)
def test_qr_has_the_signs_of_lapack(shape, dtype):
    for mode in ("reduced", "complete"):
        r, expected = check_qr(sample(shape, dtype), "cpu", mode)
        signs = (np.sign(np.linalg.diagonal(x).real) for x in (r, expected))
        np.testing.assert_array_equal(*signs)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", SQUARE + OBLONG, ids=str)
def test_lu_is_that_of_scipy(shape, dtype):
    a = sample(shape, dtype)
    p, lower, upper = scipy.linalg.lu(a)
    assert_same(linalg.lu(on_cpu(a)), (p.real, lower, upper))


def test_the_other_forms_of_factors():
    a, square = sample((2, 5, 4), "complex128"), definite((4, 4), "complex128")
    assert_same(linalg.lu(on_cpu(a), permute_l=True), scipy.linalg.lu(a, permute_l=True))
    assert_same(linalg.lu(on_cpu(a), p_indices=True), scipy.linalg.lu(a, p_indices=True))
    check(lambda np, x: np.linalg.qr(x, "r"), "cpu", a)
    check(lambda np, x: np.linalg.cholesky(x, upper=True), "cpu", np.triu(square))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ill_conditioned_matrices_leave_small_residuals(dtype):
    a = ill_conditioned(70, dtype)
    b = a @ sample((70, 2), dtype)
    assert_product(a, linalg.solve(on_cpu(a), b), b, dtype)
    check_qr(a, "cpu")


@pytest.mark.parametrize("size", [5, 40])
def test_qr_of_matrices_without_full_rank(size):
    a = sample((size, size), "float64")
    a[:, 1], a[:, 3] = 0, a[:, 2]
    check_qr(a, "cpu")
    for special in (np.zeros_like(a), np.triu(a)):
        check(lambda np, x: np.linalg.qr(x), "cpu", special)


def test_small_matrices_on_every_profile(device):
    check_solve(sample((3, 4, 4)), device)
    check_determinants(sample((3, 4, 4)), device)


def test_panels_on_the_device(gpu):
    check_solve(sample((40, 40)), gpu)
    check_qr(sample((50, 35), "float64"), gpu)


def test_complex_matrices_on_the_device(gpu):
    check_solve(sample((5, 5), "complex64"), gpu)


def test_another_size_compiles_nothing(gpu):
    check_cholesky(definite((2, 40, 40), "float64"), gpu)
    with measured() as changes:
        check_cholesky(definite((3, 50, 50), "float64"), gpu)
    assert changes["kernels_compiled"] == 0


@pytest.mark.parametrize("scale", [2.0**100, 2.0**-100])
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_nothing_leaves_the_range_needlessly(scale, dtype):
    a = sample((6, 6), dtype)
    x = on_cpu(a * scale)
    q, r = linalg.qr(x)
    assert_same((q, r / scale), np.linalg.qr(a))
    assert_same(linalg.solve(x, x), np.eye(6, dtype=dtype))
    for order in (2, 3, -2):
        assert_same(linalg.vector_norm(x, ord=order) / scale, np.linalg.vector_norm(a, ord=order))
    assert_same(linalg.slogdet(x).logabsdet, np.linalg.slogdet(a * scale).logabsdet)
    balanced = np.diag(np.array([scale, scale, 3, 1 / scale, 1 / scale], dtype))
    assert complex(linalg.det(on_cpu(balanced))) == 3
    assert abs(complex(linalg.det(x))) == (np.inf if scale > 1 else 0)


@pytest.mark.parametrize(
    ("left", "right"),
    [((4, 4), (4,)), ((3, 4, 4), (4,)), ((1, 1, 4, 4), (3, 4, 2)), ((2, 1, 4, 4), (3, 4, 2))],
)
def test_solve_broadcasts(left, right):
    a, b = sample(left, "float64"), sample(right, "complex64")
    check(lambda np, a, b: np.linalg.solve(a, b), "cpu", a, b)


@pytest.mark.parametrize("size", [5, 40])
@pytest.mark.parametrize("trans", [0, "T", 2])
@pytest.mark.parametrize(("lower", "unit"), [(True, False), (False, False), (False, True)])
@covering("size trans", "trans lower unit", "size lower unit")
def test_solve_triangular(size, trans, lower, unit):
    a = sample((size, size), "complex128") / size + 2 * np.eye(size)
    b = sample((size, 2), "complex128")
    expected = scipy.linalg.solve_triangular(a, b, trans, lower, unit)
    a[(np.triu_indices if lower else np.tril_indices)(size, 0 if unit else 2 * lower - 1)] = np.nan
    assert_same(linalg.solve_triangular(on_cpu(a), b, trans, lower, unit), expected)


FAILING = {
    "inv": linalg.inv,
    "solve": lambda x: linalg.solve(x, x),
    "solve_triangular": lambda x: linalg.solve_triangular(x, x),
    "cholesky": linalg.cholesky,
    "matrix_power": lambda x: linalg.matrix_power(x, -1),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("size", [3, 40])
def test_a_singular_matrix_raises(name, size):
    a = np.stack([np.eye(size)] * 2)
    a[1, -1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError, match=f"^{name}: a matrix is"):
        FAILING[name](on_cpu(a))


def test_a_singular_matrix_on_the_device(gpu):
    a = xp.asarray(np.ones((3, 4, 4), "float32"), device=gpu)
    with pytest.raises(linalg.LinAlgError):
        linalg.solve(a, sample((3, 4, 3)))
    assert_same(linalg.slogdet(a), np.linalg.slogdet(np.ones((3, 4, 4), "float32")))


def test_nan_stays_in_its_own_matrix():
    a = sample((3, 40, 40), "float64")
    a[0, 2, 3], a[1, 0, 5] = np.nan, np.inf
    result = np.asarray(linalg.inv(on_cpu(a)))
    assert np.isnan(result[0]).all()
    assert_close(result[1], np.linalg.inv(a[1]))
    assert_product(a[2], result[2], np.eye(40), "float64")
    assert (np.sort(np.asarray(linalg.lu(on_cpu(a), p_indices=True)[0])) == np.arange(40)).all()


OF_ONE_MATRIX = ["cholesky", "det", "slogdet", "inv", "qr", "eigh", "eigvalsh", "svd", "svdvals"]


@pytest.mark.parametrize("name", [*OF_ONE_MATRIX, "pinv", "matrix_norm", "trace", "diagonal"])
def test_integers_and_empty_arrays_through_numpy(name):
    whole = np.array([[4, 1, 0], [1, 3, 1], [0, 1, 5]], "int16")
    for a in (whole, sample((0, 3, 3)), sample((2, 0, 0), "complex64")):
        function = getattr(np.linalg, name)
        assert_same(function(on_cpu(a)), function(a))


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (0, 3, 2)])
def test_empty_oblong_matrices(shape):
    check(lambda np, x: (np.linalg.qr(x), np.linalg.qr(x, "complete")), "cpu", sample(shape))
    p, lower, upper = linalg.lu(on_cpu(sample(shape)))
    assert_same(p @ lower @ upper, sample(shape))
    assert_same(linalg.matrix_rank(on_cpu(sample(shape))), np.zeros(shape[:-2], "int64"))


@pytest.mark.parametrize("order", [0, 1, 2, 3, 0.5, -1, -2, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
def test_vector_norms(order, dtype):
    def norms(np, x):
        return [
            np.linalg.vector_norm(x, ord=order),
            np.linalg.vector_norm(x, ord=order, axis=(2, 0), keepdims=True),
            np.linalg.norm(x, order, 1),
        ]

    check(norms, "cpu", sample((3, 4, 5), dtype))


@pytest.mark.parametrize("order", [2, 3, -1, np.inf])
def test_norms_of_special_values(order):
    x = np.array([[0, 0], [np.inf, 1], [np.nan, np.inf], [0, 2], [np.inf, np.inf]], "float32")
    for rows in (x, x[:, :0], x[:0]):
        check(lambda np, x: np.linalg.vector_norm(x, ord=order, axis=1), "cpu", rows)


@pytest.mark.parametrize("order", [None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf])
def test_matrix_norms_and_conditions(order):
    def norms(np, x):
        return [
            np.linalg.matrix_norm(x, ord=order, keepdims=True),
            np.linalg.norm(x, order, (2, 0)),
            np.linalg.norm(x[0], order),
            np.linalg.cond(x, order),
        ]

    check(norms, "cpu", sample((3, 4, 4), "complex128"))


def test_norms_on_the_device(device):
    x = sample((3, 50)) * np.float32([[1e30], [1], [1e-30]])
    expected = np.linalg.norm(wide(x), axis=1)
    result = linalg.norm(xp.asarray(x, device=device), axis=1)
    np.testing.assert_allclose(np.asarray(result), expected, 1e-6)


def test_the_condition_of_a_singular_matrix_is_infinite():
    x = np.array([[[1, 2], [2, 4]], [[1, np.nan], [0, 1]], [[1, 2], [3, 4]]])
    check(lambda np, x: np.linalg.cond(x, 1), "cpu", x)


@pytest.mark.parametrize("n", [0, 1, 2, 5, 6, -1, -3])
def test_matrix_power(n):
    for a in (sample((2, 3, 3), "complex128"), np.array([[2, 1], [1, 1]])):
        check(lambda np, x: np.linalg.matrix_power(x, n), "cpu", a)


def test_products():
    def products(np, a, b, v):
        return [
            np.linalg.cross(a, v),
            np.linalg.cross(a[:3], b[:, :3], axis=-2),
            np.linalg.outer(v, b[0]),
            np.linalg.trace(a[None], offset=-1, dtype="complex128"),
            np.linalg.multi_dot([a, b]),
            np.linalg.multi_dot([a, b, a, v]),
            np.linalg.multi_dot([v, b, a, b]),
            np.linalg.multi_dot([v, b, a, v]),
        ]

    check(products, "cpu", *(sample(shape, "float64") for shape in [(4, 3), (3, 4), 3]))


def test_multi_dot_takes_the_cheap_order():
    column = xp.ones((2**20, 1), device="cpu")  # from the left, it would need 8 TiB
    assert float(linalg.multi_dot([column, column.T, column])[0, 0]) == 2**20


def test_systems_of_tensors():
    def solved(np, a, b):
        moved = np.moveaxis(a, -1, 0)
        return [np.linalg.tensorinv(a), np.linalg.tensorsolve(moved, b, axes=(0,))]

    check(solved, "cpu", sample((2, 3, 6), "float64"), sample((2, 3), "float64"))


def test_work_on_the_host_returns_to_the_device_and_is_explained(gpu):
    a, b = sample((5, 3)), sample(5)
    x = xp.asarray(a, device=gpu)
    results = linalg.lstsq(x, b)
    assert_same(results, np.linalg.lstsq(a, b))
    assert {result.device for result in results} == {gpu}
    assert "lstsq ran in LAPACK on the host" in str(pumice.explain(results[0]))
    with pytest.raises(TypeError, match=r"^svd runs on the host"):
        pumice.jit(linalg.svd)(x)


def test_eigenvalues_are_always_complex():
    a = np.float32([[2, 1], [0, 3]])
    values, vectors = linalg.eig(on_cpu(a))
    assert_same(values, np.complex64([2, 3]))
    assert_same(linalg.eigvals(on_cpu(a)), np.complex64([2, 3]))
    assert_same(a @ vectors, np.asarray(vectors * values))


def test_tolerances_of_rank_and_pinv():
    x, cuts = on_cpu(np.stack([np.diag([4, 2, 1e-17])] * 2)), on_cpu([0.1, 0.6])
    assert_same(linalg.matrix_rank(x), np.array([2, 2]))
    assert_same(linalg.matrix_rank(x, rtol=cuts), np.array([2, 1]))
    assert_same(linalg.matrix_rank(x, 3), np.array([1, 1]))
    expected = np.stack([np.diag([0.25, 0.5, 0]), np.diag([0.25, 0, 0])])
    assert_same(linalg.pinv(x, rtol=cuts), expected)


@pytest.mark.parametrize("extension", ["linalg", "fft"])
def test_every_call_of_numpy_fits(extension):
    theirs, ours = getattr(np, extension), getattr(xp, extension)
    assert set(theirs.__all__) <= set(ours.__all__)
    for name in set(theirs.__all__) - {"LinAlgError"}:
        parameters = inspect.signature(getattr(theirs, name)).parameters.values()
        parameters = [x for x in parameters if x.name != "out"]
        own = inspect.signature(getattr(ours, name))
        unnamed = [x.name for x in parameters if x.kind == x.POSITIONAL_ONLY]
        named = {x.name: x.name for x in parameters if x.name not in unnamed}
        in_order = [x.name for x in parameters if x.kind != x.KEYWORD_ONLY]
        by_name = own.bind(*unnamed, **named).arguments
        assert own.bind(*in_order).arguments.items() <= by_name.items(), name


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        *((name, [sample(3)], np.linalg.LinAlgError) for name in OF_ONE_MATRIX),
        *((name, [sample((2, 2), "float16")], TypeError) for name in OF_ONE_MATRIX),
        ("inv", [sample((2, 3))], np.linalg.LinAlgError),
        ("solve", [sample((2, 2)), sample(3)], ValueError),
        ("solve", [sample((2, 2, 2)), sample((3, 2, 1))], ValueError),
        ("qr", [sample((2, 2)), "thin"], ValueError),
        ("eig", [np.full((2, 2), np.nan)], np.linalg.LinAlgError),
        ("eigh", [sample((2, 2)), "X"], ValueError),
        ("lstsq", [sample((3, 2)), sample(2)], np.linalg.LinAlgError),
        ("matrix_power", [sample((2, 2)), 0.5], TypeError),
        ("matrix_power", [sample((2, 3)), 2], np.linalg.LinAlgError),
        ("norm", [sample(3), "fro"], ValueError),
        ("norm", [sample((2, 2)), 3], ValueError),
        ("norm", [sample((2, 2, 2)), 1], ValueError),
        ("cond", [sample((0, 0))], np.linalg.LinAlgError),
        ("cross", [sample(2), sample(2)], ValueError),
        ("outer", [sample((2, 2)), sample(2)], ValueError),
        ("multi_dot", [[sample((2, 2))] * 2 + [sample((3, 2))]], ValueError),
        ("tensorsolve", [sample((2, 3)), sample(2)], np.linalg.LinAlgError),
    ],
)
def test_mistakes_raise_as_in_numpy(name, arguments, error):
    with pytest.raises(error):
        getattr(np.linalg, name)(*arguments)
    with pytest.raises(error, match=f"^{name}") as raised:
        getattr(linalg, name)(*arguments)
    assert isinstance(raised.value, pumice.Error)
