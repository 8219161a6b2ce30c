"""Each layer's results and gradients, against PyTorch's."""

from functools import partial

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import nn
from tests.support import twins
from tests.support.arrays import assert_same, sample
from tests.support.twins import torch

T, F = torch.nn, torch.nn.functional
PICTURES = (2, 4, 7, 6)


class Experts(T.Module):
    """Every expert computes every token."""

    def __init__(self, width, hidden, count, top):
        super().__init__()
        self.router, self.top = T.Linear(width, count, bias=False), top
        self.gate, self.up = (T.Parameter(torch.zeros(count, hidden, width)) for _ in range(2))
        self.down = T.Parameter(torch.zeros(count, width, hidden))

    def forward(self, x):
        odds = self.router(x).softmax(-1)
        odds = odds * (odds >= odds.topk(self.top).values[..., -1:])
        gates, ups = (torch.einsum("...w,ehw->...eh", x, w) for w in (self.gate, self.up))
        shares = odds / odds.sum(-1, keepdim=True)
        return torch.einsum("...eh,ewh,...e->...w", F.silu(gates) * ups, self.down, shares)


class Gated(T.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = T.Linear(width, hidden, False), T.Linear(width, hidden, False)
        self.down = T.Linear(hidden, width, False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def both(ours, theirs, *args, **kwargs):
    return lambda: (ours(*args, **kwargs), theirs(*args, **kwargs))


def recurrent(ours, theirs, **kwargs):
    return lambda: (ours(3, 5, **kwargs), theirs(3, 5, batch_first=True, **kwargs))


def resizing(mode, theirs, **kwargs):
    renamed = {"scale_factor" if key == "scale" else key: x for key, x in kwargs.items()}
    return lambda: (nn.Upsample(mode=mode, **kwargs), T.Upsample(mode=theirs, **renamed))


LAYERS = {
    "linear": (both(nn.Linear, T.Linear, 6, 5), (2, 3, 6)),
    "linear of a vector": (both(nn.Linear, T.Linear, 1, 1, bias=False), 1),
    "conv": (both(nn.Conv, T.Conv2d, 4, 6, 3, stride=2, padding=1), PICTURES),
    "conv same": (both(nn.Conv, T.Conv2d, 4, 2, (3, 5), padding="same", dilation=2), PICTURES),
    "conv 1d": (both(nn.Conv, T.Conv1d, 4, 6, (4,), stride=3, groups=2), (2, 4, 11)),
    "conv 3d": (both(nn.Conv, T.Conv3d, 2, 3, (1, 2, 3), bias=False), (1, 2, 2, 3, 4)),
    "depthwise": (both(nn.Conv, T.Conv2d, 4, 4, 3, padding=1, groups=4), PICTURES),
    "conv transpose": (
        both(nn.ConvTranspose, T.ConvTranspose2d, 4, 6, 3, stride=2, padding=1, output_padding=1),
        PICTURES,
    ),
    "conv transpose in groups": (
        both(nn.ConvTranspose, T.ConvTranspose1d, 4, 2, (3,), stride=4, dilation=2, groups=2),
        (2, 4, 5),
    ),
    "max pool": (both(nn.MaxPool, T.MaxPool2d, 3, stride=2, padding=1), PICTURES),
    "max pool to the end": (both(nn.MaxPool, T.MaxPool1d, 2, ceil_mode=True), (2, 3, 7)),
    "average pool": (both(nn.AvgPool, T.AvgPool2d, (2, 3), padding=1, ceil_mode=True), PICTURES),
    "adaptive pool": (both(nn.AdaptiveAvgPool, T.AdaptiveAvgPool2d, (3, 8)), PICTURES),
    "global pool": (both(nn.AdaptiveAvgPool, T.AdaptiveAvgPool2d, 1), PICTURES),
    "nearest": (resizing("nearest", "nearest", scale=2), PICTURES),
    "nearest to a size": (resizing("nearest", "nearest", size=(10, 5)), PICTURES),
    "bilinear": (resizing("linear", "bilinear", scale=1.5), PICTURES),
    "bicubic": (resizing("cubic", "bicubic", size=9, align_corners=True), PICTURES),
    "batch norm": (both(nn.BatchNorm, T.BatchNorm2d, 4), PICTURES),
    "batch norm of rows": (both(nn.BatchNorm, T.BatchNorm1d, 4, affine=False), (5, 4)),
    "layer norm": (both(nn.LayerNorm, T.LayerNorm, (7, 6)), PICTURES),
    "group norm": (both(nn.GroupNorm, T.GroupNorm, 2, 4), PICTURES),
    "rms norm": (lambda: (nn.RMSNorm(6), T.RMSNorm(6, 1e-6)), PICTURES),
    "rnn": (recurrent(nn.RNN, T.RNN, bias=False), (2, 4, 3), (1, 2, 5)),
    "gru": (recurrent(nn.GRU, T.GRU, bidirectional=True), (2, 4, 3), (2, 2, 5)),
    "lstm": (recurrent(nn.LSTM, T.LSTM), (2, 4, 3)),
    "one step": (recurrent(nn.LSTM, T.LSTM), (1, 1, 3)),
    "deep lstm": (
        lambda: (
            nn.LSTM(3, 2, layers=2, bidirectional=True),
            T.LSTM(3, 2, 2, batch_first=True, bidirectional=True),
        ),
        (2, 3, 3),
    ),
    "attention": (
        lambda: (
            nn.MultiHeadAttention(16, 4, key_heads=2, causal=True, rotary=True),
            twins.Attention(16, 4, 2, causal=True, rotary=True),
        ),
        (2, 5, 16),
    ),
    "cross attention": (both(nn.MultiHeadAttention, twins.Attention, 8, 2), (2, 3, 8), (2, 5, 8)),
    "gated": (both(nn.GatedFeedForward, Gated, 4, 6), (3, 4)),
    "block": (both(nn.TransformerBlock, twins.Block, 8, 2), (2, 3, 8)),
    "experts": (lambda: (nn.MixtureOfExperts(6, 5, 5), Experts(6, 5, 5, 2)), (3, 7, 6)),
    "experts of a token": (lambda: (nn.MixtureOfExperts(6, 5, 8, top=3), Experts(6, 5, 8, 3)), 6),
}
ON_GPU = ["conv transpose", "depthwise", "bilinear", "group norm", "lstm", "attention", "experts"]


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    nn.seed(0)
    make, *shapes = LAYERS[name]
    twins.check(*make(), *shapes)


@pytest.mark.parametrize("name", ON_GPU)
def test_layer_on_the_gpu(name, gpu):
    nn.seed(0)
    make, *shapes = LAYERS[name]
    twins.check(*make(), *shapes, device=gpu)


ACTIVATIONS = {
    **{name: (getattr(nn, name), getattr(F, name)) for name in ("relu", "leaky_relu", "elu")},
    **{name: (getattr(nn, name), getattr(F, name)) for name in ("gelu", "sigmoid", "silu", "tanh")},
    **{name: (getattr(nn, name), getattr(F, name)) for name in ("mish", "hardswish")},
    "softplus": (nn.softplus, partial(F.softplus, threshold=50)),
    "tanh gelu": (partial(nn.gelu, approximate=True), partial(F.gelu, approximate="tanh")),
    "softmax": (partial(nn.softmax, axis=0), partial(F.softmax, dim=0)),
    "log_softmax": (nn.log_softmax, partial(F.log_softmax, dim=-1)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation(name):
    ours, theirs = ACTIVATIONS[name]
    twins.check(lambda x: ours(3 * x), lambda x: theirs(3 * x), (4, 9))
    far = np.array([[-1e4, -100, 0, 100, 1e4]], np.float32)
    theirs(tensor := torch.tensor(far, requires_grad=True)).sum().backward()
    found = pumice.grad(lambda x: xp.sum(ours(x)))(far)
    np.testing.assert_allclose(found, tensor.grad, atol=1e-6)


def test_second_derivatives_pass_the_closed_forms():
    def penalty(x, norm, softmax, sigmoid, grad):
        return grad(lambda x: (softmax(norm(x)) * sigmoid(x)).sum(), x) ** 2

    def by_torch(function, x):
        return torch.autograd.grad(function(x), x, create_graph=True)[0]

    norm = nn.LayerNorm(5, affine=False)
    twins.check(
        lambda x: penalty(x, norm, nn.softmax, nn.sigmoid, lambda f, x: pumice.grad(f)(x)),
        lambda x: penalty(x, lambda x: F.layer_norm(x, [5]), T.Softmax(-1), F.sigmoid, by_torch),
        (3, 5),
    )


def test_batch_norm_keeps_its_statistics_under_grad_and_jit():
    ours, theirs = nn.BatchNorm(4, momentum=0.3), T.BatchNorm2d(4, momentum=0.3)
    step = pumice.jit(lambda x: pumice.value_and_grad(lambda m: xp.sum(m(x) * x))(ours)[0])
    for seed, training in enumerate([True, True, False, True, False]):
        x = sample(PICTURES, seed=seed) + 2
        ours.train(training), theirs.train(training)
        expected = (theirs(torch.from_numpy(x)) * torch.from_numpy(x)).sum()
        assert_same(step(x), expected.detach().numpy(), 1e-5)
        assert_same(ours.running_mean, theirs.running_mean.numpy())
        assert_same(ours.running_var, theirs.running_var.numpy())


def test_a_sequence_ends_at_its_length():
    ours, theirs = recurrent(nn.GRU, T.GRU, bidirectional=True)()
    twins.give(ours, theirs)
    x, lengths = sample((3, 4, 3)), [2, 4, 1]
    packed = T.utils.rnn.pack_padded_sequence(torch.from_numpy(x), lengths, True, False)
    outputs, last = theirs(packed)
    expected = T.utils.rnn.pad_packed_sequence(outputs, True)[0], last
    assert_same(ours(x, lengths=lengths), [y.detach().numpy() for y in expected])
    with pytest.raises(IndexError):
        ours(x, lengths=[2, 5, 1])[0].compute()


def test_a_wholly_masked_row_gives_zeros_and_no_nan(device):
    q, k, v = (xp.asarray(sample((1, 2, 3, 4), seed=i), device=device) for i in range(3))
    mask = np.array([[True, False, True], [False] * 3, [True] * 3])
    value, found = pumice.value_and_grad(lambda x: xp.sum(nn.attention(*x, mask=mask)))((q, k, v))
    tensors = [torch.tensor(np.asarray(x), requires_grad=True) for x in (q, k, v)]
    (expected := F.scaled_dot_product_attention(*tensors, torch.from_numpy(mask)).sum()).backward()
    assert_same([value, *found], [expected.detach(), *(x.grad for x in tensors)], 1e-5)


def test_experts_drop_no_token_however_uneven_the_load():
    ours, theirs = nn.MixtureOfExperts(4, 3, 6), Experts(4, 3, 6, 2)
    twins.give(ours, theirs)
    x = np.repeat(sample((2, 4)), [30, 1], axis=0)
    assert_same(ours(x), theirs(torch.from_numpy(x)).detach().numpy())
    assert ours.balance_loss(x) > 1
    ours.router.weight[...] = 0
    assert xp.allclose(ours.balance_loss(x), 1)


LABELS = np.array([[2, 0, -100], [4, 4, 1]])
SOFT = np.random.default_rng(0).dirichlet(np.ones(5), 3)
MASK = np.array([True, False, True])
LOSSES = {
    "mse": (nn.mse_loss, F.mse_loss, (3, 4), (3, 4)),
    "l1": (partial(nn.l1_loss, reduction="sum"), partial(F.l1_loss, reduction="sum"), 4, 4),
    "smooth": (partial(nn.smooth_l1_loss, beta=0.7), partial(F.smooth_l1_loss, beta=0.7), 9, 9),
    "sharp": (partial(nn.smooth_l1_loss, beta=0), F.l1_loss, 9, 9),
    "masked": (partial(nn.mse_loss, mask=MASK), lambda a, b: F.mse_loss(a[MASK], b[MASK]), 3, 3),
    "binary": (
        lambda x: nn.binary_cross_entropy(x * 30, SOFT, positive_weight=3, reduction="none"),
        lambda x: F.binary_cross_entropy_with_logits(
            x * 30, torch.from_numpy(SOFT), pos_weight=torch.tensor(3), reduction="none"
        ),
        (3, 5),
    ),
    "classes": (
        lambda x: nn.cross_entropy(x, LABELS, axis=1, mask=LABELS >= 0, smoothing=0.1),
        lambda x: F.cross_entropy(x, torch.from_numpy(LABELS), label_smoothing=0.1),
        (2, 5, 3),
    ),
    "odds": (
        lambda x: nn.cross_entropy(x, SOFT),
        lambda x: F.cross_entropy(x, torch.from_numpy(SOFT)),
        (3, 5),
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss(name):
    twins.check(*LOSSES[name])
