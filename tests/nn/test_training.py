"""Training follows PyTorch's, from the same weights."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support import twins
from tests.support.arrays import assert_same, sample
from tests.support.twins import torch

T, F = torch.nn, torch.nn.functional


def convolutional():
    ours = nn.Sequential(
        *(nn.Conv(1, 8, 3, padding=1, bias=False), nn.BatchNorm(8), nn.relu, nn.MaxPool(2)),
        *(nn.Conv(8, 8, 3, stride=2, padding=1), nn.relu, nn.flatten, nn.Linear(32, 5)),
    )
    theirs = T.Sequential(
        *(T.Conv2d(1, 8, 3, padding=1, bias=False), T.BatchNorm2d(8), T.ReLU(), T.MaxPool2d(2)),
        *(T.Conv2d(8, 8, 3, 2, 1), T.ReLU(), T.Flatten(), T.Linear(32, 5)),
    )
    data = sample((3, 6, 1, 8, 8)), np.arange(18).reshape(3, 6) % 5
    return ours, theirs, data, ("SGD", 0.05, {"momentum": 0.9})


def transformer():
    options = {"causal": True, "rotary": True}
    block = nn.TransformerBlock(16, 2, **options)
    ours = nn.Sequential(nn.Embedding(11, 16), block, nn.Linear(16, 11))
    theirs = T.Sequential(T.Embedding(11, 16), twins.Block(16, 2, **options), T.Linear(16, 11))
    tokens = np.random.default_rng(0).integers(0, 11, (3, 4, 7))
    return ours, theirs, (tokens[..., :-1], tokens[..., 1:]), ("AdamW", 0.01, {})


@pytest.mark.parametrize("make", [convolutional, transformer])
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)
def test_twenty_steps(make, device):
    nn.seed(0)
    ours, theirs, (inputs, labels), (name, rate, options) = make()
    twins.give(ours.to(device), theirs)
    optimizer = getattr(nn, name)(ours, rate, **options)
    other = getattr(torch.optim, name)(theirs.parameters(), rate, **options)

    @pumice.jit
    def step(x, y):
        loss, gradients = pumice.value_and_grad(lambda m: nn.cross_entropy(m(x), y))(ours)
        optimizer.update(ours, gradients)
        return loss

    found, expected = [], []
    for i in range(20):
        x, y = inputs[i % 3], labels[i % 3]
        found.append(float(step(x, y)))
        other.zero_grad()
        logits = theirs(torch.from_numpy(x)).flatten(0, -2)
        (loss := F.cross_entropy(logits, torch.from_numpy(y).flatten())).backward()
        other.step()
        expected.append(loss.item())
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    assert found[-1] < 0.7 * found[0]


def bowl(w, namespace):
    return (namespace.sin(w["a"] @ w["b"]) ** 2).sum() + (w["b"] ** 4).sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"betas": (0.0, 0.9), "weight_decay": 0.1}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_optimizer_with_clipping_and_a_schedule(name, options):
    start = {"a": sample((3, 4), "float64"), "b": sample(4, "float64")}
    ours = {key: xp.asarray(x) for key, x in start.items()}
    theirs = {key: torch.tensor(x, requires_grad=True) for key, x in start.items()}
    rate = nn.warm_up(nn.cosine_decay(0.1, 6, final=0.01), 3)
    optimizer = getattr(nn, name)(ours, rate, max_norm=2, **options)
    other = getattr(torch.optim, name)(theirs.values(), 0.1, **options)
    for i in range(12):
        turn = np.pi * np.clip(i - 3, 0, 6) / 6
        other.param_groups[0]["lr"] = min((i + 1) / 3, 1) * (0.01 + 0.045 * (1 + np.cos(turn)))
        other.zero_grad()
        bowl(theirs, torch).backward()
        T.utils.clip_grad_norm_(theirs.values(), 2)
        other.step()
        optimizer.update(ours, pumice.grad(bowl)(ours, xp))
    # PyTorch adds 1e-6 to the norm that it divides by.
    assert_same([*ours.values()], [x.detach().numpy() for x in theirs.values()], 1e-6)


@pytest.mark.parametrize("shape", [(6, 9), (9, 6)])
def test_muon(shape):
    start, bias = sample(shape), xp.zeros(3, xp.float32)
    ours, theirs = {"w": xp.asarray(start), "b": bias}, torch.tensor(start, requires_grad=True)
    optimizer = nn.Muon(ours, 0.1, weight_decay=0.1)
    other = torch.optim.Muon([theirs], 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for seed in range(1, 4):
        theirs.grad = torch.from_numpy(g := sample(shape, seed=seed))
        optimizer.update(ours, {"w": xp.asarray(g), "b": xp.ones_like(bias)})
        other.step()
    # PyTorch orthogonalises in bfloat16.
    assert_same(ours["w"] - start, theirs.detach().numpy() - start, 3e-2)
    np.testing.assert_allclose(bias, [-0.1 * (1 + 0.99 + 0.99**2)] * 3, rtol=1e-5)
