"""The CUDA back end, on a card or else on the simulated one."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver

import pumice
import pumice.array as xp
from pumice import ops
from pumice.codegen.cuda import emit, indirect
from pumice.kernels import ceilings
from pumice.runtime import cuda, discovery
from pumice.runtime.cuda import nvrtc
from pumice.runtime.device import Dispatch
from pumice.runtime.surveys import once
from tests.support import cuda as simulation
from tests.support import devices
from tests.support.running import Compiled, assert_close, collect_garbage, model, normal
from tests.support.sweeps import covering

W = normal(16, 8)
MODEL = model("(float[n,16] x) => (float[n,8] y) { p = MatMul(x, w)  y = Relu(p) }", w=W)


@pytest.fixture
def session(monkeypatch):
    """On a device of its own, which a test may lose."""
    monkeypatch.setattr(cuda.survey(), "opened", {})
    return pumice.InferenceSession(MODEL, device=devices.id_of("cuda"))


def check(session, rows=3):
    x = normal(rows, 16)
    assert_close(session.run(None, {"x": x})[0], np.maximum(x.astype(float) @ W, 0), 1e-5)


def failing(name, error):
    status = getattr(driver.CUresult, f"CUDA_ERROR_{error}")
    return mock.patch.object(driver, name, mock.Mock(return_value=(status,), __name__=name))


def on_tensor_cores(compiled):
    if compiled.device.features.subgroup_matrix is None:
        pytest.skip("this card is older than Ampere")
    commands = (x for level in compiled.device.levels for x in level if isinstance(x, Dispatch))
    return [x.program.code for x in commands if x.program.kernel.uses_matrices]


@pytest.mark.parametrize("flips", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize(("dtype", "depth", "bound"), [("f2", 40, 1e-3), ("f4", 1100, 1e-5)])
@pytest.mark.parametrize("profile", devices.CUDA)
@covering("profile flips", "profile dtype", "flips dtype")
def test_products_on_tensor_cores(profile, flips, dtype, depth, bound):
    a, b = normal(72, depth, dtype=dtype), normal(depth, 56, dtype=dtype)

    def product(*operands):
        pairs = zip(operands, flips, strict=True)
        return ops.matmul(*(ops.transpose(x) if flip else x for x, flip in pairs))

    compiled = Compiled(product, profile, precision="high", features={"cores": 1})
    stored = [x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True)]
    assert_close(compiled(*stored), a.astype(float) @ b, bound)
    (source,) = on_tensor_cores(compiled)
    if compiled.device.features.warpgroup_bytes:
        assert b"wgmma" in source
        assert nvrtc.compiled("product", source, nvrtc.HOPPER).startswith(b"\x7fELF")
    elif flips[0] == flips[1]:
        assert nvrtc.compiled("product", source, "sm_80").startswith(b"\x7fELF")
    else:
        piece = b"f32.f16" if dtype == "f2" else b"f32.bf16"
        assert piece in nvrtc.compiled("product", source, "compute_90")


def test_attention_on_tensor_cores():
    def attend(q, k, v):
        return ops.matmul(ops.softmax(ops.matmul(q, ops.transpose(k)) * 0.125, [2]), v)

    q, k, v = (normal(2, 40, 32, dtype="float16", seed=seed) for seed in range(3))
    weights = np.exp(q.astype(float) @ k.swapaxes(1, 2) / 8)
    compiled = Compiled(attend, "cuda")
    assert_close(compiled(q, k, v), weights / weights.sum(2, keepdims=True) @ v)
    assert "attention" in compiled.kernels(q, k, v) and on_tensor_cores(compiled)


def test_a_shape_that_returns_is_one_launch_of_a_graph(session):
    for rows in (3, 5, 9, 9):
        check(session, rows)
    with (
        failing("cuLaunchKernel", "UNKNOWN"),
        failing("cuGraphInstantiate", "UNKNOWN"),
        mock.patch.object(driver, "cuGraphLaunch", wraps=driver.cuGraphLaunch) as launches,
    ):
        launches.__name__ = "cuGraphLaunch"
        check(session, 9)
    assert launches.call_count == 1


def test_threads_find_the_context_and_leave_none(session):
    def work(rows):
        check(session, rows)
        return int(driver.cuCtxGetCurrent()[1])

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(work, [2, 3, 4] * 8))


def test_a_large_result_outlives_its_session(session):
    x = normal(1 << 14, 16)
    results = [session.run(None, {"x": x * gain})[0] for gain in (1, 2)]
    session.close()
    collect_garbage()
    for gain, result in enumerate(results, 1):
        assert not result.flags.owndata or devices.real("cuda").share(1) is None
        assert_close(result, np.maximum(gain * x.astype(float) @ W, 0), 1e-5)


@pytest.mark.parametrize(
    "name", ["cuMemAlloc", "cuMemHostAlloc", "cuGraphAddKernelNode", "cuGraphInstantiate"]
)
def test_a_lack_of_memory_passes(session, name):
    with failing(name, "OUT_OF_MEMORY"), pytest.raises(pumice.OutOfMemoryError):
        check(session)
    check(session)


def test_sessions_leave_nothing_in_the_driver(session):
    if simulation.driver is None:
        pytest.skip("only the simulated driver counts its objects")

    def left():
        with pumice.InferenceSession(MODEL, device=session.device.id) as other:
            check(other)
            with failing("cuGraphInstantiate", "UNKNOWN"), pytest.raises(pumice.DeviceError):
                check(other, 1)
        del other
        collect_garbage()
        return simulation.driver.objects_alive()

    assert left() == left()


def test_a_lost_device_stays_lost(session):
    with failing("cuGraphLaunch", "LAUNCH_TIMEOUT"), pytest.raises(pumice.DeviceLostError):
        check(session)
    with pytest.raises(pumice.DeviceLostError, match="new process"):
        check(session)


@pytest.fixture
def preferring(monkeypatch):
    """`auto` as users have it, with CUDA not yet started."""
    monkeypatch.setattr(discovery, "_PREFERRED", devices.PREFERRED)
    monkeypatch.setattr(cuda, "survey", once(cuda.survey.__wrapped__))


@pytest.mark.parametrize("name", ["cuInit", "cuDevicePrimaryCtxRetain"])
def test_auto_passes_over_a_card_that_does_not_start(preferring, name):
    with failing(name, "OUT_OF_MEMORY"):
        gpu = discovery.best_gpu()
    assert gpu is None or gpu.id.startswith("vulkan")
    assert discovery.best_gpu() == gpu and name in cuda.survey().problems[0]


def test_auto_leaves_a_card_that_was_lost(preferring):
    if not (gpu := discovery.best_gpu()) or not gpu.id.startswith("cuda"):
        pytest.skip("this card is older than Ampere")
    with failing("cuGraphLaunch", "LAUNCH_TIMEOUT"), pytest.raises(pumice.DeviceLostError):
        check(pumice.InferenceSession(MODEL))
    assert discovery.best_gpu() != gpu


def test_arrays_from_a_session_that_named_no_card_still_go_to_numpy(preferring):
    (y,) = pumice.InferenceSession(MODEL).run(None, {"x": xp.asarray(x := normal(3, 16))})
    assert_close(np.from_dlpack(y), np.maximum(x.astype(float) @ W, 0), 1e-5)


@pytest.mark.parametrize("profile", devices.CUDA)
def test_the_probe_of_the_tensor_cores_compiles(profile):
    features = devices.device(profile).features
    if (probe := ceilings.multiplying_matrices(features)) is None:
        pytest.skip("this card is older than Ampere")
    source = emit(probe.launch.traced.kernel, features)
    assert nvrtc.compiled("probe", source, nvrtc.HOPPER).startswith(b"\x7fELF")


def test_a_kernel_that_reads_a_parameter_block_compiles():
    compiled = Compiled(lambda x: ops.softmax(x, [1]), "cuda", symbolic=True)
    compiled(normal(9, 300))
    (program,) = (
        x.program for level in compiled.device.levels for x in level if isinstance(x, Dispatch)
    )
    ptx = nvrtc.compiled("softmax", indirect(program.kernel, program.code), "compute_80")
    assert b"st.global" in ptx and b"st.f32" not in ptx  # it knows that its pointers are global


def test_each_command_is_timed():
    compiled = Compiled(lambda x: ops.softmax(ops.matmul(x, ops.transpose(x)), [0]), "cuda")
    compiled(normal(9, 16))
    commands = [command for level in compiled.device.levels for command in level]
    times = compiled.device.stopwatch(commands).times()
    assert len(times) == len(commands) > 1 and min(times) > 0


def test_nvrtc_names_a_kernel_that_it_refuses():
    with pytest.raises(pumice.CompileError, match=r"kernel broken: .*error"):
        nvrtc.compiled("broken", b"this is no C++", "sm_90")


def test_an_old_nvrtc_is_refused(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: [12, 8])
    found = cuda.survey.__wrapped__()
    assert not found.devices and "needs NVRTC 13" in found.problems[0]


def test_the_target_follows_the_card():
    assert nvrtc.target(90) == nvrtc.HOPPER and nvrtc.target(89) == "sm_89"
    assert nvrtc.target(30) is None
    assert nvrtc.target(990).startswith("compute_")


def test_a_card_is_listed_once(monkeypatch):
    def offer(back_end, *cards):
        ids = [f"{back_end}:{i}" for i in range(len(cards))]
        found = [replace(discovery.CPU, id=x, name=y[0]) for x, y in zip(ids, cards, strict=True)]
        known = {x: y.encode() for x, y in zip(ids, cards, strict=True) if y[1:]}
        survey = mock.Mock(devices=found, identities=known)
        monkeypatch.setattr(getattr(discovery, back_end), "survey", lambda: survey)

    offer("vulkan", "A1", "A2", "B1")
    offer("cuda", "A2", "A3")
    offer("webgpu", "B", "A", "A", "C")
    assert [" ".join(x.id for x in card) for card in discovery.cards()] == [
        "vulkan:0 webgpu:1",
        "vulkan:1 cuda:0 webgpu:2",
        "vulkan:2 webgpu:0",
        "cuda:1",
        "webgpu:3",
        "cpu",
    ]


@pytest.mark.parametrize(("most", "uploads"), [(8 << 20, 0), (4 << 20, 1)])
def test_the_driver_stages_only_what_is_too_large_to_pin(monkeypatch, most, uploads):
    monkeypatch.setattr("pumice.runtime.cuda.device._MOST_STAGED", most)
    source = model("(float[n] x) => (float[2] y) { y = Gather(x, ends) }", ends=np.array([0, -1]))
    session, x = pumice.InferenceSession(source, device=devices.id_of("cuda")), normal(5 << 18)
    session.run(None, {"x": x + 1})
    real = devices.real("cuda")
    with mock.patch.object(real, "upload", wraps=real.upload) as upload:
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x[[0, -1]])
    assert upload.call_count == uploads
