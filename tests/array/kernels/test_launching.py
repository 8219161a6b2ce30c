"""Users' kernels among arrays and in models, and what their mistakes look like."""

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice import lang as pl
from pumice.onnx import empty, operator
from tests.support import arrays
from tests.support.arrays import assert_same, sample
from tests.support.running import measured, model, session


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    with arrays.on(request.param) as name:
        yield name


@pumice.kernel
def saxpy(a: float, x: pl.Tensor, y: pl.Tensor, out: pl.Output):
    i = pl.global_id(0)
    if i < out.shape[0]:
        out[i] = a * x[i] + y[i]


def test_views_are_read_in_place_and_an_empty_output_is_not_cleared(gpu):
    x = xp.asarray(source := sample((500, 3)), device=gpu)
    out = xp.empty(500, xp.float32)
    saxpy.launch(2, x[::-1, 1], xp.broadcast_to(x[0, 0], 500), out, threads=500)
    assert pumice.explain(out).kernels == ("saxpy",)
    assert_same(out, 2 * source[::-1, 1] + source[0, 0])


def test_other_sizes_and_numbers_compile_nothing(gpu):
    def run(a, size):
        x = xp.asarray(source := sample(size, "float64"), device=gpu)
        saxpy.launch(a, x, x, out := xp.empty_like(x), threads=size)
        assert_same(out, a * source + source)

    run(0.1, 1000)
    with measured() as changes:
        run(0.3, 77_777)
    assert changes["kernels_compiled"] == 0


def test_an_output_may_be_a_view_an_input_too_empty_or_numpys(device):
    x, host = xp.arange(12.0, device=device), np.zeros(6)
    saxpy.launch(10, x[::-2], xp.sin(x) * 0, x[::2], threads=6)
    saxpy.launch(1, x, x, host, threads=6)
    saxpy.launch(1, x[:0], x[:0], x[:0], threads=1)
    saxpy.launch(1, x, x, x, threads=0)
    assert x.tolist() == [110, 1, 90, 3, 70, 5, 50, 7, 30, 9, 10, 11]
    assert host.tolist() == [220, 2, 180, 6, 140, 10]


def test_under_jit_and_in_a_loop(device):
    @pumice.jit
    def repeated(a, x):
        def step(i, y):
            saxpy.launch(a * xp.astype(i, x.dtype), x, y, y, threads=len(x))
            return y

        return pumice.loop(5, step, xp.zeros_like(x)) + 1

    for a in (0.5, 3.0):
        assert_same(repeated(a, xp.asarray(sample(300), device=device)), 10 * a * sample(300) + 1)


@pytest.mark.parametrize("profile", ["cpu", "gpu", "webgpu"])
def test_as_an_operator_of_a_model(profile):
    @operator("test.kernels.Axpy")
    def axpy(x, y, *, alpha):
        saxpy.launch(alpha, x, y, out := empty(x.shape, x.dtype), threads=x.shape[0])
        return out

    text = """(float[n] x) => (float[n] y) {
        e = Exp(x)  z = test.kernels.Axpy<alpha=3.0>(x, e)  y = Neg(z)
    }"""
    source = model(text, opset='21, "test.kernels" : 1')
    loaded = session(source, profile)
    for x in (sample(5), sample(999), sample(0)):
        np.testing.assert_allclose(loaded.run(None, {"x": x})[0], -3 * x - np.exp(x), 1e-5, 1e-6)


def test_names_around_a_kernel_are_those_at_its_launch():
    outs = [xp.zeros(1, device="cpu") for _ in range(3)]
    for k, out in enumerate(outs):

        @pumice.kernel
        def constant(out: pl.Output):
            out[0] = k  # noqa: B023

        constant.launch(out, threads=1)
    assert xp.concat(outs).tolist() == [0, 1, 2]


def test_a_sum_that_starts_from_a_python_number_takes_the_dtype_of_its_terms(device):
    @pumice.kernel
    def total(x: pl.Tensor, out: pl.Output):
        result = 0
        for i in range(len(x)):
            result += x[i]
        out[0] = result

    for x in (np.array([1, 1e-12]), np.array([2**40, 1]), np.array([200, 100], np.uint8)):
        total.launch(xp.asarray(x, device=device), out := xp.zeros(1), groups=1, group=1)
        assert out.tolist() == [x.sum()]


def test_and_does_not_read_what_it_guards(device):
    @pumice.kernel
    def positive(x: pl.Tensor, out: pl.Output):
        i = pl.global_id(0)
        out[i] = (i < len(x) and x[i] > 0) + (x[i - 1] if 0 < i <= len(x) else 9)

    positive.launch(xp.asarray([3, -2], device=device), out := xp.zeros(4), groups=1, group=4)
    assert out.tolist() == [10, 3, -2, 9]


@pumice.kernel
def strided(x: pl.Tensor, out: pl.Output, each: pl.Const, wrong: pl.Const = False):
    for k in pl.unroll(each):
        if (i := pl.global_id(0) * each + k) < len(x):
            out[i] = x[i] + wrong


def test_tuning_picks_a_candidate_that_runs_and_checks_them_all(gpu):
    x, out = xp.asarray(sample(4096), device=gpu), xp.zeros(4096, xp.float32)
    ways = [{"each": each, "threads": 4096 // each} for each in (1, 4)]
    assert strided.tune(x, out, candidates=[{**ways[0], "group": 2**20}, *ways]) in ways
    assert not out.any()
    with pytest.raises(pumice.KernelError, match="different results"):
        strided.tune(x, out, candidates=[ways[0], {**ways[1], "wrong": True}])


@pytest.mark.parametrize(
    ("target", "words"),
    [("ir", "kernel saxpy"), ("spirv", "OpFMul"), ("wgsl", "@compute"), ("hip", "amdgcn")],
)
def test_the_source_is_shown(target, words):
    x = xp.ones(3, device="cpu")
    assert words in saxpy.source(target, 2.0, x, x, x)


def add_up(totals, x):
    for j in range(3):
        totals[0] += x[j]


ADD_UP, WEIGHTS = pl.function(add_up), [1]


@pumice.kernel
def as_in_python(x: pl.Tensor, out: pl.Output):
    alias = totals = [0]
    ADD_UP(totals, x)
    steps = 0
    for j in range(0, x[0], 16):
        steps += j * 100
    tenth, i = 0.1 if x[1] else 0.2, pl.global_id(0)
    results = alias[0], steps, x[2] or 7, x[1] and 7, tenth, x[0] << 8, (i + 2) ** -1, 1 / (i * 0)
    for row, value in enumerate((*results, pl.float32(i < 2**31), 1 << (i == 0), WEIGHTS[0])):
        out[row] = value


def test_what_python_would_give(device):
    x = xp.asarray([250, 200, 0], xp.uint8, device=device)
    as_in_python.launch(x, out := xp.empty(11), groups=1, group=1)
    WEIGHTS[0] = 2
    try:
        assert out.tolist() == [450, 192000, 7, 7, 0.1, 64000, 0.5, np.inf, 1, 2, 1]
    finally:
        WEIGHTS[0] = 1


# Mistakes that show when the kernel runs


def launched(body, device="cpu", **options):
    def kernel(x: pl.Tensor, out: pl.Output):
        inlined(x, out, pl.global_id(0))

    inlined, x = pl.function(body), xp.ones(64, xp.float32, device=device)
    pumice.kernel(**options)(kernel).launch(x, out := xp.zeros_like(x), groups=1, group=64)
    return out


def reads_past(x, out, i):
    out[i] = x[i + 1]


def writes_before(x, out, i):
    out[i - 1] = x[i]


def leaves_its_array(x, out, i):
    out[i] = pl.local(8, float)[i]


def follows_a_fault(x, out, i):
    out[i + 64] = x[i + 64]


def leaves_shared_memory(x, out, i):
    out[i] = pl.shared(64, float)[i + 64]


def searches_in_vain(x, out, i):
    while x[i] != 7:
        i += 1


def test_a_fault_ends_a_loop(device):
    with pytest.raises(IndexError):
        np.asarray(launched(searches_in_vain, device))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (reads_past, "`x`"),
        (writes_before, "`out`"),
        (leaves_its_array, "local"),
        (follows_a_fault, "`x`"),
        (leaves_shared_memory, "shared"),
    ],
)
def test_an_index_out_of_bounds_is_reported_with_its_line(device, body, words):
    with pytest.raises(IndexError, match=words) as caught:
        np.asarray(launched(body, device))
    assert f"{__file__}:{body.__code__.co_firstlineno + 1}\n    out[i" in str(caught.value)


@pytest.mark.parametrize("make", [xp.empty, xp.zeros, np.zeros])
def test_an_index_out_of_bounds_is_reported_although_the_outputs_are_empty(device, make):
    @pumice.kernel
    def keep_large(x: pl.Tensor, out: pl.Output):
        if x[pl.global_id(0)] > 1:
            out[0] = 1

    x = xp.ones(64, xp.float32, device=device)
    keep_large.launch(x, make(0), groups=1, group=64)
    with pytest.raises(IndexError, match="`x`"):
        keep_large.launch(x, make(0), groups=2, group=64)
    with pytest.raises(IndexError, match="`out`"):
        keep_large.launch(x * 2, make(0), groups=1, group=64)


def test_the_interpreter_checks_bounds_even_if_the_kernel_does_not():
    with pytest.raises(IndexError, match=r"x\[i \+ 1\]"):
        launched(reads_past, checked=False).compute()


def lacks_a_barrier(x, out, i):
    board = pl.shared(64, float)
    board[i] = x[i]
    out[i] = board[63 - i]


def overwrites_too_soon(x, out, i):
    board = pl.shared(64, float)
    board[i] = x[i]
    pl.barrier()
    board[i] = board[0]


def all_write_one(x, out, i):
    pl.shared(1, int)[0] = i


def reads_what_is_not_there(x, out, i):
    out[i] = pl.shared(64, float)[i]


def some_wait(x, out, i):
    if i < 9:
        pl.barrier()


def some_shuffle(x, out, i):
    if i < 9:
        out[i] = pl.subgroup_reduce(x[i])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lacks_a_barrier, r"race.*reads.*\n.*board\[63 - i\]\n.*writes.*\n.*board\[i\] = x"),
        (overwrites_too_soon, r"race.*writes.*\n.*\n.*another reads"),
        (all_write_one, r"race.*writes.*\n.*= i\n.*another writes"),
        (reads_what_is_not_there, "read before it is written"),
        (some_wait, r"only some threads.*\n.*pl.barrier"),
        (some_shuffle, r"only some threads.*\n.*subgroup_reduce"),
    ],
)
def test_the_interpreter_reports_what_a_gpu_would_let_pass(body, words):
    with pytest.raises(pumice.KernelError, match=words):
        launched(body).compute()


# Mistakes that show at the launch


def shifts_a_float(x, out, i):
    out[i] = 1 + (x[i] << 2)


def writes_an_input(x, out, i):
    x[i] = 1


def has_two_indices(x, out, i):
    out[i] = x[i, i]


def leaks_a_name(x, out, i):
    if i == 0:
        inner = x[0]
    out[i] = inner


def tries(x, out, i):
    try:  # noqa: SIM105
        out[i] = 1
    except ValueError:
        pass


def indexes_a_list(x, out, i):
    out[i] = [1, 2][i]


def calls_plain_python(x, out, i):
    out[i] = sorted([x[0], x[1]])[0]


def never_ends(x, out, i):
    while True:
        out[i] = 1


def appends(x, out, i):
    found = []
    if x[i] > 0:
        found.append(i)


def counts_in_a_dict(x, out, i):
    seen = {"steps": 0}
    for _ in range(i):
        seen["steps"] += 1


def skips_a_walrus(x, out, i):
    out[i] = i > 0 and (y := x[i]) > y


def orders_signed_with_unsigned(x, out, i):
    out[i] = min(i - 2, pl.uint32(3))


def misspells(x, out, i):
    out[i] = pl.exq(x[i])


@pytest.mark.parametrize(
    ("body", "words", "marked"),
    [
        (shifts_a_float, "only integers can be shifted", "x[i] << 2"),
        (writes_an_input, "annotate it as `pl.Output`", "x[i]"),
        (has_two_indices, "1 axes, but 2 indices", "x[i, i]"),
        (leaks_a_name, "`inner` is not set on every path", "inner"),
        (tries, "no such statement", "t"),
        (indexes_a_list, "known only when the kernel runs", "[1, 2][i]"),
        (calls_plain_python, "needs `@pl.function`", "sorted([x[0], x[1]])"),
        (never_ends, "never ends", "w"),
        (appends, "`found` is changed under", "i"),
        (counts_in_a_dict, "`seen` is changed under", "f"),
        (skips_a_walrus, "`:=` cannot stand", "i > 0"),
        (orders_signed_with_unsigned, "cast one", "min(i - 2, pl.uint32(3))"),
        (misspells, "no attribute 'exq'", "pl.exq"),
    ],
)
def test_code_that_cannot_be_taken_shows_its_line_with_a_caret(body, words, marked):
    with pytest.raises(pumice.CompileError, match=words) as caught:
        launched(body)
    place, source, caret = str(caught.value).splitlines()
    assert place.startswith(__file__)
    assert source[caret.index("^") : len(caret)] == marked


@pytest.mark.parametrize(
    ("error", "words", "launch"),
    [
        (TypeError, "either `threads` or", lambda x: saxpy.launch(1, x, x, x)),
        (TypeError, "missing", lambda x: saxpy.launch(1, x, x, threads=1)),
        (TypeError, "takes one float", lambda x: saxpy.launch(x, x, x, x, threads=1)),
        (TypeError, "must be an array", lambda x: saxpy.launch(1, x, x, [0.0], threads=1)),
        (TypeError, "complex128", lambda x: saxpy.launch(1, x * 1j, x, x, threads=1)),
        (TypeError, "launch", lambda x: saxpy(1, x, x, x)),
        (TypeError, "needs a hash", lambda x: strided.launch(x, x, [1], threads=1)),
        (ValueError, "one to three", lambda x: saxpy.launch(1, x, x, x, threads=-1)),
        (ValueError, "under 2", lambda x: saxpy.launch(1, x, x, x, threads=2**40)),
        (
            NotImplementedError,
            "4096 threads",
            lambda x: saxpy.launch(1, x, x, x, groups=1, group=4096),
        ),
        (RuntimeError, "needs an annotation", lambda x: pumice.kernel(reads_past)),
    ],
)
def test_a_bad_launch_raises_and_changes_nothing(error, words, launch):
    x = xp.ones(3, device="cpu")
    with pytest.raises(error, match=words) as caught:
        launch(x)
    assert isinstance(caught.value, pumice.Error) and x.tolist() == [1, 1, 1]


@pumice.kernel
def clear_both(a: pl.Output, b: pl.Output):
    a[0] = 0
    b[0] = 0


@pytest.mark.parametrize("module", [xp, np])
def test_a_read_only_output_leaves_the_others_unchanged(device, module):
    x = xp.asarray([1.0, 2.0], device=device)
    with pytest.raises(pumice.InputError, match="read-only"):
        clear_both.launch(x, module.broadcast_to(module.ones(1), (2,)), threads=1)
    assert x.tolist() == [1, 2]
