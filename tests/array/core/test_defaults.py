"""`set_default_float`: float32 gives NumPy's results with no float64, and rounds no float64."""

import asyncio
import contextvars
import inspect
import math
import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import audio, image, nn
from pumice.array.core.recording import forget_programs
from pumice.array.lazy.programs import Structure
from pumice.graph.loops import Repeat
from pumice.graph.rewrite import nodes
from pumice.ops.complex.tensor import to_parts
from tests.support.arrays import assert_same, sample
from tests.support.sweeps import covering

NARROWER = {"float64": "float32", "complex128": "complex64"}
SQUARE = np.array([[7, 2, 1], [2, 9, 3], [1, 3, 5]])
TENTHS = [0.1, 0.7, 2.3]
GRID = [TENTHS, [1.1, 0.37, 0.9], [0.6, 1.9, 0.2]]
WIDE = np.array(GRID) @ np.array(GRID).T


@pytest.fixture(autouse=True)
def restored():
    yield
    xp.set_default_float(xp.float64)


@pytest.fixture
def built(monkeypatch):
    """The names of the dtypes in all graphs that are built for a run."""
    found, build = set(), Structure.build

    def note(values):
        for value in nodes(values):
            found.add(value.dtype.name)
            if isinstance(value.primitive, Repeat):
                note(value.primitive.results)

    def spy(*arguments):
        note(to_parts(results := build(*arguments)))
        return results

    forget_programs()
    monkeypatch.setattr(Structure, "build", spy)
    return found


def listed(result):
    return [*result] if isinstance(result, tuple | list) else [result]


def on_host(result):
    return [np.asarray(x) for x in listed(result) if isinstance(x, xp.Array | bool)]


def narrow(x):
    return (x := np.asarray(x)).astype(NARROWER.get(x.dtype.name, x.dtype))


def functions_of(*operands):
    """Each public function that needs just these arguments, under one of its names."""
    found = {}
    for namespace in (xp, xp.linalg, xp.fft):
        for name in namespace.__all__:
            if inspect.isfunction(function := getattr(namespace, name)):
                parameters = inspect.signature(function).parameters.values()
                if tuple(x.name for x in parameters if x.default is x.empty) in operands:
                    found[function] = f"{namespace.__name__}.{name}".removeprefix("pumice.array.")
    return [pytest.param(function, id=name) for function, name in found.items()]


UNARY = functions_of(("x",), ("a",), ("A",), ("m",), ("y",), ("p",), ("obj",), ("f", "spacings"))
BINARY = functions_of(("x1", "x2"), ("a", "b"), ("a", "v"), ("p", "x"), ("x", "values"))
BINARY = [x for x in BINARY if x.id != "nextafter"]  # its step depends on the dtype


def check_as_under_float64(call, built):
    """False if the call is refused anyway. Other tests hold the float64 results to NumPy's."""
    try:
        expected = on_host(call())
    except (pumice.Error, TypeError):
        return False
    forget_programs()
    built.clear()
    with xp.set_default_float(xp.float32):
        result = call()
    found = on_host(result)  # work that runs after the block must not notice
    assert not built & {*NARROWER}
    for ours, wide in zip(found, expected, strict=True):
        assert ours.dtype == (np.float32 if wide.dtype == np.float16 else narrow(wide).dtype)
        tolerance = 2e-3 if wide.dtype == np.float16 else 2e-5
        np.testing.assert_allclose(ours, wide, rtol=tolerance, atol=2e-5)
    return True


@pytest.mark.parametrize("function", UNARY)
def test_a_function_of_integers(function, built):
    operands = [SQUARE, SQUARE[0].astype("int32"), SQUARE.astype("uint8"), SQUARE > 4]
    checked = [check_as_under_float64(lambda x=x: function(x), built) for x in operands]
    if not any(checked):
        pytest.skip("it takes no integers")


@pytest.mark.parametrize("function", BINARY)
def test_a_function_of_integers_and_another_operand(function, built):
    others = [SQUARE.T + 1, np.float32(GRID), GRID, 1.5, np.sqrt(2), 1 + 2j]
    pairs = [(SQUARE, other) for other in others]
    pairs += [(SQUARE[0].astype("int32"), np.float32(TENTHS)), (np.float32(TENTHS), np.sqrt(2))]
    checked = [check_as_under_float64(lambda pair=x: function(*pair), built) for x in pairs]
    if not any(checked):
        pytest.skip("it takes none of these shapes")


def check_is_not_rounded(call):
    try:
        expected = on_host(call())
    except (pumice.Error, TypeError):
        return False
    with xp.set_default_float(xp.float32):
        for ours, wide in zip(on_host(call()), expected, strict=True):
            np.testing.assert_array_equal(ours, wide, strict=True)
    return True


@pytest.mark.parametrize("function", UNARY)
def test_float64_is_not_rounded(function):
    checked = [check_is_not_rounded(lambda x=x: function(x)) for x in (WIDE, WIDE[0])]
    if not any(checked):
        pytest.skip("it takes no floats")


@pytest.mark.parametrize("function", BINARY)
def test_nothing_is_rounded_beside_float64(function):
    x = WIDE
    calls = [(x, GRID), (GRID, x), (np.array(TENTHS), TENTHS), (TENTHS, x[0])]
    calls += [(x, np.sqrt(2)), (x, 0.1), (x, SQUARE)]
    checked = [check_is_not_rounded(lambda given=given: function(*given)) for given in calls]
    if not any(checked):
        pytest.skip("it takes none of these operands")


def holed(np, x):
    return np.where(x == 3, math.nan, x)


CASES = {
    "zeros": lambda np, x: (np.zeros(3), np.ones(3), np.eye(3), np.identity(2), np.empty(3)[:0]),
    "full": lambda np, x: (np.full(3, 0.1), np.full(2, 1j), np.full(2, math.pi)),
    "lists": lambda np, x: (np.array([0.1, 2]), np.asarray([[1j]]), np.asarray([x[0, 0], 0.1])),
    "arange": lambda np, x: (np.arange(0.1, 2, 0.3), np.arange(3.0)),
    "linspace": lambda np, x: (np.linspace(0.1, 2, 7), np.linspace(x[0], TENTHS, 4)),
    "windows": lambda np, x: (np.hanning(9), np.hamming(8), np.blackman(7), np.kaiser(8, 5.1)),
    "frequencies": lambda np, x: (np.fft.fftfreq(7, 0.1), np.fft.rfftfreq(8, math.sqrt(2))),
    "float": lambda np, x: (x.astype(float), np.zeros(2, complex), np.zeros_like(x, float)),
    "float in a fold": lambda np, x: (x.sum(dtype=float), x.mean(0, float), x.cumsum(0, float)),
    "where": lambda np, x: (np.where(x > 2, x, 0.1), np.where(x > 2, TENTHS, 0.3)),
    "select": lambda np, x: np.select([x > 5, x > 1], [x, TENTHS], 0.1),
    "clip": lambda np, x: np.clip(x, TENTHS, 4.1),
    "joins": lambda np, x: (np.concat([x, GRID]), np.stack([x, GRID]), np.vstack([TENTHS, x])),
    "more joins": lambda np, x: (np.hstack([x, GRID]), np.dstack([x, GRID])),
    "columns": lambda np, x: np.column_stack([x, TENTHS]),
    "diff": lambda np, x: np.diff(x, prepend=0.1),
    "einsum": lambda np, x: np.einsum("ad,d", x, TENTHS),
    "multi_dot": lambda np, x: np.linalg.multi_dot([x, GRID, TENTHS]),
    "matrix_power": lambda np, x: np.linalg.matrix_power(x, -2),
    "average": lambda np, x: np.average(x, 0, TENTHS),
    "cov": lambda np, x: (np.cov(x, GRID, aweights=TENTHS), np.corrcoef(x, GRID)),
    "quantile": lambda np, x: (np.quantile(x, 0.3), np.percentile(x, [10, 33.3], 1)),
    "nanquantile": lambda np, x: np.nanquantile(holed(np, x), [0.3, 0.9], 1),
    "interp": lambda np, x: np.interp(x, [0.1, 4.2, 8.3], TENTHS),
    "complex interp": lambda np, x: np.interp(x, [0.1, 4.2], [1j, 0.3], period=6.1),
    "gradient": lambda np, x: np.gradient(x, TENTHS, 0.1),
    "trapezoid": lambda np, x: np.trapezoid(x, TENTHS),
    "histogram": lambda np, x: (*np.histogram(x, 3, density=True), *np.histogram(x, TENTHS)),
    "digitize": lambda np, x: np.digitize(x, TENTHS),
    "bincount": lambda np, x: np.bincount([0, 2, 2], x[0]),
    "pad": lambda np, x: (np.pad(x, 2, "mean"), np.pad(x / 3, 2, "linear_ramp", end_values=0.1)),
    "round": lambda np, x: np.round(x * 5, -1),
    "operators": lambda np, x: (x / x.T, x * 0.1, 0.1**x, x / math.sqrt(2), x // 0.7),
}


@pytest.mark.parametrize("name", CASES)
@covering("name", "device")
def test_a_call_gives_numpys_result_in_float32(name, device, built):
    expected = [narrow(x) for x in listed(CASES[name](np, SQUARE))]
    xp.set_default_float(xp.float32)
    assert_same(listed(CASES[name](xp, xp.asarray(SQUARE, device=device))), expected, 1e-5)
    assert not built & {*NARROWER}


@pytest.mark.parametrize("name", [*CASES][7:])
def test_a_call_on_float64_is_not_rounded(name):
    def call():
        results = listed(CASES[name](xp, xp.asarray(SQUARE / 0.9)))
        without_x = {"float": [1], "where": [1]}.get(name, [])
        return [x for i, x in enumerate(results) if i not in without_x]

    assert check_is_not_rounded(call)


def test_an_explicit_float64_is_not_rounded():
    def call():
        x = xp.zeros(3, xp.float64)
        x[:] = TENTHS
        return (
            *(x, xp.asarray(TENTHS, "float64"), xp.astype(TENTHS, np.float64)),
            *(xp.full(2, 0.1, xp.float64), xp.arange(0.1, 2, 0.3, xp.float64)),
            xp.linspace(0.1, 0.7, 5, dtype=xp.float64),
            xp.fft.fftfreq(5, np.sqrt(2), dtype=xp.float64),
            *(xp.sum(TENTHS, dtype=xp.float64), xp.mean(TENTHS, dtype=xp.float64)),
            *(xp.cumsum(TENTHS, 0, "float64"), xp.nanmean(TENTHS, dtype=xp.float64)),
            *(xp.asarray([np.array(TENTHS), TENTHS]), xp.asarray(np.array(0.1), float)),
            *(np.add(x, TENTHS, dtype=float), np.multiply.outer(x, TENTHS), np.sqrt(2) * x),
            xp.random.default_rng(0).normal(x, TENTHS),
            *(xp.lfilter(TENTHS, [1, 0.1], x), np.divide(xp.arange(3), 3, out=x.copy())),
        )

    assert check_is_not_rounded(call)


def test_the_graphs_show_float64_when_it_is_there(built):
    np.asarray(xp.asarray(SQUARE) > 2.5)
    assert "float64" in built


def test_numpys_scalars_on_the_left(built):
    xp.set_default_float(xp.float32)
    x, root = xp.asarray(TENTHS), np.sqrt(2)
    expected = [narrow(root * np.array(TENTHS)), root < np.array(TENTHS)]
    assert_same([root * x, root < x], expected)
    assert not built & {*NARROWER}


def test_random_numbers_and_filters(built):
    def draws(**dtype):
        rng = xp.random.default_rng(0)
        names = ("random", "uniform", "standard_normal", "normal", "exponential")
        return [getattr(rng, name)(size=5, **dtype) for name in (*names, "standard_exponential")]

    expected = on_host(draws(dtype=xp.float32))
    xp.set_default_float(xp.float32)
    assert_same(draws(), expected)
    xp.set_default_float(xp.float64)
    assert check_as_under_float64(lambda: xp.lfilter(TENTHS, [1, 0.1], SQUARE), built)
    assert check_as_under_float64(lambda: xp.sosfilt([*TENTHS, 1, 0.1, 0.2], SQUARE), built)


COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def edges_of(dtype):
    limits = np.iinfo(dtype)
    near = [limits.min, limits.max, limits.max - 1, 0, 3, *range(2**24 - 1, 2**24 + 4)]
    return np.array(near + [-(2**24) - 1] * (limits.min < 0), dtype)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
@covering("dtype", "device")
def test_integers_compare_exactly_with_floats(dtype, device, built):
    whole = edges_of(dtype)
    floats = np.float32([*whole, 2.5, -0.5, 1e30, math.inf, -math.inf, math.nan])
    xp.set_default_float(xp.float32)
    x, y = xp.asarray(whole[:, None], device=device), xp.asarray(floats)
    exact_x, exact_y = whole[:, None].astype(object), floats.astype(object)
    for compare in COMPARISONS:
        with np.errstate(invalid="ignore"):
            assert_same(compare(x, y), compare(exact_x, exact_y))
            assert_same(compare(y, x), compare(exact_y, exact_x))
            for bound in (2.0**24 + 1, 3 + 1e-9, -0.5, 2.0**63, -math.inf, math.inf, math.nan):
                assert_same(compare(x, bound), compare(exact_x, bound))
                assert_same(compare(np.float64(bound), x), compare(bound, exact_x))
    assert not built & {*NARROWER}


def test_large_integers_keep_their_digits(device, built):
    whole, floats = np.arange(2**24 - 3, 2**24 + 8), np.float32([2**24, 2**24 + 4, math.nan])
    xp.set_default_float(xp.float32)
    x = xp.asarray(whole, device=device)
    assert_same(xp.isin(x, floats), np.isin(whole, floats))
    assert_same(xp.searchsorted(x, floats, "right"), np.searchsorted(whole, floats, "right"))
    assert_same(xp.searchsorted(floats, x), np.searchsorted(floats, whole))
    assert_same(xp.round(x * -5, -1), np.round(whole * -5, -1))
    assert_same(xp.round(x, -30), whole * 0)
    assert int(xp.histogram(x[:5], 2)[0].sum()) == 5
    assert_same(xp.linspace(0, 2**30 + 1, 7, dtype=int), np.linspace(0, 2**30 + 1, 7, dtype=int))
    assert not built & {*NARROWER}


def test_small_steps_from_a_large_start():
    xp.set_default_float(xp.float32)
    assert_same(xp.arange(1000, 1001, 0.001), narrow(np.arange(1000, 1001, 0.001)), 2e-7)


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "inverted_cdf"])
@pytest.mark.parametrize("wrap", [lambda f: f, pumice.jit], ids=["eager", "jit"])
def test_nanquantile_picks_numpys_elements(method, wrap, gpu, built):
    x, levels = sample((40, 41)), tuple(i / 20 for i in range(21))
    x[np.triu_indices(40, 2, 41)] = math.nan
    xp.set_default_float(xp.float32)
    result = wrap(lambda x: xp.nanquantile(x, levels, 1, method=method))(xp.asarray(x, device=gpu))
    assert_same(result, narrow(np.nanquantile(x, levels, 1, method=method)))
    assert not built & {*NARROWER}


def test_what_the_namespace_says():
    xp.set_default_float("float32")
    defaults = xp.__array_namespace_info__().default_dtypes()
    assert [*defaults.values()] == [xp.float32, xp.complex64, xp.int64, xp.int64]
    for given in ([xp.int32, xp.float32], [xp.int64, 1.0], [float], [np.sqrt(2), xp.float32]):
        assert xp.result_type(*given) == xp.float32
    for given in ([xp.float64, float], [np.float64, 1], ["d", xp.int8], [np.zeros(1), xp.float32]):
        assert xp.result_type(*given) == xp.float64
    assert xp.result_type(xp.int64, 1j) == xp.complex64
    assert xp.result_type(xp.float64, xp.complex64) == xp.complex128
    assert xp.result_type(xp.float16, 1.0) == xp.float16


@pytest.mark.parametrize("dtype", [xp.float16, xp.bfloat16, xp.complex64, int, None, "single!"])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(TypeError, match="set_default_float: the default is float32 or float64"):
        xp.set_default_float(dtype)
    assert xp.zeros(1).dtype == xp.float64


def test_a_trace_is_replayed_only_under_its_own_setting():
    traced = []

    @pumice.jit
    def halved(x):
        traced.append(1)
        return x / 2

    for dtype in (xp.float64, xp.float32) * 2:
        xp.set_default_float(dtype)
        assert_same(halved(SQUARE), (SQUARE / 2).astype(dtype))
    assert len(traced) == 2


def test_floats_under_jit_loop_and_grad(built):
    traced, whole = [], edges_of("int32")

    @pumice.jit
    def function(x, bound):
        traced.append(1)
        return x >= bound, x * bound, xp.asarray(bound), xp.full(2, bound, xp.int32)

    xp.set_default_float(xp.float32)
    for bound in (2.5, 2.0**24 + 1, np.sqrt(2)):
        expected = whole >= bound, whole * bound, bound, np.full(2, bound).astype("int32")
        assert_same(function(whole, bound), [*map(narrow, expected)])
    assert len(traced) == 1
    assert_same(pumice.loop(4, lambda i, total: total + i / 2, 0.0), np.float32(3))
    assert_same(pumice.grad(lambda x: xp.sum(x * x * SQUARE))(0.5), np.float32(SQUARE.sum()))
    assert not built & {*NARROWER}
    wide = np.array(TENTHS)
    scaled = pumice.jit(operator.mul)(wide, np.sqrt(2))
    np.testing.assert_array_equal(np.asarray(scaled), wide * np.sqrt(2), strict=True)


def test_the_libraries_take_lists_of_floats(built):
    xp.set_default_float(xp.float32)
    signal = xp.sin(xp.arange(64) / 3)
    results = nn.Linear(3, 2)(GRID), image.resize(GRID, (5, 5)), audio.stft(signal, n_fft=16)
    assert [x.dtype.name for x in on_host(results)] == ["float32", "float32", "complex64"]
    assert not built & {*NARROWER}


def current():
    return xp.zeros(1).dtype


def in_a_thread(function, *arguments):
    """With an empty context, which is not what every build of Python gives a thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function, *arguments).result()


def test_blocks_nest_and_end_with_an_error():
    with pytest.raises(KeyError), xp.set_default_float(xp.float32):
        with xp.set_default_float(xp.float64):
            assert current() == xp.float64
        assert current() == xp.float32
        raise KeyError
    assert current() == xp.float64


def test_a_call_within_a_block_ends_with_it():
    with xp.set_default_float(xp.float64):
        xp.set_default_float(xp.float32)
        assert (current(), in_a_thread(current)) == (xp.float32, xp.float64)
    assert current() == xp.float64


def test_a_call_holds_for_all_threads_and_a_block_for_one():
    with xp.set_default_float(xp.float32):
        assert in_a_thread(current) == xp.float64
        in_a_thread(xp.set_default_float, xp.float64)
        assert current() == xp.float32
        in_a_thread(xp.set_default_float, xp.float32)
    assert current() == in_a_thread(current) == xp.float32


def test_blocks_that_begin_at_once_leave_nothing_behind():
    def use(block):
        with block:
            pass

    for block in [xp.set_default_float(xp.float32) for _ in range(2)]:
        in_a_thread(use, block)
    assert current() == xp.float64


def test_a_block_holds_for_one_task():
    async def within(dtype):
        with xp.set_default_float(dtype):
            await asyncio.sleep(0)
            return current()

    async def both():
        return await asyncio.gather(within(xp.float32), within(xp.float64))

    assert asyncio.run(both()) == [xp.float32, xp.float64]
