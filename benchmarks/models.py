"""The benchmark's models, with seeded random weights, and their export to ONNX."""

import copy
import warnings

import numpy as np
import torch

from benchmarks import diffusion, inputs
from benchmarks.inputs import DECODERS, PAST, TEXT, feeds, pictures, scaled

_SIZES = {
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


class Classifier(torch.nn.Module):
    def __init__(self, vit):
        super().__init__()
        self.body, self.head = vit.vit, vit.classifier

    def forward(self, x):
        # When traced or captured, transformers' own forward adds a mask of zeros to every score.
        x = self.body.embeddings(x)
        for layer in self.body.layers:
            x = layer(x)
        return self.head(self.body.layernorm(x)[:, 0])


class Decoder(torch.nn.Module):
    """GPT-2, with its cache as plain inputs and outputs."""

    def __init__(self, gpt2):
        super().__init__()
        self.gpt2 = gpt2

    def forward(self, ids, mask, positions, *past):
        import transformers

        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        result = self.gpt2(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Prompt(torch.nn.Module):
    """Qwen3 without a cache, up to its last hidden states."""

    def __init__(self, qwen3):
        super().__init__()
        self.qwen3 = qwen3

    def forward(self, input_ids):
        # Given no mask, fused attention is causal by its flag, and skips the blocks that it can.
        mask, dtype = None, self.qwen3.dtype
        if self.qwen3.config._attn_implementation == "eager":
            places = torch.arange(input_ids.shape[1], device=input_ids.device)
            mask = (places > places[:, None]).to(dtype)[None, None] * torch.finfo(dtype).min
        masks = {"full_attention": mask}
        return self.qwen3(input_ids, attention_mask=masks, use_cache=False).last_hidden_state


class Features(torch.nn.Module):
    def __init__(self, dinov2):
        super().__init__()
        self.dinov2 = dinov2

    def forward(self, x):
        # As in `Classifier`, this avoids a mask of zeros.
        x = self.dinov2.embeddings(x)
        for layer in self.dinov2.encoder.layer:
            x = layer(x)
        return self.dinov2.layernorm(x)


def build(name, dtype):
    """Eager attention makes the export that onnxruntime runs fastest."""
    torch.manual_seed(0)
    if name in TEXT:
        import transformers

        bert = transformers.BertModel(transformers.BertConfig(**_SIZES[name]), False)
        bert.set_attn_implementation("eager")
        return Encoder(bert).eval().to(getattr(torch, dtype))
    if name == "vit-base":
        import transformers

        vit = transformers.ViTForImageClassification(transformers.ViTConfig(num_labels=1000))
        vit.set_attn_implementation("eager")
        return Classifier(vit).eval().to(getattr(torch, dtype))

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
        model(torch.from_numpy(pictures(np.random.default_rng(0), 8)))
    return model.eval().to(getattr(torch, dtype))


def _qwen3(size):
    import transformers

    config = transformers.Qwen3Config(
        vocab_size=scaled(inputs.QWEN3_VOCABULARY, size),
        num_hidden_layers=scaled(8, size),
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        attn_implementation="eager",
    )
    return Prompt(transformers.Qwen3Model(config))


def _dinov2(size):
    import transformers

    sizes = {"image_size": inputs.dinov2_side(size), "num_hidden_layers": scaled(12, size)}
    config = transformers.Dinov2Config(patch_size=14, attn_implementation="eager", **sizes)
    return Features(transformers.Dinov2Model(config))


def untuned(name, size):
    """In float16. A small `size` narrows the diffusion models, and shortens the transformers."""
    torch.manual_seed(0)
    match name:
        case "sd-vae":
            model = diffusion.vae_decoder(scaled(128, size, 32, multiple=32))
        case "sd-unet":
            model = diffusion.UNet(scaled(320, size, 64, multiple=32))
        case "qwen3":
            model = _qwen3(size)
        case "dinov2-base":
            model = _dinov2(size)
        case _:
            model = build(name, "float32")
    # An exporter drops biases of zero and scales of one. And ConvNeXt's layer scales start at 1e-6,
    # which would hide any error in its blocks.
    for key, parameter in model.requires_grad_(False).named_parameters():
        if key.endswith(".layer_scale"):
            parameter.uniform_(0.2, 0.4)
        elif parameter.ndim == 1 and parameter.min() == parameter.max():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval().half()


def rearranged(model):
    """A copy with fused attention and channels last, which PyTorch often runs faster."""
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    for child in model.children():
        if hasattr(child, "set_attn_implementation"):
            child.set_attn_implementation("sdpa")
    return model


def gpt2(name="gpt2"):
    """With the default, smaller weights, it would say one token over and over."""
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=DECODERS[name], initializer_range=0.08)
    return transformers.GPT2LMHeadModel(config).eval()


def _export_decoder(name, path):
    names = PAST[: 2 * DECODERS[name]]
    ids, positions = torch.ones(2, 3, dtype=torch.long), torch.arange(5, 8).repeat(2, 1)
    past = [torch.randn(2, 12, 5, 64) for _ in names]
    axes = {"ids": {1: "new"}, "mask": {1: "total"}, "positions": {1: "new"}}
    axes |= {name: {2: "past"} for name in names}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Decoder(gpt2(name)).eval(),
            (ids, torch.ones(2, 8, dtype=torch.long), positions, *past),
            str(path),
            input_names=list(axes),
            output_names=["logits", *(name.replace("past", "present") for name in names)],
            dynamic_axes={name: {0: "batch", **others} for name, others in axes.items()},
            dynamo=False,
            opset_version=17,
        )


def export(name, dtype, path):
    """The batch, and the length of a text, stay open."""
    if name in DECODERS:
        return _export_decoder(name, path)
    example = feeds(name, dtype, 2)
    axes = {0: "batch", 1: "tokens"} if name in TEXT else {0: "batch"}
    write(build(name, dtype), example, path, axes)


def write(model, example, path, axes=None):
    """All sizes are those of the feeds in `example`, but for the `axes` of each."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            dynamic_shapes=axes and [axes] * len(example),
            dynamo=True,
            external_data=False,
            verbose=False,
        )
