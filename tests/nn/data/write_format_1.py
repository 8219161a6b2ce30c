"""Wrote the checkpoints beside it, with the source of commit 1f2273d on PYTHONPATH.

Each file's metadata has the losses of the three steps that that code took next.
"""

import json
from pathlib import Path

import pumice
import pumice.array as xp
from pumice import nn

RUNS = {"float32": "AdamW", "float16": "Adam", "bfloat16": "Muon"}


def build(dtype, seed):
    nn.seed(seed)
    layers = nn.Linear(3, 4, bias=False), nn.BatchNorm(4), nn.Dropout(0.2), nn.Linear(4, 2)
    model = nn.Sequential(*layers).to("cpu", getattr(xp, dtype))
    optimizer = getattr(nn, RUNS[dtype])(model, 0.05)
    rng = xp.random.default_rng(seed, device="cpu")

    def step():
        x = rng.random((6, 3), xp.float32).astype(getattr(xp, dtype))
        loss, gradients = pumice.value_and_grad(lambda m: nn.mse_loss(m(x), x[:, :2]))(model)
        optimizer.update(model, gradients)
        return float(loss)

    return {"model": model, "optimizer": optimizer, "data": rng}, step


if __name__ == "__main__":
    for dtype in RUNS:
        (state, step), (_, ahead) = build(dtype, 0), build(dtype, 0)
        losses = [ahead() for _ in range(6)]
        assert [step() for _ in range(3)] == losses[:3]
        path = Path(__file__).with_name(f"format_1_{dtype}.safetensors")
        nn.save(path, state, metadata={"losses": json.dumps(losses[3:])})
