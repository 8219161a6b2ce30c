"""A softmax that reads each element once. A group takes a row, and keeps it in registers."""

import math

import numpy as np

import pumice
import pumice.array as xp
import pumice.lang as pl


@pumice.kernel(relaxed=True, checked=False)
def softmax_rows(x: pl.Tensor, out: pl.Output, team: pl.Const, each: pl.Const) -> None:
    row, columns = pl.group_id(0), [pl.local_id(0) + k * team for k in pl.unroll(each)]
    values = [x[row, j] if j < x.shape[1] else -3e38 for j in columns]
    top = pl.group_reduce(max(values), "max")
    weights = [math.exp(value - top) for value in values]
    scale = 1 / pl.group_reduce(sum(weights))
    for j, weight in zip(columns, weights, strict=True):
        if j < x.shape[1]:
            out[row, j] = weight * scale


def softmax(x):
    out, threads = xp.empty_like(x), 128 if x.shape[1] <= 1024 else 256
    each = -(-x.shape[1] // threads)
    softmax_rows.launch(x, out, team=threads, each=each, groups=len(x), group=threads)
    return out


if __name__ == "__main__":
    scores = np.random.default_rng(0).standard_normal((300, 1000), np.float32) * 5
    expected = np.exp(scores - scores.max(1, keepdims=True), dtype=np.float64)
    expected /= expected.sum(1, keepdims=True)
    result = softmax(xp.asarray(scores))
    print(pumice.explain(result))
    np.testing.assert_allclose(np.asarray(result), expected, rtol=2e-5)
