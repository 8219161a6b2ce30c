"""The networks' names and inputs. Unlike `models`, this needs no PyTorch."""

import numpy as np

TOKENS = 128
CONVOLUTIONAL = ("resnet50", "mobilenet_v2")
TEXT = ("bert-base", "minilm")
NAMES = (*CONVOLUTIONAL, "vit-base", *TEXT)
DECODERS = {"gpt2-3": 3, "gpt2": 12}
"""Their numbers of layers."""
PAST = [f"past{i}" for i in range(24)]
"""GPT-2's cache: the keys and the values of each layer."""


def pictures(random, count):
    """Noise around a colour for each image. Pure noise would give them all the same result."""
    colours = random.standard_normal((count, 3, 1, 1), np.float32)
    return colours + random.standard_normal((count, 3, 224, 224), np.float32)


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
