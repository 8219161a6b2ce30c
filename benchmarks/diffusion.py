"""The VAE decoder and the U-Net of Stable Diffusion 1.5, in their layers' shapes."""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional

GROUPS, HEADS, LATENT_CHANNELS, TEXT_WIDTH = 32, 8, 4, 768


def _conv(inputs, outputs, stride=1):
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


def _normalized_conv(inputs, outputs):
    return nn.Sequential(nn.GroupNorm(GROUPS, inputs), nn.SiLU(), _conv(inputs, outputs))


def _upsampling(width):
    return nn.Sequential(nn.Upsample(scale_factor=2, mode="nearest"), _conv(width, width))


def _as_tokens(picture):
    return picture.flatten(2).transpose(1, 2)


def _as_picture(tokens, shape):
    return tokens.transpose(1, 2).reshape(shape)


class Residual(nn.Module):
    def __init__(self, inputs, outputs, time_width=None):
        super().__init__()
        self.first = _normalized_conv(inputs, outputs)
        self.time = nn.Linear(time_width, outputs) if time_width else None
        self.second = _normalized_conv(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time=None):
        update = self.first(x)
        if self.time is not None:
            update = update + self.time(functional.silu(time))[:, :, None, None]
        return self.shortcut(x) + self.second(update)


class Attention(nn.Module):
    def __init__(self, width, source_width, heads=HEADS, bias=False):
        super().__init__()
        self.heads, self.query = heads, nn.Linear(width, width, bias)
        self.key, self.value = (nn.Linear(source_width, width, bias) for _ in range(2))
        self.output = nn.Linear(width, width)

    def forward(self, x, source):
        operands = self.query(x), self.key(source), self.value(source)
        heads = [y.unflatten(2, (self.heads, -1)).transpose(1, 2) for y in operands]
        mixed = functional.scaled_dot_product_attention(*heads)
        return self.output(mixed.transpose(1, 2).flatten(2))


class PixelAttention(nn.Module):
    """The VAE's only attention, which has a single head of the whole width."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(GROUPS, width)
        self.attention = Attention(width, width, heads=1, bias=True)

    def forward(self, x):
        tokens = _as_tokens(self.norm(x))
        return x + _as_picture(self.attention(tokens, tokens), x.shape)


def vae_decoder(width=128):
    """From latents to a picture of eight times their side."""
    widths = [4 * width, 4 * width, 4 * width, 2 * width, width]
    layers = [nn.Conv2d(LATENT_CHANNELS, LATENT_CHANNELS, 1), _conv(LATENT_CHANNELS, 4 * width)]
    layers += [Residual(*widths[:2]), PixelAttention(4 * width), Residual(*widths[:2])]
    for level, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
        if level:
            layers.append(_upsampling(inputs))
        layers += [Residual(x, outputs) for x in (inputs, outputs, outputs)]
    return nn.Sequential(*layers, _normalized_conv(width, 3))


class Transformer(nn.Module):
    """Self attention over the pixels, cross attention to the text, and a GEGLU perceptron."""

    def __init__(self, width):
        super().__init__()
        self.entry = nn.Sequential(nn.GroupNorm(GROUPS, width), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.to_pixels, self.to_text = Attention(width, width), Attention(width, TEXT_WIDTH)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.exit = nn.Conv2d(width, width, 1)

    def forward(self, picture, text):
        x = _as_tokens(self.entry(picture))
        normalized = self.norms[0](x)
        x = x + self.to_pixels(normalized, normalized)
        x = x + self.to_text(self.norms[1](x), text)
        values, gates = self.up(self.norms[2](x)).chunk(2, -1)
        x = x + self.down(values * functional.gelu(gates))
        return picture + self.exit(_as_picture(x, picture.shape))


class Layer(nn.Module):
    def __init__(self, inputs, outputs, time_width, attends):
        super().__init__()
        self.residual = Residual(inputs, outputs, time_width)
        self.transformer = Transformer(outputs) if attends else None

    def forward(self, x, time, text):
        x = self.residual(x, time)
        return x if self.transformer is None else self.transformer(x, text)


class UNet(nn.Module):
    """With one layer a block on the way down, and so two on the way up. The original has 2 and 3.

    There are four levels, and the lowest attends only between the two ways.
    """

    def __init__(self, width=320):
        super().__init__()
        self.width, widest = width, 4 * width
        self.time = nn.Sequential(nn.Linear(width, widest), nn.SiLU(), nn.Linear(widest, widest))
        self.entry = _conv(LATENT_CHANNELS, width)
        self.exit = _normalized_conv(width, LATENT_CHANNELS)
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        levels, skips = list(enumerate([width, 2 * width, widest, widest])), [width]
        for level, outputs in levels:
            self.down.append(Layer(skips[-1], outputs, widest, level < 3))
            skips.append(outputs)
            if level < 3:
                self.down.append(_conv(outputs, outputs, stride=2))
                skips.append(outputs)
        self.middle = nn.ModuleList(Layer(widest, widest, widest, x) for x in (True, False))
        inputs = widest
        for level, outputs in reversed(levels):
            for _ in range(2):
                self.up.append(Layer(inputs + skips.pop(), outputs, widest, level < 3))
                inputs = outputs
            if level:
                self.up.append(_upsampling(outputs))

    def forward(self, x, step, text):
        places = torch.arange(self.width // 2, dtype=torch.float32, device=x.device)
        angles = step.float()[:, None] * torch.exp(places * (-2 * math.log(10_000) / self.width))
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        skips = [x := self.entry(x)]
        for part in self.down:
            x = part(x, time, text) if isinstance(part, Layer) else part(x)
            skips.append(x)
        for layer in self.middle:
            x = layer(x, time, text)
        for part in self.up:
            if isinstance(part, Layer):
                x = part(torch.cat([x, skips.pop()], 1), time, text)
            else:
                x = part(x)
        return self.exit(x)
