"""Work that memory bounds, as a share of the bandwidth of PyTorch's copy on the device.

Each input counts as read once, and each output as written once.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional

import pumice
from benchmarks import matvecs, sessions
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.timing import Stopwatch, cuda_seconds, finished, median_seconds

TOLERANCE = 1e-4


@dataclass
class Work:
    name: str
    shape: tuple[int, ...]
    nodes: str
    peer: object
    weights: dict = field(default_factory=dict)

    def operands(self, noise):
        """PyTorch's, on the device that `noise` is on."""
        weights = (torch.as_tensor(x, device=noise.device) for x in self.weights.values())
        return noise[: np.prod(self.shape)].view(self.shape), *weights

    def expect(self, noise):
        """The result's size, some places in it, and what PyTorch puts there on the CPU."""
        result = self.peer(*self.operands(noise)).reshape(-1).numpy()
        places = np.append(np.random.default_rng(0).integers(0, result.size, 9999), result.size - 1)
        return result.size, places, result[places]


def _work(size):
    count, random = 16 * size**2, np.random.default_rng(0)

    def rows(width):
        return count // width, width

    chain = "a = Mul(x, x) b = Add(a, x) c = Sigmoid(b) y = Mul(c, x)"
    yield Work("x sigmoid(x² + x)", (count,), chain, lambda x: x * (x * x + x).sigmoid())
    for n in (1024, 4096, 32768):
        yield Work(f"softmax, rows of {n:,}", rows(n), "y = Softmax(x)", lambda x: x.softmax(-1))
    for n in (768, 4096):
        w, b = random.standard_normal((2, n), np.float32)
        yield Work(
            f"layer norm, rows of {n:,}",
            rows(n),
            "y = LayerNormalization(x, w, b)",
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            {"w": w, "b": b},
        )
    for n in (1024, 4096):
        yield Work(
            f"RMS norm, rows of {n:,}",
            rows(n),
            "y = RMSNormalization(x, w)",
            lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
            {"w": random.standard_normal(n, np.float32)},
        )
    square, pictures = rows(4 * size), (count // 2**20, 64, 128, 128)
    yield Work("sum of everything", square, "y = ReduceSum(x)", torch.sum)
    for name, axis in (("last", 1), ("first", 0)):
        nodes = f"axes = Constant<value_ints = [{axis}]>() y = ReduceSum(x, axes)"
        yield Work(f"sum over the {name} axis", square, nodes, lambda x, axis=axis: x.sum(axis))
    for name, shape, order in (
        ("transpose", square, [1, 0]),
        ("NCHW to NHWC", pictures, [0, 2, 3, 1]),
    ):
        nodes = f"y = Transpose<perm = {order}>(x)"
        yield Work(name, shape, nodes, lambda x, order=order: x.permute(order).contiguous())


def _apply(device, x, nodes, **weights):
    model = sessions.parsed(f"(float[] x) => (float[] y) {{ {nodes} }}", **weights)
    return pumice.InferenceSession(model, device=device).run_on_device(None, {"x": x})[0]


def _ours(device, noise, work, places, expected):
    """The seconds of the kernels and of a whole call, and the error."""
    cut = "part = Slice(x, start, end) y = Reshape(part, shape)"
    feed = {"x": _apply(device, noise, cut, start=[0], end=[np.prod(work.shape)], shape=work.shape)}
    text = f"(float{list(work.shape)} x) => (float[] y) {{ {work.nodes} }}"
    watch = Stopwatch(sessions.opened(device))
    session = sessions.session_on(watch, sessions.parsed(text, **work.weights))
    session.run_on_device(None, feed)
    call = median_seconds(lambda: finished(session.run_on_device(None, feed)), 0.1)
    (result,) = finished(session.run_on_device(None, feed))
    kernels, pick = watch.seconds(), "flat = Reshape(x, shape) y = Gather(flat, places)"
    sample = _apply(device, result, pick, shape=[-1], places=places)
    return kernels, call, checked(sample, expected, TOLERANCE)


def _theirs(noise, work, places, expected):
    operands = work.operands(noise)
    checked(work.peer(*operands).reshape(-1)[places.tolist()].cpu(), expected, TOLERANCE)
    return cuda_seconds(lambda: work.peer(*operands), budget=0.1)


def _copy_bandwidth(noise):
    target = torch.empty_like(noise)
    return 2 * noise.nbytes / cuda_seconds(lambda: target.copy_(noise))


def run(options):
    torch.set_grad_enabled(False)
    noise = torch.randn(16 * options.size**2, generator=torch.Generator().manual_seed(0))
    work = [(x, *x.expect(noise)) for x in _work(options.size)]
    chains = matvecs.prepare(options.size, noise.numpy())
    yield

    theirs = attempt("PyTorch", noise.cuda, otherwise=None)
    has_peer = theirs is not None
    ceiling = attempt("PyTorch's copy", _copy_bandwidth, theirs) if has_peer else np.nan
    yield from matvecs.table(chains, options.device, ceiling)
    yield None

    def cells(work, results, *sample):
        kernels, call, error = _ours(options.device, ours, work, *sample)
        peer = (
            attempt(f"PyTorch's {work.name}", _theirs, theirs, work, *sample)
            if has_peer
            else np.nan
        )
        least = 4 * (np.prod(work.shape) + results) / ceiling
        times = milliseconds(kernels), figure(least / kernels), milliseconds(call)
        return *times, milliseconds(peer), figure(least / peer), f"{error:.0e}"

    ours = sessions.resident(options.device, noise.numpy())
    share = f"of {figure(ceiling / 1e12)} TB/s"
    titles = "Pumice's kernels", share, "whole call", "PyTorch's kernels", share, "our error"
    yield f"{noise.nbytes / 2**30:.3g} GiB of float32", *titles
    for each in work:
        yield row(each[0].name, cells, *each)
