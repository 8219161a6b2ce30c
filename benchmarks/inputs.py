"""The networks' names and inputs. Unlike `models`, this needs no PyTorch."""

import numpy as np

TOKENS = 128
CONVOLUTIONAL = ("resnet50", "mobilenet_v2")
TEXT = ("bert-base", "minilm")
NAMES = (*CONVOLUTIONAL, "vit-base", *TEXT)
UNTUNED_CONVOLUTIONAL = ("sd-vae", "sd-unet", "resnext50_32x4d", "convnext_tiny")
UNTUNED = (*UNTUNED_CONVOLUTIONAL, "qwen3", "dinov2-base")
QWEN3_VOCABULARY = 151_936
DECODERS = {"gpt2-3": 3, "gpt2": 12}
"""Their numbers of layers."""
PAST = [f"past{i}" for i in range(24)]
"""GPT-2's cache: the keys and the values of each layer."""


def scaled(full, size, least=1, multiple=1):
    """What `full` becomes with a `--size` other than the default."""
    return max(least, multiple * round(full * size / 4096 / multiple))


def pictures(random, count, side=224):
    """Noise around a colour for each image. Pure noise would give them all the same result."""
    colours = random.standard_normal((count, 3, 1, 1), np.float32)
    return colours + random.standard_normal((count, 3, side, side), np.float32)


def sentence(length):
    """Random phonemes for piper, spoken with no noise."""
    phonemes = np.random.default_rng(length).integers(14, 38, (1, length))
    return {"input": phonemes, "input_lengths": np.array([length]), "scales": np.float32([0, 1, 0])}


def feeds(name, dtype, batch, tokens=TOKENS):
    random = np.random.default_rng(batch)
    if name not in TEXT:
        return {"x": pictures(random, batch).astype(dtype)}
    mask = np.arange(tokens) < random.integers(tokens // 2, tokens + 1, (batch, 1))
    return {
        "input_ids": random.integers(0, 30000, (batch, tokens)),
        "attention_mask": mask.astype(np.int64),
    }


def dinov2_side(size):
    return scaled(518, size, 56, multiple=14)


def untuned_feeds(name, size):
    random, latents = np.random.default_rng(0), scaled(64, size, 8, multiple=8)

    def noise(*shape):
        return random.standard_normal(shape, np.float32).astype(np.float16)

    match name:
        case "sd-vae":
            return {"x": noise(1, 4, latents, latents)}
        case "sd-unet":
            x, text = noise(2, 4, latents, latents), noise(2, 77, 768)
            return {"x": x, "step": np.array([500, 500]), "text": text}
        case "qwen3":
            shape = 1, scaled(2048, size)
            return {"input_ids": random.integers(0, scaled(QWEN3_VOCABULARY, size), shape)}
        case "dinov2-base":
            return {"x": pictures(random, 1, dinov2_side(size)).astype(np.float16)}
    batch, side = scaled(32, size), scaled(224, size, 32, multiple=32)
    return {"x": pictures(random, batch, side).astype(np.float16)}
