"""The benchmark's models, with seeded random weights, and their export to ONNX."""

import warnings

import numpy as np
import torch

TOKENS = 128
NAMES = ("resnet50", "mobilenet_v2", "bert-base", "minilm")
_TEXT = {
    "bert-base": {},
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
}


class Encoder(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, input_ids, attention_mask):
        # transformers' own way to this mask uses the host, and no peer could capture a graph.
        dtype = self.bert.dtype
        mask = (1 - attention_mask.to(dtype)[:, None, None]) * torch.finfo(dtype).min
        return self.bert(input_ids=input_ids, attention_mask=mask).last_hidden_state


def _pictures(random, count):
    """Noise around a colour for each picture. Pure noise would give them all the same result."""
    colours = random.standard_normal((count, 3, 1, 1), np.float32)
    return colours + random.standard_normal((count, 3, 224, 224), np.float32)


def build(name, dtype, attention="eager"):
    """Eager attention makes the export that onnxruntime runs fastest."""
    torch.manual_seed(0)
    if name in _TEXT:
        import transformers

        bert = transformers.BertModel(transformers.BertConfig(**_TEXT[name]), False)
        bert.set_attn_implementation(attention)
        return Encoder(bert).eval().to(getattr(torch, dtype))

    import torchvision

    # Untrained, the signal dies out or overflows. So batch norm gets real statistics, and small
    # scales, under which rounding errors do not grow from layer to layer.
    model = getattr(torchvision.models, name)()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.4)
            torch.nn.init.uniform_(module.bias, 0.1, 0.5)
    with torch.no_grad():
        model(torch.from_numpy(_pictures(np.random.default_rng(0), 8)))
    return model.eval().to(getattr(torch, dtype))


def feeds(name, dtype, batch, tokens=TOKENS):
    random = np.random.default_rng(batch)
    if name not in _TEXT:
        return {"x": _pictures(random, batch).astype(dtype)}
    mask = np.arange(tokens) < random.integers(tokens // 2, tokens + 1, (batch, 1))
    return {
        "input_ids": random.integers(0, 30000, (batch, tokens)),
        "attention_mask": mask.astype(np.int64),
    }


def export(name, dtype, path):
    """The batch, and the length of a text, stay open."""
    example = feeds(name, dtype, 2)
    axes = {0: "batch", 1: "tokens"} if name in _TEXT else {0: "batch"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            build(name, dtype),
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_shapes=[axes] * len(example),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
