"""Bad values raise what NumPy raises, also where they are only known after a trace."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import audio, image

SINGULAR, REGULAR = np.float32([[1, 2], [2, 4]]), np.float32([[2, 1], [1, 4]])
FACTORISING = {
    "inv": lambda a: np.linalg.inv(a),
    "solve": lambda a: np.linalg.solve(a, np.ones(2, "float32")),
    "cholesky": lambda a: np.linalg.cholesky(a),
}
TRANSFORMS = {
    "jit": pumice.jit,
    "grad": lambda f: pumice.grad(lambda a: f(a).sum()),
    "loop": lambda f: lambda a: pumice.loop(2, lambda _, x: x + 0 * f(x), a),
    "cond": lambda f: pumice.jit(lambda a: pumice.cond(a[0, 0] > 0, f, lambda x: -f(x), a)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", FACTORISING)
def test_a_bad_matrix_raises_under_a_trace(name, transform):
    traced = TRANSFORMS[transform](FACTORISING[name])
    with pytest.raises(np.linalg.LinAlgError):
        FACTORISING[name](SINGULAR)
    with pytest.raises(np.linalg.LinAlgError, match=f"^{name}: a matrix is [a-z ]+$"):
        np.asarray(traced(xp.asarray(SINGULAR, device="cpu")))
    assert np.isfinite(np.asarray(traced(xp.asarray(REGULAR, device="cpu")))).all()


@pytest.mark.parametrize("transform", ["grad", "loop"])
def test_a_bad_matrix_raises_on_a_gpu(gpu, transform):
    traced = TRANSFORMS[transform](np.linalg.inv)
    with pytest.raises(np.linalg.LinAlgError, match=r"^inv: a matrix is singular$"):
        np.asarray(traced(xp.asarray(SINGULAR, device=gpu)))
    assert np.isfinite(np.asarray(traced(xp.asarray(REGULAR, device=gpu)))).all()


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda w: np.average(w, weights=w), [1.0, -1.0]),
        (lambda n: 2**n, [1, -1]),
        (lambda x: np.nanargmax(x), [np.nan, np.nan]),
        (lambda w: np.cov(np.ones((2, 2)), fweights=w), [1.5, 2]),
    ],
)
def test_a_deferred_error_is_the_immediate_one(function, values):
    with pytest.raises(Exception) as expected:
        function(np.array(values))
    with pytest.raises(expected.type) as immediate:
        np.asarray(function(xp.asarray(values, device="cpu")))
    with pytest.raises(immediate.type) as deferred:
        np.asarray(pumice.jit(function)(xp.asarray(values, device="cpu")))
    assert str(deferred.value) == str(immediate.value)


def test_cond_guards_against_a_bad_matrix(device):
    invert = pumice.jit(lambda a: pumice.cond(xp.linalg.det(a), xp.linalg.inv, xp.zeros_like, a))
    assert not np.asarray(invert(xp.asarray(SINGULAR, device=device))).any()
    np.testing.assert_allclose(
        invert(xp.asarray(REGULAR, device=device)), np.linalg.inv(REGULAR), 1e-6
    )


def test_istft_with_a_traced_window_that_leaves_gaps():
    invert = pumice.jit(lambda window: audio.istft(xp.ones((9, 4), "complex64"), window=window))
    with pytest.raises(pumice.InputError, match=r"^istft: this window of 16 cannot be inverted"):
        np.asarray(invert(xp.asarray(np.eye(16)[0], device="cpu")))


@pytest.mark.parametrize("matrix", [[[1, 2, 0], [2, 4, 0]], [[0.1, 0.2, 0], [0.3, 0.6, 0]]])
def test_a_singular_warp_matrix_on_a_device(device, matrix):
    x, matrix = xp.ones((4, 4, 1), "float32", device=device), xp.asarray(matrix, "float32")
    with pytest.raises(np.linalg.LinAlgError, match=r"^warp_affine: the matrix is singular$"):
        np.asarray(image.warp_affine(x, matrix))


def test_an_angle_that_is_not_finite():
    with pytest.raises(pumice.InputError, match=r"^rotate: degrees must be finite$"):
        np.asarray(image.rotate(xp.ones((4, 4, 1), device="cpu"), xp.asarray(np.nan)))


@pytest.mark.parametrize(
    ("draw", "values", "error"),
    [
        (lambda rng, x: rng.normal(0, x), [1.0, -1.0], ValueError),
        (lambda rng, x: rng.exponential(x), [1.0, -1.0], ValueError),
        (lambda rng, x: rng.uniform(0, x), [1.0, np.inf], OverflowError),
        (lambda rng, x: rng.uniform(x, 2), [1.0, np.nan], OverflowError),
        (lambda rng, x: rng.uniform(-x, x), [1.0, 1e308], OverflowError),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_the_parameters_of_a_distribution(draw, values, error):
    with pytest.raises(error):
        draw(np.random.default_rng(0), np.array(values))
    rng = xp.random.default_rng(0, device="cpu")
    for function in (lambda x: draw(rng, x), pumice.jit(lambda x: draw(rng, x))):
        assert np.isfinite(np.asarray(function(values[0])))
        for given in (values[1], np.array(values), xp.asarray(values, device="cpu")):
            with pytest.raises(error):
                np.asarray(function(given))
