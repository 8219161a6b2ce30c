"""A softmax in Triton that reads each element once."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rows(x, out, columns, width: tl.constexpr):
    lanes = tl.arange(0, width)
    places, inside = tl.program_id(0).to(tl.int64) * columns + lanes, lanes < columns
    values = tl.load(x + places, inside, -float("inf"))
    weights = tl.exp(values - tl.max(values, 0))
    tl.store(out + places, weights * (1 / tl.sum(weights, 0)), inside)


def launch(x, warps):
    out, (rows, columns) = torch.empty_like(x), x.shape
    _rows[rows,](x, out, columns, triton.next_power_of_2(columns), num_warps=warps)
    return out
