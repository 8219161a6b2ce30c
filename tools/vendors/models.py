"""Real architectures as ONNX files, with seeded random weights, and inputs of several sizes.

Repeated layers compile to the same kernels, so the transformers have two layers. BERT's vocabulary
is small too, since it is only gathered from. Every width is the real one. PyTorch and transformers
are imported only to export a file that is missing.
"""

import math
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from . import HOME

DTYPES = ("float32", "float16")
HEAD_SIZES = (32, 40, 48, 64, 80, 96, 112, 128, 256)
LAYERS = 2
VOCABULARY = 1024

Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Model:
    name: str
    export: Callable[[Path, str], None]
    inputs: Callable[..., Feeds]
    """A function of the dtype and of one entry of `sizes`."""
    sizes: list[tuple[int, ...]]

    def path(self, dtype: str) -> Path:
        """The ONNX file, which is exported if it is missing."""
        if dtype not in DTYPES:
            raise ValueError(f"{self.name} comes in {' and '.join(DTYPES)}, not {dtype!r}")
        path = HOME / "models" / f"{self.name}-{dtype}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            # An export that is interrupted must not pass for a whole file.
            unfinished = path.with_suffix(f".{os.getpid()}")
            self.export(unfinished, dtype)
            unfinished.replace(path)
        return path

    def feeds(self, dtype: str) -> list[Feeds]:
        """The inputs of several calls, the smallest first."""
        return [self.inputs(dtype, *size) for size in self.sizes]


def _noise(dtype, *shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def _tokens(batch, length):
    return np.random.default_rng(0).integers(VOCABULARY, size=(batch, length))


def _pictures(dtype, batch):
    return {"pixel_values": _noise(dtype, batch, 3, 224, 224)}


def _spectrograms(dtype, batch):
    return {"input_features": _noise(dtype, batch, 80, 3000)}


def _texts(dtype, batch, length):
    ids = _tokens(batch, length)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _resnet():
    import torch
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    # With batch norm's initial statistics and scales, the signal outgrows float16's range.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(module.weight, 0.6)
    return model


def _small_groups():
    """The convolutions of MobileNet, ConvNeXt and ResNeXt, and a group norm."""
    from torch import nn

    layers = [nn.Conv2d(3, 128, 4, stride=4)]
    for side, stride, groups in ((3, 1, 128), (7, 1, 128), (5, 2, 128), (3, 1, 32), (3, 2, 16)):
        layers += nn.Conv2d(128, 128, side, stride, side // 2, groups=groups), nn.SiLU()
    return nn.Sequential(*layers, nn.GroupNorm(32, 128), nn.Conv2d(128, 128, 1))


def _bert(**sizes):
    import transformers

    from benchmarks.models import Encoder

    config = transformers.BertConfig(vocab_size=VOCABULARY, attn_implementation="eager", **sizes)
    return Encoder(transformers.BertModel(config, add_pooling_layer=False))


def _attention(head_size, heads=8):
    width = heads * head_size
    return _bert(
        num_hidden_layers=1, num_attention_heads=heads, hidden_size=width, intermediate_size=width
    )


def _vit():
    import transformers

    from benchmarks.models import Classifier

    config = transformers.ViTConfig(
        num_hidden_layers=LAYERS, num_labels=1000, attn_implementation="eager"
    )
    return Classifier(transformers.ViTForImageClassification(config))


def _whisper():
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    sizes = {"d_model": 512, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048}
    return WhisperEncoder(
        WhisperConfig(encoder_layers=LAYERS, attn_implementation="eager", **sizes)
    )


def _traced(name, build, inputs, sizes, axes=None):
    """A model that PyTorch exports. Its batch and the `axes` of its inputs stay open."""

    def export(path, dtype):
        import torch

        torch.manual_seed(0)
        model = build().eval().requires_grad_(False)
        # Biases start as zeros and scales as ones, which a compiler could merge or drop.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.05 * torch.randn_like(parameter)
        # A batch of 1 could be traced as a constant.
        example = inputs(dtype, 2, *sizes[0][1:])
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                model.to(getattr(torch, dtype)),
                tuple(map(torch.from_numpy, example.values())),
                str(path),
                input_names=list(example),
                output_names=["output"],
                dynamic_axes={key: {0: "batch", **(axes or {})} for key in example},
                opset_version=17,
                dynamo=False,  # the tracing exporter is several times quicker
            )

    return Model(name, export, inputs, sizes)


# Llama 3.2 1B's sizes, but for its 128,256 logits, which would make most of the file.
WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE, LOGITS, POSITIONS = 2048, 8192, 32, 8, 64, 32000, 4096
BLOCK = 32
CACHES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]


class _Decoder:
    """A Llama with weights of 4 bits, in the nodes that onnxruntime-genai's builder writes."""

    def __init__(self, dtype):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.nodes, self.weights = [], []

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(array, f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, operator, *inputs, outputs=("{}",), **attributes):
        """Returns the first output's name. In `outputs`, {} stands for the node's own."""
        domain, _, kind = operator.rpartition(".")
        outputs = [name.format(f"{kind}{len(self.nodes)}") for name in outputs]
        self.nodes.append(helper.make_node(kind, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def linear(self, x, depth, width, **options):
        codes = self.random.integers(0, 256, (width, depth // BLOCK, BLOCK // 2), np.uint8)
        # Codes less 8 have a mean square of 21.5. Scales of both signs cancel their mean.
        scales = self.random.standard_normal(width * depth // BLOCK) / math.sqrt(21.5 * depth)
        weights = self.constant(codes), self.constant(scales.astype(self.dtype))
        options |= {"K": depth, "N": width, "bits": 4, "block_size": BLOCK}
        return self.node("com.microsoft.MatMulNBits", x, *weights, **options)

    def norm(self, residual, update=None):
        """Returns the sum of the two, and that sum normalised."""
        scale = self.constant(self.random.uniform(0.5, 1.5, WIDTH).astype(self.dtype))
        if update is None:
            return residual, self.node("SimplifiedLayerNormalization", residual, scale, axis=-1)
        operator, outputs = "com.microsoft.SkipSimplifiedLayerNormalization", ("{}", "", "", "{}+")
        normalised = self.node(operator, residual, update, scale, outputs=outputs, epsilon=1e-5)
        return normalised + "+", normalised

    def lengths(self):
        """Each row's last position, and the longest row's length."""
        one = np.array([1])
        counts = self.node("ReduceSum", "attention_mask", self.constant(one))
        last = self.node("Sub", counts, self.constant(one))
        total = self.node("Gather", self.node("Shape", "attention_mask"), self.constant(one[0]))
        return [self.node("Cast", x, to=onnx.TensorProto.INT32) for x in (last, total)]

    def rotations(self):
        angles = np.outer(range(POSITIONS), 500_000.0 ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))
        return [self.constant(wave(angles).astype(self.dtype)) for wave in (np.cos, np.sin)]

    def attention(self, x, layer, shared):
        packed = self.linear(x, WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_SIZE)
        caches = CACHES[2 * layer :][:2]
        mixed = self.node(
            "com.microsoft.GroupQueryAttention",
            *(packed, "", "", *(f"past_key_values.{name}" for name in caches), *shared),
            outputs=("{}", *(f"present.{name}" for name in caches)),
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        )
        return self.linear(mixed, WIDTH, WIDTH)

    def perceptron(self, x):
        gate, up = self.linear(x, WIDTH, HIDDEN), self.linear(x, WIDTH, HIDDEN)
        gate = self.node("Mul", gate, self.node("Sigmoid", gate))
        return self.linear(self.node("Mul", gate, up), HIDDEN, WIDTH)

    def graph(self):
        shared = *self.lengths(), *self.rotations()
        table = self.constant(_noise(self.dtype, VOCABULARY, WIDTH))
        residual, x = self.norm(self.node("Gather", table, "input_ids"))
        for layer in range(LAYERS):
            residual, x = self.norm(residual, self.attention(x, layer, shared))
            residual, x = self.norm(residual, self.perceptron(x))
        self.linear(x, WIDTH, LOGITS, outputs=["logits"])

        def port(name, *shape, dtype=self.dtype):
            kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, kind, ["batch", *shape])

        inputs = [
            port("input_ids", "new", dtype="int64"),
            port("attention_mask", "total", dtype="int64"),
            *(port(f"past_key_values.{name}", KV_HEADS, "past", HEAD_SIZE) for name in CACHES),
        ]
        outputs = [
            port("logits", "new", LOGITS),
            *(port(f"present.{name}", KV_HEADS, "total", HEAD_SIZE) for name in CACHES),
        ]
        return helper.make_graph(self.nodes, "decoder", inputs, outputs, self.weights)


def _export_decoder(path, dtype):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(_Decoder(dtype).graph(), opset_imports=opsets, ir_version=10)
    path.write_bytes(model.SerializeToString())


def _steps(dtype, batch, new, past):
    caches = _noise(dtype, len(CACHES), batch, KV_HEADS, past, HEAD_SIZE)
    return {
        "input_ids": _tokens(batch, new),
        "attention_mask": np.ones((batch, past + new), np.int64),
        **{f"past_key_values.{name}": x for name, x in zip(CACHES, caches, strict=True)},
    }


def _written(name, text, weights, inputs, sizes):
    """A model in ONNX's text form, in which FLOAT stands for the dtype."""

    def export(path, dtype):
        graph = text.replace("FLOAT", dtype.removesuffix("32"))
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> graph {graph}')
        model.graph.initializer.extend(
            numpy_helper.from_array(x, n) for n, x in weights(dtype).items()
        )
        path.write_bytes(model.SerializeToString())

    return Model(name, export, inputs, sizes)


_INT8 = """(FLOAT[n, 128, 28, 28] x) => (FLOAT[] y, int32[] z) {
    a = QuantizeLinear(x, scale, zero)  b = DequantizeLinear(a, scale, zero)
    w1 = DequantizeLinear<axis = 0>(pointwise, scales)  c = Conv(b, w1)
    d = QuantizeLinear(c, scale, zero)  e = DequantizeLinear(d, scale, zero)
    w2 = DequantizeLinear<axis = 0>(depthwise, scales)
    f = Conv<group = 128, pads = [1, 1, 1, 1]>(e, w2)
    g = QuantizeLinear(f, scale, zero)  h = DequantizeLinear(g, scale, zero)
    w3 = DequantizeLinear<axis = 0>(dense, scales)  i = Conv<pads = [1, 1, 1, 1]>(h, w3)
    j = Add(i, e)  k = QuantizeLinear(j, scale, zero)  y = DequantizeLinear(k, scale, zero)
    rows = Flatten<axis = 2>(y)  wide = Cast<to = 1>(rows)
    codes, step, own_zero = DynamicQuantizeLinear(wide)  z = MatMulInteger(codes, matrix, own_zero)
}"""


def _int8_weights(dtype):
    shapes = {"pointwise": (128, 128, 1, 1), "depthwise": (128, 1, 3, 3), "dense": (128, 128, 3, 3)}
    codes = {
        x: (20 * _noise("float32", *n)).astype(np.int8)
        for x, n in (shapes | {"matrix": (784, 512)}).items()
    }
    scales = {"scale": np.array(0.03, dtype), "scales": abs(_noise(dtype, 128)) / 99}
    return codes | scales | {"zero": np.int8(-128)}


def _feature_maps(dtype, batch):
    return {"x": _noise(dtype, batch, 128, 28, 28)}


def _encoder(name, build):
    return _traced(name, build, _texts, [(1, 7), (1, 128), (8, 384)], {1: "tokens"})


_MODELS = [
    _traced("resnet-50", _resnet, _pictures, [(1,), (2,), (16,)]),
    _traced("small-groups", _small_groups, _pictures, [(1,), (16,)]),
    _encoder("bert-base", partial(_bert, num_hidden_layers=LAYERS)),
    _traced("vit-base", _vit, _pictures, [(1,), (2,), (16,)]),
    _traced("whisper-encoder", _whisper, _spectrograms, [(1,), (8,)]),
    Model(
        "decoder-4bit",
        _export_decoder,
        _steps,
        [(1, 1, 7), (1, 1, 2047), (8, 1, 128), (1, 7, 0), (1, 384, 0)],
    ),
    _written("int8", _INT8, _int8_weights, _feature_maps, [(1,), (2,), (16,)]),
    *(_encoder(f"attention-{size}", partial(_attention, size)) for size in HEAD_SIZES),
]
MODELS = {model.name: model for model in _MODELS}


def _gradients(dtype):
    import pumice
    import pumice.array as xp
    from pumice import nn

    def loss(q, k, v):
        return xp.sum(nn.attention(q, k, v, causal=True) ** 2)

    for head_size in (64, 128):
        heads = [xp.asarray(_noise(dtype, 2, 8, 1024, head_size), device="vulkan:0") for _ in "qkv"]
        pumice.explain(sum(pumice.grad(loss, (0, 1, 2))(*heads)))


def _language(dtype):
    """A layer of Llama 3 8B at the precision "half" for float16, and otherwise "high"."""
    from benchmarks import llamas
    from pumice import llm

    for mix in ("Q4_0", "Q4_K_M"):
        with tempfile.TemporaryDirectory() as folder:
            own = llamas.SHAPES["8B"]._replace(layers=1, vocabulary=VOCABULARY)
            llamas.write(path := Path(folder, "llama.gguf"), own, mix)
            model = llm.load(
                path, device="vulkan:0", precision="half" if dtype == "float16" else "high"
            )
            (stage,) = model._engine._stages
            stage.reserve(64, 2)
            for sequences, tokens, pages in (1, 1, 64), (8, 1, 9), (1, 512, 9):
                shapes = (sequences, tokens), (sequences, 2 + pages)
                stage.function.report((), [*(np.zeros(x, np.int32) for x in shapes), *stage._data])


PROGRAMS = {"gradients": _gradients, "language": _language}
"""Array code, for the kernels that no ONNX model needs."""
