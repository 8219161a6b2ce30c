"""Models, optimisers and their mistakes, with no other library."""

import copy
import pickle

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support.arrays import assert_same, sample

X = sample((6, 4))


class Tied(nn.Module):
    def __init__(self):
        self.first, self.norm = nn.Linear(4, 4), nn.BatchNorm(4)
        self.rest = {"layers": [nn.Linear(4, 4, bias=False), nn.Dropout(0.0)]}
        self.rest["layers"][0].weight = self.first.weight
        self.scale = 2.0

    def forward(self, x):
        return nn.Sequential(self.first, nn.tanh, self.norm, *self.rest["layers"])(x) * self.scale


def loss(model):
    return xp.sum(xp.sin(model(X)))


def test_parameters_come_once_and_without_statistics():
    assert list(nn.parameters(Tied())) == ["first.weight", "first.bias", "norm.weight", "norm.bias"]


def test_a_shared_parameter_gets_all_its_gradients():
    nn.seed(0)
    model, apart = Tied(), Tied()
    for name, x in apart.parameters().items():
        x[...] = model.parameters()[name]
    apart.rest["layers"][0].weight = model.first.weight.copy()
    found, parts = pumice.grad(loss)(model), pumice.grad(loss)(apart)
    assert list(found) == list(model.parameters())
    assert_same(found["first.weight"], parts["first.weight"] + parts["rest.layers.0.weight"], 1e-5)

    weights = dict.fromkeys("ab", x := xp.ones(1))
    nn.SGD(weights, 1.0).update(weights, pumice.grad(lambda w: (w["a"] + 2 * w["b"])[0])(weights))
    assert x == -2


@pytest.mark.parametrize("wrap", [lambda f: f, pumice.jit])
def test_every_way_to_reach_a_parameter_counts(wrap):
    class Roundabout(nn.Module):
        def __init__(self):
            self.a, self.b = xp.ones(4, "float32").reshape(2, 2), nn.Linear(2, 1, bias=False)
            self.ways = nn.Sequential(self.first, pumice.jit(self.b))

        def first(self, x):
            return x @ self.a

    model, x = Roundabout(), np.float32([1, 2])
    found = wrap(pumice.grad(lambda _: model.ways(x)[0]))(model)
    assert_same([*found.values()], [np.outer(x, np.asarray(model.b.weight)), np.float32([[3, 3]])])


def test_a_trace_follows_the_attributes_of_its_modules():
    model = nn.Sequential(nn.Linear(4, 2))
    compiled = pumice.jit(lambda x: model(x.astype(model[0].weight.dtype)))
    compiled(X)
    model[0].bias = None
    assert_same(compiled(X), X @ np.asarray(model[0].weight).T)
    assert model.to(dtype="float64") and compiled(X).dtype == "float64"


def test_a_bad_batch_leaves_the_statistics_whole():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm(3))
    for use in (model, lambda rows: pumice.grad(lambda m: xp.sum(m(rows)))(model)):
        with pytest.raises(IndexError):
            use([0, 9])
        assert model[1].running_var.tolist() == [1, 1, 1]


def test_adam_counts_each_parameters_own_steps():
    weights = {"early": xp.zeros(2), "late": xp.zeros(2)}
    optimizer = nn.Adam(weights, 0.5)
    for _ in range(30):
        optimizer.update(weights, {"early": np.ones(2), "late": None})
    optimizer.update(weights, {"late": xp.ones(2)})
    np.testing.assert_allclose([*weights.values()], [[-15, -15], [-0.5, -0.5]], rtol=1e-6)


def test_padding_is_not_attended_to():
    layer, x = nn.MultiHeadAttention(4, 2), sample((3, 3, 4))
    kept, everywhere = np.arange(3) < [[2], [3], [1]], np.zeros((1, 1, 3, 3), "float32")
    for options in ({}, {"mask": everywhere}, {"mask": everywhere == 0}):
        assert_same(layer(x, key_mask=kept, **options)[0, :2], np.asarray(layer(x[:1, :2])[0]))


def test_freezing_reaches_a_traced_step():
    model = Tied()
    optimizer = nn.AdamW(model, 0.1)
    step = pumice.jit(lambda: optimizer.update(model, pumice.grad(loss)(model)))

    def changed():
        before = {name: np.asarray(x) for name, x in everything.items()}
        step()
        return [name for name, x in everything.items() if not np.array_equal(x, before[name])]

    everything = nn.parameters(model)
    assert changed() == list(everything)
    model.freeze().first.unfreeze("bias")
    assert changed() == ["first.bias"]
    model.unfreeze("norm")
    assert changed() == ["first.bias", "norm.weight", "norm.bias"]


def test_a_model_and_its_optimiser_as_arguments():
    def step(model, optimizer):
        optimizer.update(model, pumice.grad(loss)(model))

    one = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm(3), nn.Dropout(0.3))
    models, compiled = [one, copy.deepcopy(one), pickle.loads(pickle.dumps(one))], pumice.jit(step)
    for model, function in zip(models, [step, compiled, compiled], strict=True):
        optimizer = nn.SGD(model, 0.1, momentum=0.5)
        for rate in (0.1, 0.3, 0.01):
            optimizer.rate = rate
            function(model, optimizer)
        assert optimizer.steps == 3
        assert_same([*nn.parameters(model).values()], [*nn.parameters(one).values()], 1e-5)


def test_to_keeps_what_is_shared(gpu):
    model = Tied()
    layer = model.first
    assert model.to(gpu, "float16") is model and model.first is layer
    assert layer.weight is model.rest["layers"][0].weight
    assert model(X.astype("float16")).dtype == layer.bias.dtype == "float16"
    assert (model.norm.running_var.device, model.norm.running_var.dtype) == (gpu, "float32")


def test_dropout():
    layer, ones = nn.Dropout(0.25), xp.ones(4000, "float32", device="cpu")
    compiled = pumice.jit(layer)
    first, second = compiled(ones), compiled(ones)
    assert set(first.tolist()) == {0, np.float32(4 / 3)} and abs(xp.mean(first) - 1) < 0.04
    assert not xp.array_equal(first, second)
    layer.eval()
    assert xp.array_equal(compiled(ones), ones)


@pytest.mark.parametrize(
    ("init", "deviation"),
    [
        (nn.init.he(), (2 / 180) ** 0.5),
        (nn.init.he("uniform", gain=1, fan="out"), 360**-0.5),
        (nn.init.xavier(), (2 / 540) ** 0.5),
        (nn.init.xavier("normal", gain=3), 3 * (2 / 540) ** 0.5),
        (nn.init.uniform(-3, 3), 3**0.5),
        (nn.init.constant(0), 0),
        (None, (3 * 180) ** -0.5),
    ],
)
def test_initialisers(init, deviation):
    def make():
        nn.seed(1)
        return np.asarray(nn.Conv(20, 40, 3, init=init).weight)

    assert np.sqrt(np.mean(make() ** 2)) == pytest.approx(deviation, rel=0.03)
    np.testing.assert_array_equal(make(), make())


def test_summary_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Dropout(), nn.relu, nn.Linear(8, 2))
    twin, summary = copy.deepcopy(model), nn.summary(model, X)
    assert summary.layers[0] == ("", "Sequential", ((6, 2),), 74, 360, 48)
    assert " ".join(str(summary).splitlines()[3].split()) == "1 BatchNorm [6, 8] 16 128 B 192 B"
    assert xp.array_equal(model(X), twin(X))
    assert xp.array_equal(model[1].running_mean, twin[1].running_mean)


def test_losses_at_the_edges():
    far = xp.asarray([[1e4, -xp.inf, 0], [xp.nan, 0, 0]], "float32")
    value, found = pumice.value_and_grad(nn.cross_entropy)(far, [2, 7], mask=[True, False])
    assert_same([value, found], [np.float32(1e4), np.float32([[1, 0, -1], [0, 0, 0]])])
    assert nn.cross_entropy(far, [0, 0], mask=[False, False]) == 0
    assert nn.binary_cross_entropy([xp.inf, -200.0], [1, 1], reduction="sum") == 200
    assert nn.mse_loss(xp.full(3, 300, "float16"), xp.zeros(3, "float16")) == 90_000


def optimise(gradients):
    nn.SGD(weights := {"w": xp.ones(2)}, 0.1).update(weights, gradients)


MISTAKES = [
    (lambda: nn.Linear(4, 0), "outputs must be at least 1"),
    (lambda: nn.Linear(4.5, 2), "Linear: inputs: expected an integer"),
    (lambda: nn.Linear(3, 2)(X), r"Linear takes a shape of \[..., 3\], not \[6, 4\]"),
    (lambda: nn.Linear(4, 2)(X.astype(float)), "it got float64, and works in float32"),
    (lambda: nn.Linear(4, 2, init=lambda _: np.ones(3)), "an initialiser gave a shape"),
    (lambda: nn.Conv(4, 6, 3, groups=4), "4 groups do not divide"),
    (lambda: nn.Conv(4, 6, 3, stride=(1, 2, 3)), "3 sizes for 2 axes"),
    (lambda: nn.Conv(4, 6, 3)(X), r"\[batch, 4, size, size\]"),
    (lambda: nn.Conv(6, 1, (5,))(X[None]), "a window of 5 does not fit"),
    (lambda: nn.MaxPool(2, padding=2)(X[None]), "over half"),
    (lambda: nn.Upsample(0.1)(X[None]), "a scale of 0.1"),
    (lambda: nn.BatchNorm(4)(X[:1]), "call `eval"),
    (lambda: nn.Dropout(1), "probability must be from 0 to below 1"),
    (lambda: nn.Embedding(3, 2)([1.0]), "not defined for float64"),
    (lambda: nn.Embedding(3, 2)([-1]).compute(), "out of range"),
    (lambda: nn.LSTM(4, 2)(X[None], xp.zeros((1, 1, 2), "float32")), "a pair"),
    (lambda: nn.MultiHeadAttention(10, 4), "4 heads must divide"),
    (lambda: nn.Sequential(nn.Dropout), "item 0 is no layer"),
    (lambda: nn.Module()(X), "no method `forward`"),
    (lambda: Tied().freeze("third"), "no attribute 'third'"),
    (lambda: pumice.jit(Tied().eval)(), "call it outside"),
    (lambda: nn.mse_loss(X[:, :1], X[:, 0]), "are not the same"),
    (lambda: nn.cross_entropy(X, [1, 2]), r"take integers of shape \(6,\)"),
    (lambda: nn.cross_entropy(X, [0, 1, 2, 3, 4, 0]).compute(), "out of range"),
    (lambda: nn.l1_loss(X, X, reduction="all"), "reduction is one of"),
    (lambda: nn.Adam({"w": X}), "no Pumice arrays"),
    (lambda: nn.Adam({"w": (w := xp.eye(2)), "v": w.T}), "'w' and 'v' are views"),
    (lambda: setattr(nn.Adam(Tied()), "lr", 1), "no setting 'lr'"),
    (lambda: nn.Adam(m := Tied()).update(pumice.grad(loss)(m), m), "the model, and then"),
    (lambda: nn.MultiHeadAttention(4, 2)(X[None], mask=np.eye(6) > 0), "batch, heads, queries"),
    (lambda: nn.gelu(X, approximate="none"), "approximate is one of"),
    (lambda: nn.Adam(Tied(), -1), "rate must be from 0"),
    (lambda: optimise({"v": xp.ones(2)}), "'v' has a gradient, but was no parameter"),
    (lambda: optimise({"w": xp.ones(3)}), r"its gradient float64 \(3,\)"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistake(mistake, message):
    with pytest.raises(pumice.Error, match=message):
        mistake()


@pytest.mark.parametrize("wrap", [lambda f: f, pumice.jit])
def test_copies_of_a_block_drop_different_elements(wrap, tmp_path):
    block, ones = nn.Sequential(nn.Dropout(0.5)), xp.ones(4000, "float32", device="cpu")
    model = nn.Sequential(*(copy.deepcopy(block) for _ in range(3)))
    call = wrap(lambda x: model(x))
    first, second = call(ones), call(ones)
    assert all(abs(xp.mean(y > 0) - 1 / 8) < 0.03 for y in (first, second))
    assert not xp.array_equal(first, second)
    other = nn.Sequential(*(nn.Sequential(nn.Dropout(0.5)) for _ in range(3)))
    nn.save(tmp_path / "other", other)
    nn.load(tmp_path / "other", model)
    assert xp.array_equal(call(ones), other(ones))

    blocks = [nn.Linear(1, 1), block, copy.deepcopy(block)]
    nn.SGD(blocks, 0.1)
    assert not xp.array_equal(blocks[1](ones), blocks[2](ones))
