"""Seeded reductions over random shapes, axes and layouts, the slowest first.

A share is of the bandwidth at which the device copies. It counts one read of the input, and one
write of the result.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from benchmarks import sessions
from benchmarks.cells import FAILED, attempt, checked, figure, milliseconds
from benchmarks.timing import Stopwatch, finished
from pumice.execution.executor.profiling import measure_ceilings

CASES, TOLERANCE = 40, 1e-4
SIDES = 2, 3, 4, 7, 16, 33, 64, 100, 256, 1000
_CENTERED = "m = ReduceMean(t, axes) c = Sub(t, m)"
OPERATIONS = {
    "sum": ("y = ReduceSum(t, axes)", lambda x, axes: x.sum(axes, float)),
    "max": ("y = ReduceMax(t, axes)", lambda x, axes: x.max(axes)),
    "variance": (
        f"{_CENTERED} s = Mul(c, c) y = ReduceMean(s, axes)",
        lambda x, axes: x.var(axes, float),
    ),
    "centre": (
        f"{_CENTERED} y = Identity(c)",
        lambda x, axes: x - x.mean(axes, float, keepdims=True),
    ),
}


class Case(NamedTuple):
    operation: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """How the input is transposed first."""
    axes: tuple[int, ...]
    is_symbolic: bool

    def __str__(self):
        order = "" if self.order == tuple(sorted(self.order)) else f", transposed {self.order}"
        sizes = "open" if self.is_symbolic else "fixed"
        return f"{self.operation} of {sizes} {list(self.shape)}{order}, over {list(self.axes)}"

    def model(self):
        sizes = "abcd"[: len(self.shape)] if self.is_symbolic else map(str, self.shape)
        nodes = f"t = Transpose<perm = {list(self.order)}>(x) {OPERATIONS[self.operation][0]}"
        text = f"(float[{','.join(sizes)}] x) => (float[] y) {{ {nodes} }}"
        return sessions.parsed(text, axes=np.array(self.axes))

    def operand(self, noise):
        return noise[: math.prod(self.shape)].reshape(self.shape)

    def expect(self, noise):
        """The result's size, some places in it, and what NumPy puts there."""
        x = self.operand(noise).transpose(self.order)
        result = OPERATIONS[self.operation][1](x, self.axes)
        places = np.random.default_rng(0).integers(0, result.size, 999)
        return result.size, places, np.asarray(result).flat[places]


def _case(seed, count):
    rng = random.Random(seed)
    rank, sides = rng.randint(2, 4), [count]
    while 2 * math.prod(sides) > count:
        sides = rng.choices(SIDES, k=rank - 1)
    sides.insert(rng.randrange(rank), count // math.prod(sides))
    order = rng.sample(range(rank), rank) if rng.random() < 0.3 else range(rank)
    axes = sorted(rng.sample(range(rank), rng.randint(1, rank - 1)))
    operation = rng.choice(list(OPERATIONS))
    return Case(operation, tuple(sides), tuple(order), tuple(axes), rng.random() < 0.5)


def _measure(device, case, noise, results, places, expected):
    """The seconds of its kernels, the bytes that they must move, and the one that names it."""
    feed = {"x": sessions.resident(device, case.operand(noise))}
    watch = Stopwatch(sessions.opened(device))
    with sessions.session_on(watch, case.model()) as session:
        (result,) = finished(session.run_on_device(None, feed))
        checked(result.numpy().flat[places], expected, TOLERANCE)
        kernels = [x.program.kernel.name for level in watch.levels for x in level]
        return watch.seconds(budget=0.03), 4 * (math.prod(case.shape) + results), " ".join(kernels)


def run(options):
    noise = np.random.default_rng(0).random(2 * options.size**2, np.float32)
    cases = [_case(seed, noise.size) for seed in range(CASES)]
    expected = [case.expect(noise) for case in cases]
    yield
    bandwidth, rows, worst = measure_ceilings(sessions.opened(options.device)).bandwidth, [], {}
    for case, sample in zip(cases, expected, strict=True):
        found = attempt(case, _measure, options.device, case, noise, *sample, otherwise=None)
        if found is None:
            rows.append((0, case, FAILED))
            continue
        seconds, moved, kernels = found
        share = moved / bandwidth / seconds
        rows.append((share, case, milliseconds(seconds), figure(share), kernels))
        worst[kernels] = min(share, worst.get(kernels, math.inf))
    title = f"of {figure(bandwidth / 1e12)} TB/s"
    yield f"{noise.nbytes / 2**20:.3g} MiB of float32", "Pumice's kernels", title, "kernels"
    yield from (cells for _, *cells in sorted(rows, key=lambda cells: cells[0]))
    yield None
    yield "kernels", f"the worst share {title}"
    yield from ((kernels, figure(worst[kernels])) for kernels in sorted(worst, key=worst.get))
