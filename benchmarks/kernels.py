"""A kernel in our language beside the same in Triton, on data that is on the device."""

import numpy as np

import pumice.array as xp
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.timing import finished, median_seconds
from examples.softmax import softmax

TOLERANCE = 1e-5
_SAMPLE = slice(None, None, 97)


def _triton(scores, expected):
    import torch

    from benchmarks.triton_softmax import launch

    x = torch.from_numpy(scores).cuda()

    def seconds(warps):
        checked(launch(x, warps).cpu().numpy()[_SAMPLE], expected, TOLERANCE)
        return median_seconds(lambda: (launch(x, warps), torch.cuda.synchronize()))

    return min(map(seconds, (1, 2, 4, 8, 16)))


def _softmax(device, shape):
    scores = np.random.default_rng(0).standard_normal(shape, np.float32)
    weights = np.exp(scores[_SAMPLE].astype(float))
    expected, x = weights / weights.sum(1, keepdims=True), xp.asarray(scores, device=device)
    checked(np.asarray(softmax(x))[_SAMPLE], expected, TOLERANCE)
    ours = median_seconds(lambda: finished(softmax(x).compute()))
    peer = attempt("Triton", _triton, scores, expected)
    return milliseconds(ours), milliseconds(peer), figure(ours / peer)


def run(options):
    yield
    yield "float32 softmax, a call and its wait", "Pumice", "Triton", "ratio"
    for columns in (1000, 4096):
        rows = 16 * options.size**2 // columns
        yield row(f"{rows:,} rows of {columns:,}", _softmax, options.device, (rows, columns))
