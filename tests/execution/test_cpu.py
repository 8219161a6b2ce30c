"""The compiled `cpu` as a whole: its threads, its caches, and NumPy where it does not compile."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
import pumice.lang as pl
import pumice.onnxruntime as stand_in
from pumice import ops
from pumice.core import blocks as block_formats
from pumice.execution import CompiledFunction, Parameter
from pumice.execution.executor.uncompiled import NumpyExecutor
from pumice.onnxruntime.capi.onnxruntime_pybind11_state import Fail
from pumice.runtime.cpu import host, llvm, pool
from tests.kernels.matmul.test_matvec import blocks, product
from tests.support import processors
from tests.support.running import Compiled, assert_close, model, normal, reference, session

WEIGHTS = normal(200, 200) / 14
LAYERS = model(
    "(float[n, 200] x) => (float[n, 200] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }",
    w=WEIGHTS,
)


def python(script, *arguments, **variables):
    command, environment = [sys.executable, "-c", script, *arguments], os.environ | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def threads_of(action):
    with mock.patch.object(pool.Caller, "run", autospec=True, side_effect=pool.Caller.run) as run:
        action()
    return max(call.args[3] for call in run.call_args_list)


def test_a_session_is_fused_and_runs_one_table():
    own, feeds = pumice.InferenceSession(LAYERS, device="cpu"), {"x": normal(90, 200)}
    with mock.patch.object(pool.Caller, "run", autospec=True, side_effect=pool.Caller.run) as run:
        assert_close(own.run(None, feeds)[0], reference(LAYERS, feeds)[0])
    assert run.call_count == 1
    assert [x.kernel for x in own._report(feeds).operations] == ["matmul", "matmul"]


def test_thread_counts_come_from_the_session_and_from_the_stand_in(monkeypatch):
    feeds, options = {"x": normal(3000, 200)}, stand_in.SessionOptions()
    options.intra_op_num_threads = 3
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    sessions = {
        2: pumice.InferenceSession(LAYERS, threads=2),
        3: stand_in.InferenceSession(LAYERS, options),
        1: pumice.InferenceSession(LAYERS),  # the tests set OMP_NUM_THREADS
    }
    for count, own in sessions.items():
        assert threads_of(lambda own=own: own.run(None, feeds)) == count
    for bad in (0, -1, 1.5, True, "2"):
        with pytest.raises(pumice.InputError, match="threads must be a positive int"):
            pumice.InferenceSession(LAYERS, threads=bad)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 6),
        ({"cpu.max": "max 100000"}, 6),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "900000 100000"}, 6),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 6),
    ],
)
def test_affinity_and_a_quota_limit_the_threads(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_quotas", host._quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    assert host.usable_threads() == expected


def test_many_threads_share_a_session_and_its_pool():
    own = pumice.InferenceSession(LAYERS, device="cpu", threads=3)

    def call(number):
        x = normal(100 + number % 7 * 90, 200, seed=number)
        assert_close(own.run(None, {"x": x})[0], np.tanh(x.astype(float) @ WEIGHTS) @ WEIGHTS)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(call, range(200)))


def test_a_forked_process_runs_and_compiles_while_its_parent_is_busy(tmp_path):
    (path := tmp_path / "layers.onnx").write_bytes(LAYERS)
    script = """
import os, sys, threading, numpy as np, pumice
own = pumice.InferenceSession(sys.argv[1], device="cpu", threads=3)
feeds = {"x": np.ones((900, 200), "f4")}
(expected,), busy = own.run(None, feeds), True
def work():
    while busy:
        own.run(None, feeds)
(thread := threading.Thread(target=work)).start()
for _ in range(4):
    if not (child := os.fork()):
        same = np.array_equal(own.run(None, feeds)[0], expected)
        new = np.allclose(own.run(None, {"x": feeds["x"][:1]})[0], expected[:1], atol=1e-5)
        os._exit(0 if same and new else 1)
    print(os.waitpid(child, 0)[1])
busy = False
"""
    assert python(script, path).split() == ["0"] * 4


@pumice.kernel
def spin(out: pl.Output, stop: int) -> None:
    x = 0
    while x != stop:
        x += 2
    out[pl.global_id(0)] = x


@pumice.kernel
def count(out: pl.Output, stop: int) -> None:
    x = 1.0
    if stop == 1:
        for _ in range(1_000_000):
            for _ in range(1_000_000):
                x = x * x - 1.3
    out[pl.global_id(0)] = stop if x < 9 else 0


@pytest.mark.parametrize("spin", [spin, count])
def test_ctrl_c_ends_a_kernel_that_never_would(spin):
    out = xp.zeros(64, xp.int32, device="cpu")
    spin.launch(out, 10, threads=64, group=64)
    assert set(out.tolist()) == {10}
    (sender := threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        spin.launch(out, 1, threads=64, group=64)
        out.compute()
    sender.join()
    assert set(out.tolist()) == {10}
    spin.launch(out, 4, threads=64, group=64)
    assert set(out.tolist()) == {4}


def test_the_stand_in_s_terminate_ends_a_long_run(monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    steps = " ".join(f"x{i + 1} = MatMul(x{i}, x0)" for i in range(2000))
    own = stand_in.InferenceSession(model(f"(float[n,n] x0) => (float[n,n] x2000) {{ {steps} }}"))
    options, run = stand_in.RunOptions(), pool.Caller.run

    def running(*arguments):
        options.terminate = True
        run(*arguments)

    with mock.patch.object(pool.Caller, "run", running), pytest.raises(Fail, match="terminate"):
        own.run(None, {"x0": np.eye(4096, dtype="f4")}, options)  # it would take many minutes
    assert_close(own.run(None, {"x0": np.eye(9, dtype="f4")})[0], np.eye(9))


def reverse(x: pl.Tensor, out: pl.Output) -> None:
    out[pl.global_id(0)] = x[63 - pl.global_id(0)]


def total(x: pl.Tensor, out: pl.Output) -> None:
    out[pl.global_id(0)] = pl.subgroup_reduce(x[pl.global_id(0)])


@pytest.mark.parametrize(
    ("function", "options", "is_compiled"),
    [(reverse, {}, True), (reverse, {"interpreted": True}, False), (total, {}, False)],
)
def test_a_user_s_kernel_compiles_unless_its_threads_work_together(function, options, is_compiled):
    x, out = xp.arange(64, device="cpu"), xp.empty(64, xp.int64, device="cpu")
    pumice.kernel(**options)(function).launch(x, out, threads=64, group=64)
    assert ("numpy" not in pumice.explain(out).kernels) == is_compiled
    assert out.tolist() == (
        [*range(63, -1, -1)] if function is reverse else [496] * 32 + [1520] * 32
    )


def test_an_unchecked_kernel_is_checked_all_the_same():
    out = xp.empty(64, xp.int64, device="cpu")
    with pytest.raises(IndexError, match="`x`"):
        pumice.kernel(checked=False)(reverse).launch(xp.arange(9, device="cpu"), out, threads=64)
        out.compute()


def test_small_arrays_stay_in_numpy_and_large_ones_are_fused():
    for size, kernels in ((100, ("numpy",) * 2), (1 << 18, ("map",))):
        x = xp.asarray(normal(size), device="cpu")
        assert pumice.explain(x * x + x).kernels == kernels


@pytest.mark.parametrize("is_checked", [False, True])
def test_an_update_does_not_copy_a_large_array(is_checked):
    a, row = xp.asarray(np.zeros((64, 1 << 17), "f4"), device="cpu"), normal(1 << 17)
    v, order = xp.asarray(row, device="cpu"), xp.arange(row.size, device="cpu").compute()
    address = a.node.data.ctypes.data
    a[3] = xp.sin(v[order] if is_checked else v)
    assert a.compute().node.data.ctypes.data == address
    assert_close(np.asarray(a[3]), np.sin(row))


def test_many_local_arrays_fit_a_small_stack(tmp_path):
    (path := tmp_path / "arrays.py").write_text("""
import threading, pumice, pumice.array as xp, pumice.lang as pl
@pumice.kernel
def fill(out: pl.Output, n: int) -> None:
    i, total = pl.global_id(0), 0
    for number in pl.unroll(40):
        own = pl.local(64, pl.int32)
        for j in range(n):
            own[j] = i + j
        total += own[(number + i) % n] - (number + i) % n
    out[i] = total
threading.stack_size(128 << 10)
fill.launch(out := xp.empty(64, xp.int32, device="cpu"), 64, threads=64, group=64)
print(out.tolist() == [40 * i for i in range(64)])
""")
    assert python(f"import runpy; runpy.run_path({str(path)!r})").split() == ["True"]


def test_an_old_llvmlite_or_one_that_cannot_load_leaves_the_work_to_numpy(monkeypatch):
    monkeypatch.setattr("llvmlite.__version__", "0.44.0rc1")
    assert not host.has_compiler.__wrapped__()
    monkeypatch.setattr(pool, "is_usable", pool.is_usable.__wrapped__)
    monkeypatch.setattr(pool, "_code", mock.Mock(side_effect=pumice.CompileError("no code")))
    with pytest.warns(match="runs in NumPy, which is slow: no code"):
        own = pumice.InferenceSession(LAYERS, device="cpu")
    assert {x.kernel for x in own._report({"x": normal(3, 200)}).operations} == {"numpy"}


def test_cached_code_is_keyed_by_the_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", str(tmp_path))

    def compiles(profile):
        with mock.patch(
            "pumice.runtime.cpu.device._compiled", side_effect=llvm.machine_code
        ) as spy:
            assert_close(Compiled(lambda x: x * x, profile)(normal(50)), normal(50) ** 2)
        return spy.call_count

    with mock.patch.dict(processors.PROCESSORS, compiled=host.processor()):
        assert [compiles(x) for x in ("compiled", "avx2", "avx2", "compiled")] == [1, 1, 0, 0]


def test_without_llvmlite_numpy_runs_and_the_warning_names_the_extra(tmp_path):
    (path := tmp_path / "layers.onnx").write_bytes(LAYERS)
    script = """
import sys, warnings
sys.modules["llvmlite"] = None
import numpy as np, pumice, pumice.array as xp
from pumice.runtime import discovery
discovery.best_gpu = lambda: None
with warnings.catch_warnings(record=True) as found:
    own = pumice.InferenceSession(sys.argv[1])
print(found[0].message, own.run(None, {"x": np.zeros((2, 200), "f4")})[0].sum())
print(*pumice.explain(xp.ones(1 << 20) + 1).kernels)
"""
    warning, kernels = python(script, path).splitlines()
    assert '"pumice[cpu]"' in warning and warning.endswith(" 0.0")
    assert set(kernels.split()) == {"numpy"}


@pytest.mark.parametrize(("limit", "decodings"), [(None, 1), (1 << 20, 1), (100_000, 3)])
def test_numpy_decodes_weights_once_if_they_fit(limit, decodings):
    (data, weights), x = blocks("q4_0", 128, 256), normal(2, 256)
    multiply, parameters = product(data, "q4_0", (128, 256)), [Parameter("x", x.dtype, x.shape)]
    executor = NumpyExecutor(limit)
    own = CompiledFunction(
        lambda _, given: [ops.maximum(multiply(*given), 0)], parameters, executor
    )
    with mock.patch.object(block_formats, "decoded", side_effect=block_formats.decoded) as spy:
        for _ in range(3):
            assert_close(own((), [x])[0], np.maximum(x @ weights.T, 0))
    assert spy.call_count == decodings


def test_a_memory_limit_counts_the_plan():
    own = session(LAYERS, "compiled", memory_limit=600_000)
    assert own.run(None, {"x": normal(100, 200)})[0].shape == (100, 200)
    with pytest.raises(pumice.OutOfMemoryError, match=r"cpu needs .* \(memory_limit\)"):
        own.run(None, {"x": normal(1000, 200)})


@pytest.mark.parametrize("name", ["cholesky", "inv", "det", "slogdet", "qr"])
def test_factorisations_go_to_lapack_unless_they_are_traced(name):
    a = normal(6, 6, dtype="float64")
    a, function = a @ a.T + np.eye(6), getattr(xp.linalg, name)
    with mock.patch.object(
        np.linalg, own := name.replace("inv", "solve"), wraps=getattr(np.linalg, own)
    ) as spy:
        traced = pumice.jit(function)(xp.asarray(a, device="cpu"))
        assert not spy.called
        eager = function(xp.asarray(a, device="cpu"))
        assert spy.called
    assert_close(np.asarray(eager), np.asarray(traced))
