"""Square products of data that is already on the device, on each path, against cuBLAS."""

from dataclasses import replace

import numpy as np

from benchmarks.timing import Stopwatch, median_seconds, relative_error
from pumice import ops
from pumice.compiler import Function, Options, Parameter, runner
from pumice.runtime.discovery import open_device, resolve

_REPEATS = 10
_TOLERANCES = {"float32": 3e-6, "float16": 1e-3}


def _cublas(a, b):
    import torch

    if not torch.cuda.is_available():
        return np.nan, None
    torch.backends.cuda.matmul.allow_tf32 = False
    a, b = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    result = a @ b

    def multiply():
        for _ in range(_REPEATS):
            torch.matmul(a, b, out=result)
        torch.cuda.synchronize()

    return median_seconds(multiply) / _REPEATS, result.cpu().numpy()


def _ours(device, features, a, b):
    watch = Stopwatch(device)
    watch.features = features
    parameters = [Parameter(name, a.dtype, a.shape) for name in "ab"]
    product = Function(lambda _, x: [ops.matmul(*x)], parameters, runner(watch, Options("exact")))
    (result,) = product((), [a, b])
    path = product.report((), [a, b]).operations[0].variant
    return watch.seconds(repeats=_REPEATS), result, path


def run(options):
    device, size = open_device(resolve(options.device)), options.size
    whole = device.features
    smaller = [replace(whole, workgroup_matrices=())]
    smaller.append(replace(smaller[0], subgroup_matrix=None))
    yield "product", "tiles", "Pumice TFLOP/s", "cuBLAS TFLOP/s", "ratio", "our error"
    for dtype, tolerance in _TOLERANCES.items():
        a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32).astype(dtype)
        expected = a[::61].astype(np.float64) @ b
        theirs, result = _cublas(a, b)
        assert result is None or relative_error(result[::61], expected) < tolerance
        for features in dict.fromkeys([whole, *smaller] if dtype == "float16" else [whole]):
            ours, result, path = _ours(device, features, a, b)
            error = relative_error(result[::61], expected)
            assert error < tolerance, f"the {dtype} product is wrong: {error:.1e}"
            rates = (f"{2 * size**3 / seconds / 1e12:.1f}" for seconds in (ours, theirs))
            yield f"{dtype}, {size}³", path, *rates, f"{theirs / ours:.2f}", f"{error:.0e}"
