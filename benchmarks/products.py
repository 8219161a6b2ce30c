"""Products of data that is already on the device, on each path, against cuBLAS."""

import math

import numpy as np
import torch

from benchmarks import sessions
from benchmarks.cells import attempt, checked, figure, row
from benchmarks.timing import Stopwatch, cuda_seconds
from pumice import ops
from pumice.compiler.options import Options
from pumice.execution import CompiledFunction, Parameter, executor

TOLERANCES = {"exact": 3e-6, "high": 1e-5, "float16": 1e-3}
_BUDGET = 0.3


def _problem(dtype, rows, columns, depth):
    """The operands, some rows of the result, the last among them, and those in float64."""
    random, sample = np.random.default_rng(0), np.linspace(0, rows - 1, 67, dtype=int)
    a = random.standard_normal((rows, depth), np.float32).astype(dtype)
    b = random.standard_normal((depth, columns), np.float32).astype(dtype)
    return a, b, sample, a[sample].astype(np.float64) @ b


def _teraflops(a, b, seconds):
    return 2 * a.size * b.shape[1] / seconds / 1e12


def _cublas(tolerance, a, b, sample, expected):
    torch.backends.cuda.matmul.allow_tf32 = False
    x, y = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    result = x @ y
    seconds = cuda_seconds(lambda: torch.matmul(x, y, out=result), budget=_BUDGET)
    checked(result.cpu().numpy()[sample], expected, tolerance)
    return _teraflops(a, b, seconds)


def _ours(device, features, kind, a, b, sample, expected):
    watch = Stopwatch(device)
    watch.features = features
    parameters = [Parameter(name, x.dtype, x.shape) for name, x in zip("ab", (a, b), strict=True)]
    options = Options("exact" if kind == "exact" else "high")
    product = CompiledFunction(lambda _, x: [ops.matmul(*x)], parameters, executor(watch, options))
    error = checked(product((), [a, b])[0][sample], expected, TOLERANCES[kind])
    variants = dict.fromkeys(x.variant for x in product.report((), [a, b]).operations if x.variant)
    return "; ".join(variants), _teraflops(a, b, watch.seconds(budget=_BUDGET)), error


def run(options):
    size = options.size
    square, large, ragged = (size,) * 3, (2 * size,) * 3, (size - 95, size - 93, size - 97)
    work = [(kind, shape) for kind in TOLERANCES for shape in (square, ragged)]
    work.append(("float16", large))
    dtypes = {"exact": "float32", "high": "float32", "float16": "float16"}
    keys = dict.fromkeys((dtypes[kind], shape) for kind, shape in work)
    problems = {(dtype, shape): _problem(dtype, *shape) for dtype, shape in keys}
    yield

    device, aligned, cublas = sessions.opened(options.device), {}, {}

    def cells(kind, shape, features):
        key = dtypes[kind], shape
        tiles, ours, error = _ours(device, features, kind, *problems[key])
        if key not in cublas:
            cublas[key] = attempt("cuBLAS", _cublas, TOLERANCES[kind], *problems[key])
        if shape == square:
            aligned[kind, features] = ours
        share = figure(ours / aligned.get((kind, features), math.nan)) if shape == ragged else ""
        rates = figure(ours, 1), figure(cublas[key], 1), figure(ours / cublas[key])
        return tiles, *rates, share, f"{error:.0e}"

    titles = "Pumice TFLOP/s", "cuBLAS TFLOP/s", "ratio", "of our aligned rate", "our error"
    yield "matmul", "tiles", *titles
    for kind, shape in work:
        name = kind if kind == "float16" else f'float32 "{kind}"'
        name += f", {'x'.join(map(str, shape))}" if shape == ragged else f", {shape[0]}³"
        paths = {device.features: name}
        for mask in sessions.MASKS if kind != "exact" and shape != ragged else ():
            paths.setdefault(sessions.masked(device.features, mask), f"{name}, {mask}")
        for features, title in paths.items():
            yield row(title, cells, kind, shape, features)
