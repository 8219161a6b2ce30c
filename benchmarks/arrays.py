"""`pumice.array` beside torch.compile, CuPy and NumPy; what recording costs; automatic offload."""

import itertools
import math
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import numpy as np

import pumice
import pumice.array as xp
from benchmarks import workloads
from benchmarks.cells import attempt, checked, figure, milliseconds, relative_error, row
from benchmarks.timing import finished, median_seconds, timed
from pumice.runtime import discovery

TOLERANCE = 1e-5
RECORDED = ("x + y", "x * 2.0", "xp.sin(x)", "x.sum()", "x[1:]", "x.reshape(10, 10)", "x @ y")
OFFLOADED = {"2x + 1": lambda _, x: 2 * x + 1, "chain": workloads.chain}


class Library(NamedTuple):
    xp: ModuleType
    put: Callable
    """From the host."""
    get: Callable
    normal: Callable
    """Standard normal float32, in the shape of an array."""
    wait: Callable
    """Until an array has been computed."""
    prepare: Callable = lambda function: function


def ours_on(device):
    rng = xp.random.default_rng(0, device=device)
    put = partial(xp.asarray, device=device)
    return Library(xp, put, np.asarray, partial(_normal, rng), lambda x: finished(x.compute()))


def _normal(rng, like):
    return rng.standard_normal(like.shape, np.float32)


def _torch():
    import torch

    def put(x):
        return torch.from_numpy(x).cuda()

    def wait(_):
        torch.cuda.synchronize()

    wait(None)
    return Library(torch, put, lambda x: x.cpu().numpy(), torch.randn_like, wait, torch.compile)


def _cupy():
    import cupy

    normal, wait = partial(_normal, cupy.random.default_rng(0)), cupy.cuda.Device().synchronize
    return Library(cupy, cupy.asarray, cupy.asnumpy, normal, lambda _: wait())


NUMPY = Library(np, np.asarray, np.asarray, partial(_normal, np.random.default_rng(0)), id)


def _ready(library, make, data, expected, tolerance):
    """`make` gives the function that is timed, for a library. Returns what takes its seconds."""
    function, x = make(library), library.put(data)

    def once():
        seconds, result = timed(lambda: library.get(function(x)))
        checked(_real(result), _real(expected), tolerance)
        return seconds

    if library is NUMPY:
        return cache(once)
    once()
    return partial(median_seconds, lambda: library.wait(function(x)))


def _real(x):
    return x.view(x.real.dtype) if np.iscomplexobj(x) else x


def _contest(ours, peers, make, data, expected, tolerance=TOLERANCE):
    """A clock for each library."""
    case = make, data, expected, tolerance
    return [x and attempt(x.xp.__name__, _ready, x, *case, otherwise=None) for x in (ours, *peers)]


def _cells(ours, *peers):
    seconds = [ours(), *(attempt("a peer", x) if x else math.nan for x in peers)]
    return *map(milliseconds, seconds), *(figure(seconds[0] / x) for x in seconds[1:3])


def _whole(function):
    return lambda library: library.prepare(partial(function, library.xp))


def _python_loop(library):
    """torch.compile gets 16 steps at a time, and fuses them."""

    def some(prices):
        for _ in range(16):
            prices = workloads.price_step(library.xp, prices, library.normal(prices))
        return prices

    def simulate(prices):
        for _ in range(workloads.STEPS // 16):
            prices = steps(prices)
        return workloads.payoff(library.xp, prices)

    steps = library.prepare(some)
    return simulate


def _pumice_loop(library):
    def step(_, prices):
        return workloads.price_step(xp, prices, library.normal(prices))

    return lambda prices: workloads.payoff(xp, pumice.loop(workloads.STEPS, step, prices))


def _sort(library):
    is_torch = library.xp.__name__ == "torch"
    return (lambda x: x.sort().values) if is_torch else library.xp.sort


def workloads_of(ours, peers, scale):
    """Each one's title and its clocks."""
    rng, count = np.random.default_rng(0), round(1e8 * scale)
    contest, side = partial(_contest, ours, peers), math.sqrt(scale)
    x = rng.random((64, round(2160 * side), round(3840 * side)), np.float32)
    expected = np.mean([workloads.image(np, one[None].astype(float)) for one in x])
    yield f"image, {'x'.join(map(str, x.shape))}", contest(_whole(workloads.image), x, expected)

    x = np.linspace(0, 4 * np.pi, count, dtype=np.float32)
    expected = workloads.chain(np, x.astype(float))
    yield f"chain, {count:,}", contest(_whole(workloads.chain), x, expected)

    x = np.full(round(5e6 * scale), workloads.STRIKE, np.float32)
    case = x, workloads.black_scholes(), 6 / math.sqrt(x.size)  # four standard errors
    plain, looped = contest(_python_loop, *case), _contest(ours, (), _pumice_loop, *case)
    yield f"Monte Carlo, {x.size:,} paths, `pumice.loop`", looped + plain[1:]
    yield f"Monte Carlo, {x.size:,} paths, Python loop", plain

    x = rng.random(count, np.float32) - np.float32(0.5)
    yield f"sort, {count:,}", contest(_sort, x, np.sort(x), 0)
    case = x, np.cumsum(x, dtype=float), 1e-3  # NumPy's own is that far off
    yield f"cumulative sum, {count:,}", contest(lambda x: lambda y: x.xp.cumsum(y, 0), *case)
    z = rng.standard_normal((max(1, round(32768 * scale)), 2048), np.float32).view(np.complex64)
    expected = np.fft.fft(z.astype(complex))
    yield f"FFT, {len(z):,} of length 1,024", contest(lambda x: x.xp.fft.fft, z, expected)


def _updates(size):
    """Each one's title, its function of an array and a call's number, its data and its result."""
    count = round(1e7 * (size / 4096) ** 2)
    for title, update, shape in (
        (f"100 steps of a five-point stencil, {size}²", workloads.stencil, (size, size)),
        (
            f"`a[i] = a[i] + 0.5 * a[i - 1]`, 500 rows of {2 * size}²",
            workloads.rows,
            [2 * size] * 2,
        ),
        (f"`x[i] = 2`, {count:,}", workloads.assignment, count),
    ):
        data = np.random.default_rng(0).standard_normal(shape, np.float32)
        yield title, update, data, update(data.copy(), 1)


def _in_place(ours, peers, update, data, expected):
    def seconds(library):
        x, calls = library.put(data.copy()), itertools.count()
        median = median_seconds(lambda: library.wait(update(x, next(calls))))
        # Last, since the first calls run other kernels than those that were timed.
        checked(library.get(update(library.put(data.copy()), 1)), expected, TOLERANCE)
        return median

    return _cells(*(x and partial(seconds, x) for x in (ours, *peers)))


def _accuracy(device, scale):
    rng, count = np.random.default_rng(0), round(1e9 * scale)
    uniform = rng.random(count, np.float32)
    cases = {
        f"sum of {count:,} uniform numbers": ("sum", uniform),
        f"sum of {count:,} tenths": ("sum", np.full(count, 0.1, np.float32)),
        f"variance of {count // 10:,} numbers near 10,000": ("var", uniform[: count // 10] + 1e4),
    }

    def cells(name, x):
        exact = getattr(x, name)(dtype=float)
        errors = (
            relative_error(getattr(y, name)(), exact) for y in (xp.asarray(x, device=device), x)
        )
        return [f"{error:.0e}" for error in errors]

    return (row(title, cells, *case) for title, case in cases.items())


def _recording(device):
    names = {"xp": xp, "x": xp.ones(100, device=device), "y": xp.ones(100, device=device)}
    for code in RECORDED:
        seconds = min(timeit.repeat(code, globals=names, number=1000, repeat=9)) / 1000
        yield f"`{code}`", figure(seconds * 1e6, 1)


def _offload(device, name, count):
    function = partial(OFFLOADED[name], xp)
    x = np.linspace(0, 4 * np.pi, count, dtype=np.float32)

    def call(where):
        return np.asarray(function(xp.asarray(x, device=where)))

    sample = slice(None, None, 1 + count // 997)
    checked(call("auto")[sample], OFFLOADED[name](np, x[sample].astype(float)), TOLERANCE)
    call(device)
    times = [median_seconds(partial(call, where), warmups=0) for where in ("cpu", device, "auto")]
    chosen = pumice.explain(function(xp.asarray(x))).device
    return *map(milliseconds, times), chosen, figure(times[2] / min(times[:2]))


def run(options):
    device, scale = discovery.resolve(options.device).id, (options.size / 4096) ** 2
    peers = [attempt("a peer", peer, otherwise=None) for peer in (_torch, _cupy)]
    with ThreadPoolExecutor(1) as pool:
        errors = pool.submit(lambda: list(_accuracy(device, scale)))
        contests = list(workloads_of(ours_on(device), [*peers, NUMPY], scale))
        updates = list(_updates(options.size))
    yield
    yield "float32 work", "Pumice", "torch.compile", "CuPy", "NumPy", "/ torch.compile", "/ CuPy"
    yield from (row(title, _cells, *clocks) for title, clocks in contests)
    yield None
    yield "float32, in place", "Pumice", "PyTorch eager", "CuPy", "/ PyTorch eager", "/ CuPy"
    yield from (row(title, _in_place, ours_on(device), peers, *case) for title, *case in updates)
    yield None
    yield "relative error in float32", "Pumice", "NumPy"
    yield from errors.result()
    yield None
    yield "recording", "µs"
    yield from _recording(device)
    yield None
    yield "host to host", "cpu", "GPU", "auto", "auto chose", "auto / the better"
    gpu = best.id if (best := discovery.best_gpu()) else device
    for name in OFFLOADED:
        for count in (10**power for power in range(1, 9) if 10**power <= 1e8 * scale):
            yield row(f"{name}, {count:,}", _offload, gpu, name, count)
