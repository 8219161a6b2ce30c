"""`grad`, `value_and_grad`, `stop_gradient` and `custom_gradient` as users call them."""

from dataclasses import dataclass

import numpy as np
import pytest

import pumice
import pumice.array as xp
import pumice.lang as pl
from pumice import grad, stop_gradient, value_and_grad
from tests.support import slopes
from tests.support.arrays import assert_same, sample
from tests.support.running import measured


@dataclass
class Line:
    slope: xp.Array
    scale: float


def test_a_gradient_is_nested_as_its_argument():
    tree = {"line": Line(xp.asarray([1.0, 2.0]), 3.0), "rest": [4.0, xp.arange(2), None, "name"]}

    def total(tree):
        return (
            xp.sum(tree["line"].slope ** 2 * tree["rest"][1]) * tree["line"].scale * tree["rest"][0]
        )

    value, found = value_and_grad(total)(tree)
    assert value == 48 and found["line"].scale is None
    assert_same(found["line"].slope, [0.0, 48.0])
    assert found["rest"][0] == 12 and found["rest"][1:] == [None] * 3


def test_a_list_of_numbers_that_have_gradients():
    assert grad(lambda x: xp.sum(xp.asarray([x, 2 * x]) ** 2))(1.0) == 10


def test_argnums_keywords_and_aux():
    def function(a, b, c, *, scale):
        return a * b * c * scale, {"sum": a + c, "note": "text"}

    (dc, da), aux = grad(function, (-1, 0), has_aux=True)(2.0, 3.0, 5.0, scale=10)
    assert (dc, da, aux) == (60, 150, {"sum": 7, "note": "text"})


def test_one_array_in_two_roles():
    x = xp.asarray(3.0)
    assert grad(lambda y: y * x)(x) == 3
    assert grad(lambda a, b: a * b * b, (0, 1))(x, x) == (9, 18)
    assert grad(lambda x: x * grad(lambda y: x * y * y)(x))(x) == 54


def test_constants_unused_and_empty_arguments():
    found = grad(lambda x: xp.sum(xp.exp(x[0])) + xp.sum(x[2]))(
        [xp.zeros(2), xp.ones(3), xp.ones(0)]
    )
    assert_same(found, [np.ones(2), np.zeros(3), np.zeros(0)])
    assert grad(lambda x: 1.0)(2.0) == 0


def test_python_may_branch_on_values_and_print_them():
    def halved(x):
        while x > 1:
            x = x / 2
        assert f"{x:.3f}" == "0.625"
        return x * float(stop_gradient(x))

    assert grad(halved)(5.0) == 0.625 / 8


@pytest.mark.parametrize("read", [float, np.asarray, lambda x: xp.linalg.svdvals(x[None, None])[0]])
def test_a_gradient_is_not_lost_in_silence(read):
    with pytest.raises(TypeError, match="`grad`"):
        grad(lambda x: x * read(x * 2))(1.0)


def test_assignments_reach_the_caller():
    seen, x = xp.zeros(2), xp.ones(2)

    def function(x):
        seen[...] += x
        x *= 3
        return xp.sum(x * seen)

    assert_same(grad(function)(x), [6.0, 6.0])
    assert_same([seen, x], [np.ones(2), np.full(2, 3.0)])


def test_under_jit_and_around_it(device):
    def loss(w, x, scale):
        return xp.mean(xp.tanh(x @ w) ** 2) * scale

    w, x = (xp.asarray(sample(shape), device=device) for shape in ((6, 5), (7, 6)))
    compiled = pumice.jit(grad(loss))
    for scale in (1.0, 2.5):
        y = np.tanh(np.asarray(x, np.float64) @ np.asarray(w))
        expected = np.asarray(x).T @ (2 * y * (1 - y * y)) * scale / y.size
        for function in (compiled, grad(pumice.jit(loss))):
            assert_same(function(w, x, scale), expected.astype(np.float32))


def test_another_size_compiles_nothing(gpu):
    step = grad(lambda w, x: xp.sum(xp.tanh(x * w)))
    for count in (5, 9):
        with measured() as changes:
            step(xp.ones(8, device=gpu), xp.ones((count, 8), device=gpu)).compute()
    assert changes["kernels_compiled"] == 0


def test_the_gradient_sees_the_same_random_numbers():
    rng = xp.random.default_rng(0)
    function = pumice.jit(value_and_grad(lambda x: xp.sum(x * rng.random(5))))
    (a, da), (b, db) = function(xp.ones(5)), function(xp.ones(5))
    assert a != b and xp.allclose(a, xp.sum(da)) and xp.allclose(b, xp.sum(db))


@pumice.kernel
def cube(x: pl.Tensor, out: pl.Output) -> None:
    i = pl.global_id(0)
    if i < out.shape[0]:
        out[i] = x[i] * x[i] * x[i]


def cubed(x):
    cube.launch(x, out := xp.empty_like(x), threads=len(x))
    return out


def test_a_kernel_gets_its_gradient(device):
    @pumice.custom_gradient
    def function(x):
        y = cubed(x)
        return y, lambda g: 3 * g * y / x

    slopes.check(lambda x: xp.sin(function(x * 2)), 3, device=device)
    x = xp.asarray([2.0], device=device)
    assert function(x) == 8
    assert grad(lambda x: grad(lambda x: function(x)[0])(x)[0])(x) == 12
    with pytest.raises(NotImplementedError, match="cube has no gradient"):
        grad(lambda x: xp.sum(cubed(x)))(x).compute()


def test_custom_gradients_of_several_arguments_and_results():
    @pumice.custom_gradient
    def function(pair, count, c):
        a, b = pair["a"], pair["b"]
        return (a * b, a + c, count), lambda g: ({"a": g[0] * b + g[1], "b": g[0] * a}, None, g[1])

    def total(a, b, c):
        return pumice.loop(3, lambda i, x: xp.multiply(*function({"a": x, "b": b}, 2, c)[:2]), a)

    slopes.check(total, *np.random.default_rng(0).uniform(0.5, 1, (3, 2)))


def test_a_custom_gradient_need_not_be_the_true_one():
    rounded = pumice.custom_gradient(lambda x: (xp.round(x), lambda g: g))
    assert value_and_grad(lambda x: rounded(x) ** 2 + xp.round(x))(2.2) == (6, 4)


def custom(backward):
    return lambda x: xp.sum(pumice.custom_gradient(lambda x: (x * 2, backward))(x))


def closing_over(x):
    return xp.sum(pumice.custom_gradient(lambda y: (x * y, lambda g: g * x))(x + 1))


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda x: x, {}, ValueError, r"one number, not shape \(2,\)"),
        (lambda x: (x[0], x), {}, TypeError, "has_aux=True"),
        (lambda x: None, {}, TypeError, "not a NoneType"),
        (xp.sum, {"has_aux": True}, TypeError, "a pair"),
        (xp.argmax, {}, TypeError, "real float, not int64"),
        (xp.sum, {"argnums": 1}, TypeError, "1 positional"),
        (custom(lambda g: g[:1]), {}, ValueError, r"shape \(2,\), and its gradient \(1,\)"),
        (custom(lambda g: (g, g)), {}, TypeError, "2 gradients for 1"),
        (custom(None), {}, TypeError, "the function of its gradient"),
        (closing_over, {}, NotImplementedError, "no positional argument"),
    ],
)
def test_mistakes(function, options, error, message):
    with pytest.raises(error, match=message) as caught:
        grad(function, **options)(xp.ones(2)).compute()
    assert isinstance(caught.value, pumice.Error)


def test_integers_have_no_gradient():
    with pytest.raises(TypeError, match="no floats"):
        grad(lambda x: x * 1.5)(3)
