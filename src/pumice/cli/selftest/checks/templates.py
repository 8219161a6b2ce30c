"""Each kernel template but matmul's, at aligned sizes and at ragged ones."""

import numpy as np

import pumice.array as xp
import pumice.lang as pl
from pumice import nn
from pumice.array.kernels.launching import kernel
from pumice.array.transforms.control import loop
from pumice.cli.selftest.checks.common import (
    LIMITS,
    Check,
    Findings,
    for_dtype,
    integers,
    normal,
    normalized,
    put,
    softmax,
)
from pumice.cli.selftest.findings import close, exact

_LIMIT = LIMITS["float32"]
_BINS = 128
_PHILOX_OF_ZEROS = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)  # from Random123's tests


def maps(device: str, dtype: str) -> Findings:
    for rows, columns in ((64, 256), (67, 1021)):
        x, bias = normal(rows, columns, dtype=dtype), normal(columns, dtype=dtype)
        result = xp.maximum(put(device, x, dtype) + put(device, bias, dtype), 0) * 2
        yield close(f"{rows}x{columns}", result, np.maximum(x + bias, 0) * 2, LIMITS[dtype])


def views(device: str) -> Findings:
    ours = put(device, x := normal(131, 257))
    yield exact("transpose", -ours.T, -x.T)
    padded = xp.pad(xp.concat([ours[::-2, 3:], ours[:5, :-3]]), 2)
    yield exact("slice, concat and pad", padded, np.pad(np.concat([x[::-2, 3:], x[:5, :-3]]), 2))
    picks = integers(301) % 262 - 131
    yield exact("gather", ours[put(device, picks, "int32")], x[picks])


def reductions(device: str, dtype: str) -> Findings:
    for shape, axis in (((64, 1024), 1), ((1021, 67), 0), ((1_000_003,), 0)):
        x = abs(normal(*shape, dtype=dtype))
        result = xp.mean(put(device, x, dtype), axis=axis)
        yield close(f"mean of {list(shape)} along {axis}", result, x.mean(axis), LIMITS[dtype])


def extremes(device: str) -> Findings:
    x = normal(37, 4099)
    x[5, 4098] = np.nan
    yield exact("max", xp.max(put(device, x), axis=1), x.max(axis=1))
    yield exact("min", xp.min(put(device, x[6:])), x[6:].min())


def rows(device: str) -> Findings:
    for shape in ((64, 1024), (1021, 13), (3, 20_011)):
        x = normal(*shape)
        yield close(f"softmax of {list(shape)}", nn.softmax(put(device, x)), softmax(x), _LIMIT)
    x = normal(67, 771)
    yield close("layer norm", nn.LayerNorm(771)(put(device, x)), normalized(x), _LIMIT)


def scans(device: str) -> Findings:
    for shape, axis in (((8, 1024), 1), ((131, 67), 0), ((300_007,), 0)):
        x = abs(normal(*shape))
        result = xp.cumulative_sum(put(device, x), axis=axis)
        yield close(f"{list(shape)} along {axis}", result, x.cumsum(axis), _LIMIT)


def sorts(device: str) -> Findings:
    for shape in ((16, 256), (20_011,)):
        x = normal(*shape)
        x[..., :3] = np.nan, np.inf, -np.inf
        yield exact(str(list(shape)), xp.sort(put(device, x)), np.sort(x))


def positions(device: str) -> Findings:
    x = integers(7, 1031) % 50
    ours = put(device, x, "int32")
    yield exact("argmax with ties", xp.argmax(ours, axis=1), x.argmax(axis=1))
    yield exact("stable argsort", xp.argsort(ours), np.argsort(x, stable=True))
    yield exact("nonzero", xp.flatnonzero(ours < 9), np.flatnonzero(x < 9))


def transforms(device: str, dtype: str) -> Findings:
    for length in (1024, 360, 101):
        x = normal(5, length, dtype=dtype)
        result = xp.fft.rfft(put(device, x, dtype))
        yield close(f"length {length}", result, np.fft.rfft(x), LIMITS[dtype])


def scatters(device: str) -> Findings:
    x, updates = normal(1021, 5), normal(300, 5)
    places = np.random.default_rng(0).permutation(1021)[:300]
    ours = put(device, x)
    ours[put(device, places, "int32")] = put(device, updates)
    x[places] = updates
    yield exact("assignment", ours, x)
    # Small whole numbers add up exactly, in whichever order the threads come.
    bins, weights = integers(50_021) % 64, integers(50_021, seed=1) % 9
    for dtype in ("int32", "float32"):
        totals = put(device, np.zeros(64), dtype)
        np.add.at(totals, put(device, bins, "int32"), put(device, weights, dtype))
        yield exact(f"colliding {dtype} sums", totals, np.bincount(bins, weights))


def recurrences(device: str) -> Findings:
    for count in (1024, 1021):
        start = put(device, expected := normal(count))
        result = loop(20, lambda _, x: xp.tanh(x) * 0.5 + 0.25, start)
        for _ in range(20):
            expected = np.tanh(expected) * 0.5 + 0.25
        yield close(f"{count} elements", result, expected, _LIMIT)


def cells(device: str) -> Findings:
    x, entering, staying = normal(3, 9, 17), normal(33, 17) / 4, normal(33, 33) / 8
    layer = nn.RNN(17, 33, bias=False)
    vars(layer).update(weight_ih_l0=put(device, entering), weight_hh_l0=put(device, staying))
    states = [np.zeros((3, 33))]
    for step in range(9):
        states.append(np.tanh(x[:, step] @ entering.T + states[-1] @ staying.T))
    yield close("9 steps", layer(put(device, x))[0], np.stack(states[1:], axis=1), _LIMIT)


def random_bits(device: str) -> Findings:
    known = (np.array(_PHILOX_OF_ZEROS) >> 8) * 2.0**-24
    result = xp.random.default_rng(0, device=device).random(4, xp.float32)
    yield exact("Philox's known answer", result, known)
    for method in ("random", "standard_normal"):
        generators = (xp.random.default_rng(7, device=name) for name in (device, "cpu"))
        ours, numpys = (getattr(generator, method)(10_007, xp.float32) for generator in generators)
        yield exact(method, ours, numpys)


@kernel
def _histogram(data: pl.Tensor, counts: pl.Output) -> None:
    """For groups with a thread for each bin."""
    own, thread = pl.shared(_BINS, pl.int32), pl.local_id(0)
    own[thread] = 0
    pl.barrier()
    if pl.global_id(0) < data.shape[0]:
        pl.atomic_add(own, data[pl.global_id(0)], 1)
    pl.barrier()
    pl.atomic_add(counts, thread, pl.group_scan(own[thread], "sum"))


def users_kernel(device: str) -> Findings:
    data, counts = integers(10_007) % _BINS, xp.zeros(_BINS, xp.int32, device=device)
    _histogram.launch(put(device, data, "int32"), counts, threads=len(data), group=_BINS)
    yield exact("atomics, shared memory and a scan", counts, np.bincount(data).cumsum())


BASIC = (
    for_dtype("map", maps, "float32"),
    Check("map views", views),
    for_dtype("reduce", reductions, "float32"),
    Check("reduce extremes", extremes),
    Check("rows", rows),
    Check("scan", scans),
    Check("sort", sorts),
    for_dtype("fft", transforms, "float32"),
    Check("scatter", scatters),
    Check("recurrence", recurrences),
    Check("random", random_bits),
    Check("kernel language", users_kernel),
)
FURTHER = (
    Check("sort positions", positions),
    Check("recurrence cell", cells),
    *(for_dtype("map", maps, dtype) for dtype in ("float16", "bfloat16", "float64")),
    *(for_dtype("reduce", reductions, dtype) for dtype in ("float16", "float64")),
    for_dtype("fft", transforms, "float64"),
)
