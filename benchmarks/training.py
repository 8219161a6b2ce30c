"""A step of training beside PyTorch eager, and image functions beside a copy on the device."""

import numpy as np
import torch
import torchvision
from torch.nn import functional

import pumice
import pumice.array as xp
from benchmarks.cells import checked, figure, milliseconds, row
from benchmarks.timing import finished, median_seconds
from examples.resnet import ResNet18
from pumice import image, nn
from pumice.runtime import discovery

PEER = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, HEADS, TOKENS, VOCABULARY, BATCH = 32, 4, 16, 65, 64
CHECKED_STEPS, TOLERANCE = 3, 1e-3


class TorchBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.feed_forward_norm = map(torch.nn.LayerNorm, (WIDTH, WIDTH))
        self.qkv, self.output = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.feed_forward_norm(x))))


def _transformers(rng, _):
    blocks = (nn.TransformerBlock(WIDTH, HEADS, causal=True) for _ in range(2))
    ours = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    ends = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
    theirs = torch.nn.Sequential(ends[0], TorchBlock(), TorchBlock(), ends[1])
    weights = {
        name.replace("attention.", "").replace("feed_forward.", ""): np.asarray(x)
        for name, x in nn.parameters(ours).items()
    }
    for name in [name for name in weights if "query" in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = np.concatenate(parts)
    tokens = rng.integers(0, VOCABULARY, (BATCH, TOKENS + 1))
    return ours, theirs, weights, tokens[:, :-1], tokens[:, 1:], "AdamW", {}


def _resnets(rng, scale):
    ours, side = ResNet18(), max(32, round(224 * scale))
    weights = {name: np.asarray(x) for name, x in nn.parameters(ours).items()}
    x, y = rng.standard_normal((BATCH, 3, side, side), np.float32), rng.integers(0, 1000, BATCH)
    return ours, torchvision.models.resnet18(), weights, x, y, "SGD", {"momentum": 0.9}


def _torch_step(model, weights, x, y, kind, options):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.from_numpy(weights[name]))
    optimizer = getattr(torch.optim, kind)(model.to(PEER).parameters(), 1e-3, fused=True, **options)
    x, y = (torch.tensor(data, device=PEER) for data in (x, y))

    def step():
        optimizer.zero_grad()
        (loss := functional.cross_entropy(model(x).flatten(0, -2), y.flatten())).backward()
        optimizer.step()
        return loss.item()

    return step


def _training(make, device, scale):
    """Compiles ours, and returns what times both. Each step reads its loss."""
    nn.seed(0)
    model, peer, weights, x, y, kind, options = make(np.random.default_rng(0), scale)
    theirs = _torch_step(peer, weights, x, y, kind, options)
    optimizer = getattr(nn, kind)(model.to(device), 1e-3, **options)
    x, y = (xp.asarray(data, device=device) for data in (x, y))

    @pumice.jit
    def step():
        loss, gradients = pumice.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        optimizer.update(model, gradients)
        return loss

    def cells():
        checked(losses, [theirs() for _ in losses], TOLERANCE)  # cuDNN tunes on an idle GPU
        runs = (lambda: finished(float(step()))), theirs
        seconds = [median_seconds(one, budget=0.5) for one in runs]
        return *map(milliseconds, seconds), figure(seconds[0] / seconds[1])

    losses = [float(step()) for _ in range(CHECKED_STEPS)]
    return cells


def _torch_finished(result):
    if PEER == "cuda":
        torch.cuda.synchronize()
    return result


def _pictures(device, pictures, ours, theirs, reads):
    x, tensor = xp.asarray(pictures, device=device), torch.tensor(pictures, device=PEER)
    compiled, twin = pumice.jit(ours), torch.empty_like(tensor)
    checked((result := compiled(x).compute())[-1], theirs(tensor)[-1].cpu(), 1e-5)
    copy = 2 * x.nbytes / median_seconds(lambda: _torch_finished(twin.copy_(tensor)))
    runs = (lambda: finished(compiled(x).compute())), lambda: _torch_finished(theirs(tensor))
    seconds = [median_seconds(one) for one in runs]
    return *map(milliseconds, seconds), figure(
        (reads * x.nbytes + result.nbytes) / seconds[0] / copy
    )


def run(options):
    device, scale = discovery.resolve(options.device).id, options.size / 4096
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    shape = (32, 3, 8 * round(135 * scale), 8 * round(240 * scale))
    pictures, size = np.random.default_rng(0).random(shape, np.float32), "x".join(map(str, shape))
    makers = {"transformer, 2 layers": _transformers}
    makers[f"ResNet-18, side {max(32, round(224 * scale))}"] = _resnets
    steps = {title: _training(make, device, scale) for title, make in makers.items()}
    yield
    yield "float32 step", "Pumice", f"PyTorch eager, {PEER}", "ratio"
    yield from (row(title, cells) for title, cells in steps.items())
    yield None
    yield f"float32 {size}", "Pumice", f"PyTorch, {PEER}", "share of PyTorch's copy"
    yield row(
        "bilinear, twice the size",
        *(_pictures, device, pictures, lambda x: image.upsample(x, layout="CHW")),
        *(lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), 1),
    )
    yield row(
        "normalize",
        *(_pictures, device, pictures, lambda x: image.normalize(x, layout="CHW")),
        *(lambda x: functional.group_norm(x, 1), 2),
    )
