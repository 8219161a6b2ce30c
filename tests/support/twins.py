"""Compares our layers with PyTorch's, from the same weights."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support.arrays import assert_same, sample

torch = pytest.importorskip("torch")
torch.set_num_threads(1)


def give(ours, theirs):
    """The names of the parameters are the same on both sides."""
    targets, sources = dict(theirs.named_parameters()), nn.parameters(ours)
    assert sorted(targets) == sorted(sources)
    with torch.no_grad():
        for name, x in sources.items():
            targets[name].copy_(torch.from_numpy(np.asarray(x)))


def _listed(result):
    if isinstance(result, tuple | list):
        return [x for part in result for x in _listed(part)]
    return [result]


def check(ours, theirs, *shapes, device="cpu"):
    """Results and all gradients, in float64 on `cpu` and in float32 on a GPU."""
    dtype, tolerance = ("float64", 1e-11) if device == "cpu" else ("float32", 1e-5)
    inputs = [sample(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    own = {}
    if isinstance(ours, nn.Module):
        for seed, x in enumerate(nn.parameters(ours).values()):
            x += sample(x.shape, seed=seed) / 10  # so that no norm scales by 1
        own = nn.parameters(ours.to(device, dtype))
        give(ours, theirs.double())

    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    expected = _listed(theirs(*tensors))
    weights = [sample(y.shape, dtype, seed=9) for y in expected]
    sum((y * torch.from_numpy(w)).sum() for y, w in zip(expected, weights, strict=True)).backward()

    def total(model, arrays):
        results = _listed(model(*arrays))
        return sum(xp.sum(y * w) for y, w in zip(results, weights, strict=True)), results

    arrays = [xp.asarray(x, device=device) for x in inputs]
    (learnt, given), results = pumice.grad(total, (0, 1), has_aux=True)(ours, arrays)
    expected += [x.grad for x in tensors]
    assert_same([*results, *given], [x.detach().numpy().astype(dtype) for x in expected], tolerance)
    if own:  # as one vector, since the true gradient of some, such as the keys' bias, is 0
        found, wanted = learnt, dict(theirs.named_parameters())
        assert_same(
            xp.asarray(np.concatenate([np.asarray(found[name]).ravel() for name in own])),
            np.concatenate([wanted[name].grad.numpy().ravel() for name in own]).astype(dtype),
            tolerance,
        )


class Attention(torch.nn.Module):
    def __init__(self, width, heads, shared=None, causal=False, rotary=False):
        super().__init__()
        self.depth, self.causal, self.rotary = width // heads, causal, rotary
        self.query, self.output = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        narrow = self.depth * (shared or heads)
        self.key, self.value = torch.nn.Linear(width, narrow), torch.nn.Linear(width, narrow)

    def turned(self, x):
        pairs = torch.complex(*x.chunk(2, -1))
        speeds = 1e4 ** -(torch.arange(0, self.depth, 2, dtype=x.dtype) / self.depth)
        pairs = pairs * torch.exp(1j * torch.arange(x.shape[2])[:, None] * speeds)
        return torch.cat([pairs.real, pairs.imag], -1)

    def forward(self, x, context=None):
        context = x if context is None else context
        q, k, v = (
            layer(y).unflatten(2, (-1, self.depth)).transpose(1, 2)
            for layer, y in ((self.query, x), (self.key, context), (self.value, context))
        )
        q, k = (self.turned(q), self.turned(k)) if self.rotary else (q, k)
        attend = torch.nn.functional.scaled_dot_product_attention
        y = attend(q, k, v, is_causal=self.causal, enable_gqa=True)
        return self.output(y.transpose(1, 2).flatten(2))


class Block(torch.nn.Module):
    def __init__(self, width, heads, **options):
        super().__init__()
        self.attention_norm = torch.nn.LayerNorm(width)
        self.attention = Attention(width, heads, **options)
        self.feed_forward_norm = torch.nn.LayerNorm(width)
        self.feed_forward = torch.nn.ModuleDict(
            {"up": torch.nn.Linear(width, 4 * width), "down": torch.nn.Linear(4 * width, width)}
        )

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        hidden = self.feed_forward.up(self.feed_forward_norm(x))
        return x + self.feed_forward.down(torch.nn.functional.gelu(hidden))
