"""`pumice.nn.attention` beside PyTorch's flash attention, on float16 data that is on the device.

Every row has the same number of tokens and the same width, over all its sequences and heads. Only
the two matmuls count as work, and half of that if the attention is causal.
"""

import itertools
import math
from functools import partial

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import pumice
import pumice.array as xp
from benchmarks.cells import attempt, checked, figure, milliseconds, row
from benchmarks.timing import cuda_seconds, finished, median_seconds
from pumice import nn
from pumice.runtime import discovery

HEAD_SIZES = 64, 128
TOLERANCE = 2e-3
_REPEATS, _BUDGET = 10, 0.3


def _expect(operands, causal):
    """Some queries of the first and the last sequence, and their results in float32."""
    batch, heads, length, _ = operands[0].shape
    ends, places = sorted({0, batch - 1}), np.linspace(0, length - 1, 67, dtype=int)
    queries, keys, values = (torch.from_numpy(x[ends]).float() for x in operands)
    mask = torch.from_numpy(np.arange(length) <= places[:, None]) if causal else None
    result = functional.scaled_dot_product_attention(queries[:, :, places], keys, values, mask)
    return np.ix_(ends, range(heads), places), result.numpy()


def _ours(device, operands, causal, sample, expected):
    """As for PyTorch, calls are queued back to back, and waited for once."""
    arrays = [xp.asarray(x, device=device).compute() for x in operands]
    attend = pumice.jit(partial(nn.attention, causal=causal))

    def repeat():
        for _ in range(_REPEATS):
            result = attend(*arrays).compute()
        return finished(result)

    seconds = median_seconds(repeat, _BUDGET, warmups=1) / _REPEATS
    # Last, since the first calls may run other kernels than those that were timed.
    return seconds, checked(np.asarray(attend(*arrays))[sample], expected, TOLERANCE)


def _flash(operands, causal, sample, expected):
    tensors = [torch.from_numpy(x).cuda() for x in operands]
    attend = partial(functional.scaled_dot_product_attention, *tensors, is_causal=causal)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        checked(attend().cpu().numpy()[sample], expected, TOLERANCE)
        return cuda_seconds(attend, _REPEATS, _BUDGET)


def _cells(devices, operands, causal, *check):
    case = operands, causal, *check
    times, errors = zip(*(_ours(device, *case) for device in devices), strict=True)
    peer = attempt("flash attention", _flash, *case) if torch.cuda.is_available() else math.nan
    work = (2 if causal else 4) * operands[0].size * operands[0].shape[2]
    rates = (figure(work / seconds / 1e12, 1) for seconds in (*times, peer))
    return *rates, *(figure(peer / seconds) for seconds in times), f"{max(errors):.0e}"


def _our_gradients(device, operands, expected):
    *arrays, weights = (xp.asarray(x, device=device).compute() for x in operands)

    def loss(*heads):
        return xp.sum(nn.attention(*heads, causal=True) * weights, dtype=xp.float32)

    gradients = pumice.jit(pumice.grad(loss, (0, 1, 2)))

    def step():
        return finished([x.compute() for x in gradients(*arrays)])

    seconds = median_seconds(step, _BUDGET, warmups=1)
    pairs = zip(step(), expected, strict=True)
    return seconds, max(checked(np.asarray(x), y, TOLERANCE) for x, y in pairs)


def _gradient_cells(devices, operands):
    """PyTorch's gradients are the reference. It takes flash attention where it can."""
    where = "cuda" if torch.cuda.is_available() else "cpu"
    *heads, weights = (torch.from_numpy(x).to(where) for x in operands)
    heads = [x.requires_grad_() for x in heads]

    def step():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            result = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return torch.autograd.grad(result, heads, weights)

    expected = [x.float().cpu().numpy() for x in step()]
    peer = cuda_seconds(step, 1, _BUDGET) if where == "cuda" else math.nan
    times, errors = zip(*(_our_gradients(x, operands, expected) for x in devices), strict=True)
    return *map(milliseconds, (*times, peer)), f"{max(errors):.0e}"


def run(options):
    tokens, width = 4 * options.size, options.size // 2
    random = np.random.default_rng(0)
    noise = [random.standard_normal(tokens * width, np.float32).astype(np.float16) for _ in "qkv"]
    lengths, cases = [options.size // 8 << power for power in range(5)], {}
    for head_size, causal, length in itertools.product(HEAD_SIZES, (False, True), lengths):
        operands = [x.reshape(tokens // length, -1, length, head_size) for x in noise]
        title = f"{length:,} keys, heads of {head_size}{', causal' * causal}"
        cases[title] = operands, causal, *_expect(operands, causal)
    yield
    devices = [discovery.resolve(name).id for name in (options.device, *options.beside)]
    rates = (f"{name} TFLOP/s" for name in (*devices, "PyTorch's flash"))
    shares = (f"{name} / flash" for name in devices)
    yield f"float16, {tokens:,} tokens of width {width:,}", *rates, *shares, "our largest error"
    for title, case in cases.items():
        yield row(title, _cells, devices, *case)
    yield None
    yield "causal, forward and backward", *devices, "PyTorch's flash", "our largest error"
    for head_size, length in itertools.product(HEAD_SIZES, lengths[2::2]):
        operands = [
            x.reshape(tokens // length, -1, length, head_size)
            for x in (*noise, noise[0][::-1].copy())
        ]
        yield row(f"{length:,} keys, heads of {head_size}", _gradient_cells, devices, operands)
