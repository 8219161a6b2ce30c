"""The kernel language, case by case. Each is written once, for every back end and its dtypes.

A case takes a dtype and `run(kernel, *arguments, **launch)`. That launches on copies, and gives the
arrays among the arguments as they are afterwards.
"""

import math

import numpy as np
from numpy.testing import assert_array_equal

import pumice
from pumice import lang as pl
from pumice.core import dtypes
from tests.support.running import assert_close

FLOATS, INTEGERS, ALL = dtypes.FLOATS, dtypes.INTEGERS, dtypes.ALL
NUMBERS = (*INTEGERS, *FLOATS)
WORDS = tuple(dtype for dtype in NUMBERS if dtype.itemsize >= 4)
CASES = {}


def case(title, held=(dtypes.INT32,)):
    def register(function):
        CASES[function.__name__] = title, function, held
        return function

    return register


def table():
    """For the docs."""
    names = {ALL: "all", NUMBERS: "all but bool", INTEGERS: "integers", FLOATS: "floats"}
    rows = (
        f"| {x} | {names.get(held) or ', '.join(map(str, held))} |" for x, _, held in CASES.values()
    )
    return "\n".join(["| feature | dtypes |", "| --- | --- |", *rows])


def numbers(shape, dtype, seed=0):
    """Floats are eighths, so that short sums are exact. Integers span their range."""
    rng = np.random.default_rng(seed)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (
        rng.integers(-8, 9, shape) / 8 if dtype.kind != "b" else rng.random(shape) < 0.5
    ).astype(dtype)


@pumice.kernel
def gather(x: pl.Tensor, scale: pl.Tensor, out: pl.Output, kept: pl.Output):
    j, i, k = pl.global_id(0), pl.global_id(1), pl.global_id(2)
    if k < len(out) and i < out.shape[1] and j < out.shape[2]:
        out[k, i, j] = x[k][j, i] if scale[()] else x.flat[0]
        if (i + j) % 2:
            kept.flat[k * kept.strides[0] + i * kept.strides[1] + j] = out[k, i, j]


@case(
    "tensors of any rank, parts of them and `flat`; outputs that are read, or partly written", ALL
)
def tensors(run, dtype):
    x, old = numbers((3, 21, 5), dtype), numbers((3, 5, 21), dtype, 1)
    *_, out, kept = run(gather, x, np.array(True), old, old, threads=(21, 5, 3))
    assert_array_equal(out, x.swapaxes(1, 2))
    assert_array_equal(kept, np.where(np.add(*np.ogrid[:5, :21]) % 2, out, old))


@pumice.kernel
def operators(x: pl.Tensor, y: pl.Tensor, out: pl.Output, tests: pl.Output):
    i = pl.global_id(0)
    a, b = x[i], y[i]
    for row, value in enumerate([a + b, a - b, a * b, a // b, a % b, -a, abs(a), min(a, b), a**2]):
        out[row, i] = value
    for row, value in enumerate([a < b, a >= b, a == b, 0 < a <= b, not a or b > 1]):
        tests[row, i] = value


@case("arithmetic and comparisons, with Python's `//` and `%`", NUMBERS)
def arithmetic(run, dtype):
    a, b = numbers(128, dtype), numbers(128, dtype, 1)
    b[::3], b[:4] = b[::3] // 64, np.array([0, 1, -1, 3]).astype(dtype)
    *_, out, tests = run(
        operators, a, b, np.zeros((9, 128), dtype), np.zeros((5, 128), bool), threads=128
    )
    a, b = a.astype(dtypes.working(dtype)), b.astype(dtypes.working(dtype))
    with np.errstate(all="ignore"):
        expected = [a + b, a - b, a * b, a // b, a % b, -a, abs(a), np.minimum(a, b), a * a]
    assert_array_equal(out.astype(a.dtype), np.array(expected).astype(dtype).astype(a.dtype))
    assert_array_equal(tests, [a < b, a >= b, a == b, (a > 0) & (a <= b), (a == 0) | (b > 1)])


@pumice.kernel
def twiddle(x: pl.Tensor, out: pl.Output):
    i = pl.global_id(0)
    a = x[i]
    counts = pl.count_ones(a), pl.leading_zeros(a), pl.trailing_zeros(a)
    moved = a << i, a >> i, a << 3, pl.rotate_left(a, i), pl.rotate_left(a, 5), pl.reverse_bits(a)
    for row, value in enumerate((a & ~3 ^ (a | 5), ~a, *counts, *moved)):
        out[row, i] = value


@case("bit operations, shifts by any count, counting and rotating bits", INTEGERS)
def bits(run, dtype):
    a, width, i = numbers(128, dtype), 8 * dtype.itemsize, np.arange(128).astype(dtype)
    a[-9:] = np.arange(9)
    texts = [format(x % 2**width, f"0{width}b") for x in a.tolist()]

    def of_texts(function):
        return np.array([function(*pair) for pair in enumerate(texts)], np.uint64).astype(dtype)

    expected = [
        *(a & ~dtype.type(3) ^ (a | 5), ~a),
        of_texts(lambda _, x: x.count("1")),
        of_texts(lambda _, x: width - len(x.lstrip("0"))),
        of_texts(lambda _, x: width - len(x.rstrip("0"))),
        *(a << i, a >> i, a << 3),
        of_texts(lambda n, x: int(x[n % width :] + x[: n % width], 2)),
        of_texts(lambda _, x: int(x[5:] + x[:5], 2)),
        of_texts(lambda _, x: int(x[::-1], 2)),
    ]
    assert_array_equal(run(twiddle, a, np.zeros((11, 128), dtype), threads=128)[-1], expected)


@pumice.kernel
def convert(x: pl.Tensor, floats: pl.Output, raw: pl.Output, back: pl.Output):
    i = pl.global_id(0)
    floats[i] = pl.cast(x[i] * 1.001, pl.float16) + int(x[i] / 2)
    raw[i] = pl.bitcast(x[i], raw.dtype, x.dtype)
    back[i] = pl.bitcast(raw[i], x.dtype)


@case("casts, and reading the same bits as another type", NUMBERS)
def casts(run, dtype):
    x, unsigned = (np.arange(128) - 40 * (dtype.kind != "u")).astype(dtype), f"u{dtype.itemsize}"
    outputs = np.zeros(128, np.float32), np.zeros(128, unsigned), np.zeros_like(x)
    _, floats, raw, back = run(convert, x, *outputs, threads=128)
    wide = x.astype(np.float64)
    assert_array_equal(floats, (wide * 1.001).astype(np.float16) + np.trunc(wide / 2))
    assert_array_equal(raw, x.view(unsigned))
    assert_array_equal(back, x)


@pumice.kernel
def elementary(x: pl.Tensor, scale: float, out: pl.Output):
    i = pl.global_id(0)
    a = x[i] * scale
    out[0, i], out[1, i] = math.exp(a) * pl.sin(a), pl.log1p(a * a) + pl.erf(a)
    out[2, i] = pl.atan2(a, 0.5) + pl.rsqrt(a * a + 1) + pl.floor(a * 8) + abs(a) ** 0.3
    out[3, i] = pl.isinf(1 / a) + 2 * pl.isnan(pl.sqrt(a))


@case("the maths library, and Python's `math`", FLOATS)
def maths(run, dtype):
    x = numbers(128, dtype)
    a = x.astype(np.float64) * 1.5
    expected = [
        np.exp(a) * np.sin(a),
        np.log1p(a * a) + [math.erf(one) for one in a],
        np.arctan2(a, 0.5) + (a * a + 1) ** -0.5 + np.floor(a * 8) + abs(a) ** 0.3,
        (a == 0) + 2 * (a < 0),
    ]
    assert_close(run(elementary, x, 1.5, np.zeros((4, 128), dtype), threads=128)[-1], expected)


@pumice.kernel(relaxed=True, checked=False)
def hasty(x: pl.Tensor, out: pl.Output):
    i = pl.global_id(0)
    out[i] = pl.exp(x[i]) / pl.sqrt(x[i] + 2) + pl.log(x[i] + 3)


@case("relaxed arithmetic, and no checks", (dtypes.FLOAT32,))
def relaxed(run, dtype):
    a = (x := numbers(128, dtype)).astype(np.float64)
    assert_close(run(hasty, x, x, threads=128)[-1], np.exp(a) / np.sqrt(a + 2) + np.log(a + 3))


def smallest_factor(n):
    if n < 2:
        return 0, False
    divisor = 2
    while True:
        for _ in range(2):
            if divisor * divisor > n:
                return n, True
            if n % divisor == 0:
                return divisor, False
            divisor += 1


def wander(n, factor):
    """It runs in Python too."""
    total = 0
    for step in range(n % 11, -1, -2):
        if step == 4:
            continue
        for k in [1, 2, 3]:
            if (step + k) % 5 == 0:
                break
            if k == 2:
                continue
            total += step * k
        if total > 40:
            break
    if n % 2:
        label = 0.5
    elif n % 4:
        return -total
    else:
        label = 2

    def twice(x):
        return 2 * x

    divisor, is_prime = factor(n)
    return twice(total + label) + (1000 if is_prime else divisor)


@pumice.kernel
def roam(out: pl.Output, limit: int, walk: pl.Const, factor: pl.Const):
    i = pl.global_id(0)
    if i >= limit:
        return
    out[i] = walk(i - 3, factor)


_WALK, _FACTOR = pl.function(wander), pl.function(smallest_factor)


@case(
    "`if`, `for`, `while`, `break`, `continue` and early `return`, in helpers too",
    (dtypes.FLOAT32,),
)
def control(run, dtype):
    (out,) = run(roam, np.full(300, -1, dtype), 290, _WALK, _FACTOR, threads=300)
    assert_array_equal(out, [*(wander(i - 3, smallest_factor) for i in range(290)), *[-1] * 10])


@pumice.kernel
def reverse(x: pl.Tensor, out: pl.Output, each: pl.Const = 3):
    board, own = pl.shared((each, pl.group_size()), x.dtype), pl.local(each, x.dtype)
    for k in pl.unroll(each):
        board[k, pl.local_id(0)] = x[pl.group_id(0), k, pl.local_id(0)]
    pl.barrier()
    for k in range(each):
        own[each - 1 - k] = board[k, pl.group_size() - 1 - pl.local_index()]
    for k in range(each):
        out[pl.group_count(0) - 1 - pl.group_id(0), k, pl.local_id(0)] = own[k]


@case("shared and local arrays, barriers, constants and unrolling", ALL)
def memories(run, dtype):
    x = numbers((11, 3, 50), dtype)
    assert_array_equal(run(reverse, x, x, groups=11, group=50)[-1], np.flip(x))


@pumice.kernel
def by_vectors(x: pl.Tensor, out: pl.Output, width: pl.Const):
    i = pl.global_id(0)
    if i < out.size // width:
        lanes = x.load_vector(i, width)
        best = pl.select(lanes > out.load_vector(i, width), lanes, pl.Vector(lanes[::-1]))
        out.store_vector(i, best)


@case("vectors", ALL)
def vectors(run, dtype):
    width = {1: 8, 2: 2}.get(dtype.itemsize, 4)
    x, old = (numbers((37, width), dtype, seed) for seed in (0, 1))
    out = run(by_vectors, x, old, width, threads=37)[-1]
    assert_array_equal(out, np.where(x > old, x, x[:, ::-1]))


@pumice.kernel
def together(x: pl.Tensor, out: pl.Output, about: pl.Output):
    i, size = pl.global_id(0), pl.subgroup_size()
    a = x[i]
    moved = pl.shuffle(a, pl.lane_id() + 1), pl.shuffle_xor(a, 1)
    for row, value in enumerate((*moved, pl.subgroup_reduce(a, "max"), pl.subgroup_scan(a))):
        out[row, i] = value
    about[0, i], about[1, i] = size, pl.subgroup_id() * size + pl.lane_id()
    about[2, i] = pl.count_ones(pl.ballot(a > 0) >> pl.lane_id())


@case("subgroup shuffles, reductions, scans and ballots", ALL)
def subgroups(run, dtype):
    x = numbers(256, dtype)
    _, out, about = run(
        together, x, np.zeros((4, 256), dtype), np.zeros((3, 256), np.int32), threads=256
    )
    rows = x.astype(dtypes.working(dtype)).reshape(-1, about[0, 0])
    most = np.broadcast_to(rows.max(1, keepdims=True), rows.shape)
    expected = np.roll(rows, -1, 1), rows.reshape(-1, 2)[:, ::-1], most, rows.cumsum(1, rows.dtype)
    assert_array_equal(out, [part.astype(dtype).ravel() for part in expected])
    assert_array_equal(
        about[1:], [np.arange(256) % 128, (rows > 0)[:, ::-1].cumsum(1)[:, ::-1].ravel()]
    )


@pumice.kernel
def as_a_group(x: pl.Tensor, out: pl.Output):
    for row in range(x.shape[0]):
        a = x[row, pl.local_index()]
        out[0, row, pl.local_index()] = pl.group_reduce(a, "min")
        out[1, row, pl.local_index()] = pl.group_scan(a, "max")


@case("reductions and scans over a group", ALL)
def groups(run, dtype):
    x = numbers((3, 64 if dtype.kind in "fi" else 48), dtype)
    out = run(as_a_group, x, np.zeros((2, *x.shape), dtype), groups=1, group=x.shape[1])[-1]
    assert_array_equal(out[0], np.broadcast_to(x.min(1, keepdims=True), x.shape))
    assert_array_equal(out[1], np.maximum.accumulate(x, 1))


@pumice.kernel
def contend(x: pl.Tensor, out: pl.Output, seen: pl.Output):
    i, own = pl.global_id(0), pl.shared(1, x.dtype)
    if pl.local_id(0) == 0:
        own[0] = 0
    pl.barrier()
    pl.atomic_add(own, 0, x[i])
    pl.barrier()
    if pl.local_id(0) == 0:
        pl.atomic_add(out, 0, own[0])
    pl.atomic_min(out, 1, x[i])
    pl.atomic_max(out, 2, x[i])
    seen[0, i], seen[1, i] = pl.atomic_add(out, 3, 1), pl.atomic_exchange(out, 4, i + 1)
    seen[2, i] = pl.atomic_compare_exchange(out, 5, 0, i + 1)
    if x.dtype.kind != "f":
        pl.atomic_xor(out, 6, x[i])
        pl.atomic_or(out, 7, x[i] & 0x55)
        pl.atomic_and(out, 1, ~pl.cast(0, x.dtype))


@case("atomics on outputs and shared arrays", WORDS)
def atomics(run, dtype):
    x, start = numbers(256, dtype), np.zeros(8, dtype)
    _, out, seen = run(contend, x, start, np.zeros((3, 256), dtype), threads=256, group=64)
    assert_array_equal(
        out[:4], np.array([x.sum(dtype=dtype), min(x.min(), 0), x.max(), 256], dtype)
    )
    assert sorted(seen[0]) == [*range(256)] and sorted([*seen[1], out[4]]) == [*range(257)]
    assert_array_equal(seen[2], np.where(np.arange(1, 257) == out[5], 0, out[5]))
    if dtype.kind != "f":
        assert_array_equal(out[6:], [np.bitwise_xor.reduce(x), np.bitwise_or.reduce(x & 0x55)])


@pumice.kernel
def tiled(a: pl.Tensor, b: pl.Tensor, bias: pl.Tensor, out: pl.Output):
    batch, row, column = pl.group_id(2), pl.group_id(1) * 64, pl.group_id(0) * 32
    for i, j, total in pl.tile_product(a[batch], b, row, column, (64, 32)):
        out[batch, i, j] = total + bias[j]


@case("the tile product", (dtypes.INT32, *FLOATS))
def products(run, dtype):
    a, b, bias = (numbers(shape, dtype) for shape in ((2, 70, 37), (37, 45), 45))
    out = run(tiled, a, b, bias, np.zeros((2, 70, 45), dtype), groups=(2, 2, 2), group=64)[-1]
    wide = dtypes.working(dtype)
    assert_array_equal(out, (a.astype(wide) @ b.astype(wide) + bias.astype(wide)).astype(dtype))
