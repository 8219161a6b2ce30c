"""Many calls from many threads, many sessions, and a huge tensor: right, and in flat memory."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import psutil

import pumice
import pumice.array as xp
from benchmarks.cells import checked, figure, row
from benchmarks.timing import timed

THREADS, WIDTH, TOLERANCE = 8, 64, 1e-4
WEIGHTS = np.random.default_rng(0).standard_normal((2, WIDTH, WIDTH), np.float32) / 8
NOISE = np.random.default_rng(1).standard_normal((4000, WIDTH), np.float32)
ODDS = np.exp(NOISE.astype(float) @ WEIGHTS[0])


def _model():
    text = f"""<ir_version: 10, opset_import: ["" : 21]>
    g (float[batch,length,{WIDTH}] x) => (float[batch,length,{WIDTH}] y) {{
        a = MatMul(x, w0)  b = Softmax<axis=1>(a)  c = MatMul(b, w1)  y = Add(c, x)
    }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, WEIGHTS, ("w0", "w1")))
    return model.SerializeToString()


def _call(session, seed):
    batch, length, start = np.random.default_rng(seed).integers((1, 1, 0), (9, 200, 2000))
    rows = slice(start, start + batch * length)
    x, odds = (table[rows].reshape(batch, length, WIDTH) for table in (NOISE, ODDS))
    expected = odds @ (WEIGHTS[1] / odds.sum(1)[..., None]) + x
    checked(session.run(None, {"x": x})[0], expected, TOLERANCE)


def _mebibytes():
    gc.collect()
    return np.array([psutil.Process().memory_info().rss, pumice.stats()["device_bytes"]]) / 2**20


def _growth(action, count):
    """`action` takes a range of seeds. The first quarter is the warm-up."""
    marks = []
    for part in np.array_split(np.arange(count), 4):
        action(part)
        marks.append(_mebibytes())
    return [" → ".join(figure(x, 1) for x in series) for series in zip(*marks, strict=True)]


def _calls(device, count):
    with pumice.InferenceSession(_model(), device=device) as session:

        def some(seeds):
            for seed in seeds:
                _call(session, seed)

        with ThreadPoolExecutor(THREADS) as pool:
            return _growth(lambda x: list(pool.map(some, np.array_split(x, THREADS))), count)


def _sessions(device, count):
    def some(seeds):
        for seed in seeds:
            with pumice.InferenceSession(_model(), device=device) as session:
                _call(session, seed)

    return _growth(some, count)


def _large(device, rows):
    """Element (i, j) is i mod 7 plus j mod 5, so the results need no copy on the host."""
    columns = 1 << 15
    down, across = (np.arange(n, dtype=np.float32) % m for n, m in ((rows, 7), (columns, 5)))

    def work():
        x = (xp.asarray(down[:, None], device=device) + across).compute()
        y = (x * 2 + 1).compute()
        return np.asarray(xp.sum(y, axis=1)), np.asarray(x @ across)

    seconds, (sums, products) = timed(work)
    down, across = down.astype(float), across.astype(float)
    checked(sums, 2 * (down * columns + across.sum()) + columns, 1e-6)
    checked(products, down * across.sum() + across @ across, 1e-5)
    return [figure(seconds)]


def run(options):
    scale = (options.size / 4096) ** 2
    calls, sessions, rows = (max(round(n * scale), 32) for n in (100_000, 1000, 6 << 13))
    yield
    yield "MiB after each quarter", "host", "device"
    yield row(f"{calls:,} calls of random shapes, {THREADS} threads", _calls, options.device, calls)
    yield row(f"{sessions:,} sessions opened and closed", _sessions, options.device, sessions)
    yield None
    yield "map, reduce and matvec", "seconds, with compiling"
    yield row(f"a tensor of {rows / 2**13:.2f} GiB", _large, options.device, rows)
