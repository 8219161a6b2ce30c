"""Master weights and loss scaling, against PyTorch's float32 optimisers and its `GradScaler`."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support.arrays import sample
from tests.support.twins import torch

on_both = pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True)


@on_both
@pytest.mark.parametrize(
    ("dtype", "name", "options", "wrap"),
    [
        (xp.float16, "SGD", {"momentum": 0.5, "weight_decay": 0.1}, pumice.jit),
        (xp.bfloat16, "SGD", {}, lambda step: step),
        (xp.float16, "Adam", {}, lambda step: step),
        (xp.bfloat16, "AdamW", {"weight_decay": 0.5}, pumice.jit),
    ],
)
def test_small_updates_add_up(device, dtype, name, options, wrap):
    start, g = np.linspace(1, 2, 8).astype(dtype), np.linspace(0.5, 1, 8).astype(dtype)
    ours, theirs = {"w": xp.asarray(start, device=device)}, torch.tensor(start.astype("f"))
    optimizer = getattr(nn, name)(ours, 2e-4, **options)
    other = getattr(torch.optim, name)([theirs], 2e-4, **options)
    step, theirs.grad = (
        wrap(lambda g: optimizer.update(ours, {"w": g})),
        torch.tensor(g.astype("f")),
    )
    for _ in range(100):
        step(g), other.step()
    np.testing.assert_allclose(optimizer.masters["w"], theirs.numpy(), rtol=1e-5)
    assert np.array_equal(ours["w"], theirs.numpy().astype(dtype))
    assert (np.asarray(ours["w"]) != start).all()


@on_both
def test_masters_follow_assignments_and_loads(device, tmp_path):
    weights = {"w": xp.ones(3, xp.float16, device=device)}
    optimizer = nn.SGD(weights, 2**-13)

    @pumice.jit
    def step():
        optimizer.update(weights, {"w": xp.ones_like(weights["w"])})
        weights["w"][...] = xp.minimum(weights["w"], 8)

    step()
    weights["w"][0], weights["w"][1] = 0, 9
    step(), step()
    assert optimizer.masters["w"].tolist() == [-(2**-12), 8 - 2**-13, 1 - 3 * 2**-13]
    nn.save(tmp_path / "w", {"w": xp.full(3, 2, xp.float16)})
    nn.load(tmp_path / "w", weights)
    step()
    assert optimizer.masters["w"].tolist() == [2 - 2**-13] * 3


def test_without_masters():
    optimizer = nn.SGD(weights := {"w": xp.ones(1, xp.float16)}, 1e-4, master_weights=False)
    for _ in range(9):
        optimizer.update(weights, {"w": xp.ones(1, xp.float32)})
    assert weights["w"] == 1 and not optimizer.masters


def test_a_model_that_is_narrowed_after_its_optimiser_was_made_is_refused():
    optimizer = nn.SGD(model := nn.Linear(1, 1), 0.1)
    with pytest.raises(pumice.InputError, match="before making its optimiser"):
        optimizer.update(model.to(dtype="float16"), {"bias": xp.ones(1, xp.float16)})


@on_both
def test_the_scale_follows_pytorchs(device, tmp_path):
    start = sample(4).astype(np.float16)
    ours = {"w": xp.asarray(start, device=device)}
    theirs = torch.tensor(start.astype("f"), requires_grad=True)
    optimizer, other = (
        nn.Adam(ours, 0.01, epsilon=1e-12),
        torch.optim.Adam([theirs], 0.01, eps=1e-12),
    )
    scaler, their_scaler = nn.LossScaler(interval=3), torch.amp.GradScaler("cpu", growth_interval=3)

    @pumice.jit
    def step(c):
        gradients = pumice.grad(lambda p: scaler.scaled(xp.sum(p["w"].astype("f") * c)))(ours)
        optimizer.update(ours, gradients, scaler=scaler)

    # 2**-30 underflows without the scale, and 4 overflows with it.
    for c in [2**-30] * 4 + [4, 4, np.nan, 2**-30, 4, 4] + [2**-20] * 4:
        step(np.full(4, c, "f"))
        other.zero_grad()
        their_scaler.scale((theirs.half().float() * c).sum()).backward()
        their_scaler.step(other), their_scaler.update()
        assert scaler.scale == their_scaler.get_scale()
        np.testing.assert_allclose(optimizer.masters["w"], theirs.detach().numpy(), atol=1e-6)
    assert optimizer.steps == other.state[theirs]["step"].item() < 14
    nn.save(tmp_path / "scaler", scaler)
    nn.load(tmp_path / "scaler", resumed := nn.LossScaler())
    assert (resumed.scale, resumed.streak) == (scaler.scale, scaler.streak)
