"""One row through a chain of layers, from host to host. No cache can hold their weights."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch

import pumice
from benchmarks import sessions
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.contestants import cuda_graph
from benchmarks.networks import TOLERANCES
from benchmarks.timing import median_seconds

BLOCK = 32


@dataclass
class Chain:
    name: str
    model: bytes
    x: np.ndarray
    weights: dict
    peer: object = None
    """A function of `x` and the weights, as PyTorch's tensors."""

    def __post_init__(self):
        (self.expected,) = sessions.reference(self.model).run(None, {"x": self.x})


def _chain(name, x, layers, weights, peer=None):
    """Each layer is the text of its nodes, with {0} for its input and {1} for its output."""
    kind = "float16" if x.dtype == np.float16 else "float"
    ends = itertools.pairwise(["x", *(f"x{i}" for i in range(1, len(layers))), "y"])
    nodes = " ".join(layer.format(*pair) for layer, pair in zip(layers, ends, strict=True))
    text = f"({kind}{list(x.shape)} x) => ({kind}[] y) {{ {nodes} }}"
    return Chain(name, sessions.parsed(text, **weights), x, weights, peer)


def _matrix(noise, layer, depth, width, gain=1):
    """Another part of the noise for each layer, scaled to keep the signal's size."""
    start = layer * (noise.size - depth * width) // 32
    return noise[start : start + depth * width].reshape(depth, width) * math.sqrt(gain / depth)


def _perceptron(noise, size):
    def peer(x, *weights):
        for w, b in zip(weights[::2], weights[1::2], strict=True):
            x = torch.addmm(b, x, w).relu_()
        return x

    layers, weights = [], {}
    for i in range(15):
        layers.append(f"h{i} = Gemm({{0}}, w{i}, b{i}) {{1}} = Relu(h{i})")
        weights[f"w{i}"], weights[f"b{i}"] = _matrix(noise, i, size, size, 2), noise[i:][:size] / 8
    name = f"perceptron, float32, 15 of {size}x{size}"
    return _chain(name, noise[None, -size:], layers, weights, peer)


def _halves(noise, name, shapes):
    def peer(x, *weights):
        for w in weights:
            x = x @ w
        return x

    matrices = (torch.from_numpy(_matrix(noise, i, *shape)) for i, shape in enumerate(shapes))
    weights = {f"w{i}": matrix.half().numpy() for i, matrix in enumerate(matrices)}
    layers = [f"{{1}} = MatMul({{0}}, {name})" for name in weights]
    x = noise[None, -shapes[0][0] :].astype(np.float16)
    return _chain(f"float16, {name}", x, layers, weights, peer)


def _nibbles(noise, name, shapes):
    random, layers, weights = np.random.default_rng(0), [], {}
    for i, (depth, width) in enumerate(shapes):
        settings = f"K = {depth}, N = {width}, bits = 4, block_size = {BLOCK}"
        layers.append(f"{{1}} = com.microsoft.MatMulNBits<{settings}>({{0}}, w{i}, s{i})")
        weights[f"w{i}"] = random.integers(0, 256, (width, depth // BLOCK, BLOCK // 2), np.uint8)
        # Codes less 8 have a mean square of 21.5. Scales of both signs cancel their mean.
        scales = random.standard_normal((width, depth // BLOCK)) / math.sqrt(21.5 * depth)
        weights[f"s{i}"] = scales.astype(np.float16)
    x = noise[None, -shapes[0][0] :].astype(np.float16)
    return _chain(f"MatMulNBits, 4 bits, {name}", x, layers, weights)


def prepare(size, noise):
    wide = size * 7 // 2
    chains = [_perceptron(noise, size)]
    for name, shapes in (
        (f"32 of {size}x{size}", [(size, size)] * 32),
        (f"5 of {size}x{wide} and back", [(size, wide), (wide, size)] * 5),
    ):
        chains += [_halves(noise, name, shapes), _nibbles(noise, name, shapes)]
    return chains


def _measure(chain, run):
    run()
    return median_seconds(run), checked(run(), chain.expected, TOLERANCES[chain.x.dtype.name])


def _theirs(chain):
    weights = [torch.from_numpy(x).cuda() for x in chain.weights.values()]
    run = cuda_graph(lambda x: chain.peer(x, *weights), [torch.from_numpy(chain.x)])
    return _measure(chain, run)[0]


def table(chains, device, ceiling):
    """Each chain of 4 bits comes after its twin in float16."""
    seconds = {}

    def cells(number, chain):
        session = pumice.InferenceSession(chain.model, device=device)
        ours, error = _measure(chain, lambda: session.run(None, {"x": chain.x})[0])
        seconds[number] = ours
        least = sum(x.nbytes for x in chain.weights.values()) / ceiling
        peer = attempt(f"PyTorch's {chain.name}", _theirs, chain) if chain.peer else math.nan
        gain = "" if chain.peer else figure(seconds.get(number - 1, math.nan) / ours)
        times = milliseconds(ours), figure(least / ours), milliseconds(peer), figure(least / peer)
        return *times, gain, f"{error:.0e}"

    share = f"of {figure(ceiling / 1e12)} TB/s"
    yield "one row", "Pumice", share, "CUDA graph", share, "speed-up over float16", "our error"
    for number, chain in enumerate(chains):
        yield row(chain.name, cells, number, chain)
