"""A session on several devices, within a limit, closed, and pickled."""

import gc
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest

import pumice
import pumice.array as xp
from pumice.execution.executor.cpu import CpuExecutor
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.partition import placement
from tests.support import devices
from tests.support.running import (
    assert_close,
    collect_garbage,
    model,
    normal,
    reference,
    wait_for_dead_sessions,
)

WIDTH, LAYER = 256, 256 * 256 * 4  # and the bytes of one layer's weights


def layers(name, source, count):
    nodes, weights = "", {}
    for i in range(count):
        weights[f"{name}w{i}"] = normal(WIDTH, WIDTH, seed=ord(name) + i) / 16
        nodes += f"{name}p{i} = MatMul({source}, {name}w{i}) {name}t{i} = Tanh({name}p{i}) "
        nodes += f"{name}{i} = Add({name}t{i}, {source}) "
        source = f"{name}{i}"
    return nodes, weights


def chain(count=6):
    nodes, weights = layers("a", "x", count)
    outputs = f"float[n,{WIDTH}] a{count - 1}, float[n,{WIDTH}] a0"
    return model(f"(float[n,{WIDTH}] x) => ({outputs}) {{ {nodes} }}", **weights)


def ids():
    return [devices.id_of("vulkan"), devices.id_of("webgpu"), "cpu"]


def agrees(session, source, rows):
    feeds = {"x": normal(rows, WIDTH)}
    for pair in zip(session.run(None, feeds), reference(source, feeds), strict=True):
        assert_close(*pair, 1e-5)


def stages(session, rows=5):
    return session._report({"x": normal(rows, WIDTH)}).stages


def held():
    collect_garbage()
    return pumice.stats()["device_bytes"]


@pytest.mark.parametrize(("count", "limit"), [(2, 3.5 * LAYER), (3, 2.5 * LAYER)])
def test_a_limit_forces_a_split(count, limit):
    before = held()
    session = pumice.InferenceSession(chain(), device=ids()[:count], memory_limit=int(limit))
    for rows in (5, 1, 7):
        agrees(session, chain(), rows)
    found = stages(session)
    assert sorted(x.device for x in found) == sorted(ids()[:count])
    assert [x.taken_bytes for x in found] == [0] + [5 * WIDTH * 4] * (count - 1)
    assert held() - before <= 2 * limit


def test_a_model_that_fits_stays_on_the_fastest():
    with mock.patch.object(placement, "_CPU_RATE", 1e6):
        session = pumice.InferenceSession(chain(), device=["cpu", ids()[0]])
        assert [x.device for x in stages(session)] == ids()[:1]


def test_a_larger_shape_is_placed_anew():
    gpu = ids()[0]
    with mock.patch.object(placement, "_CPU_RATE", 1e6):
        session = pumice.InferenceSession(
            chain(), device=[gpu, "cpu"], memory_limit={gpu: 7 * LAYER}
        )
        for rows, count in ((5, 1), (200, 2), (5, 1)):
            agrees(session, chain(), rows)
            assert len(stages(session, rows)) == count


def test_independent_parts_run_at_once():
    (left, first), (right, second) = layers("a", "x", 3), layers("b", "x", 3)
    text = f"(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ {left} {right} y = Mul(a2, b2) }}"
    source = model(text, **first, **second)
    session = pumice.InferenceSession(source, device=ids()[:2], memory_limit=5 * LAYER)
    assert [x.wave for x in stages(session, 20)] == [0, 0, 1]
    meeting, run, calls = threading.Barrier(2, timeout=60), GpuExecutor.run, []

    def waiting(*arguments):
        calls.append(arguments[0].info.id)
        if len(calls) <= 2:
            meeting.wait()
        return run(*arguments)

    with mock.patch.object(GpuExecutor, "run", waiting):
        agrees(session, source, 20)
    assert sorted(calls[:2]) == ids()[:2]


def test_what_depends_on_data_and_stays_on_the_device():
    nodes, weights = layers("a", "x", 2)
    more, others = layers("b", "kept", 2)
    text = f"""(float[n,{WIDTH}] x) => (float[m,{WIDTH}] b1, int64[2] shape, float[n,{WIDTH}] x) {{
        {nodes} sums = ReduceSum<keepdims=0>(a1, one)  chosen = Greater(sums, zero)
        kept = Compress<axis=0>(a1, chosen)  shape = Shape(kept)  {more}
    }}"""
    source = model(text, one=np.array([1]), zero=np.float32(0), **weights, **others)
    session = pumice.InferenceSession(source, device=ids()[:2], memory_limit=int(2.7 * LAYER))
    agrees(session, source, 9)
    assert {x.device for x in stages(session, 9)} == set(ids()[:2])
    x = session.run_on_device(None, {"x": normal(9, WIDTH)})[0]
    assert_close(session.run(None, {"x": x})[0], reference(source, {"x": x.numpy()})[0], 1e-5)


@pytest.mark.parametrize(
    ("names", "limit", "rows", "message"),
    [
        (slice(1), 5 * LAYER, 2, r"needs 1\.5 MiB.*may use 1\.2 MiB \(memory_limit\).*quantised"),
        (slice(1), 7 * LAYER, 900, r"1\.5 MiB of it for weights.*smaller inputs"),
        (slice(2, 3), 5 * LAYER, 2, r"cpu needs 1\.5 MiB"),
        (slice(2), 2 * LAYER, 2, r"needs 1\.5 MiB for weights.*No split fits.*512\.0 KiB"),
    ],
)
def test_what_is_too_large_raises_before_it_allocates(names, limit, rows, message):
    session = pumice.InferenceSession(chain(), device=ids()[names], memory_limit=limit)
    before = held(), pumice.stats()["bytes_uploaded"]
    with pytest.raises(pumice.OutOfMemoryError, match=message):
        session.run(None, {"x": normal(rows, WIDTH)})
    assert (held(), pumice.stats()["bytes_uploaded"]) == before


def test_the_drivers_budget_is_kept():
    device = pumice.runtime.discovery.vulkan.survey().open(ids()[0])
    session = pumice.InferenceSession(chain(), device=ids()[0])
    assert 0 < device.room() < 2**50
    with (
        mock.patch.object(device, "room", lambda: LAYER),
        pytest.raises(MemoryError, match="driver"),
    ):
        session.run(None, {"x": normal(2, WIDTH)})
    with (
        mock.patch.object(device._physical, "free_bytes", lambda: [LAYER] * 16),
        pytest.raises(MemoryError, match="no room for another 80"),
    ):
        device.allocate(80 << 20, pumice.runtime.device.Place.DEVICE)
    agrees(session, chain(), 2)


def test_threads_take_turns_where_memory_is_short():
    before, limit, peaks = held(), 8 * LAYER, []
    session = pumice.InferenceSession(chain(), device=ids()[0], memory_limit=limit)

    def call(rows):
        agrees(session, chain(), rows)
        peaks.append(pumice.stats()["device_bytes"])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, np.random.default_rng(0).integers(1, 80, 36)))
    assert max(peaks) - before <= limit


def test_copies_serve_calls_at_once():
    session = pumice.InferenceSession(chain(2), device=ids()[:2], replicate=True)
    meeting, run, used = threading.Barrier(2, timeout=60), GpuExecutor.run, []

    def waiting(*arguments):
        used.append(arguments[0].info.id)
        meeting.wait()
        return run(*arguments)

    for lane in session._replicas:  # so that both are traced
        with mock.patch.object(session, "_replicas", [lane]):
            kept = session.run_on_device(None, {"x": normal(3, WIDTH)})[0]
    with mock.patch.object(GpuExecutor, "run", waiting), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rows: agrees(session, chain(2), rows), [3, 3]))
    assert sorted(used) == ids()[:2]
    assert session.run_on_device(None, {"x": kept})[0].device == kept.device == ids()[1]


@pytest.mark.parametrize("count", [1, 2])
def test_closing_gives_memory_back_at_once(count):
    before, limit = held(), None if count == 1 else 4 * LAYER
    gc.disable()
    try:
        with pumice.InferenceSession(chain(), device=ids()[:count], memory_limit=limit) as session:
            agrees(session, chain(), 4), agrees(session, chain(), 1)
            result = session.run_on_device(["a0"], {"x": normal(1, WIDTH)})[0]
        assert pumice.stats()["device_bytes"] - before == WIDTH * 4
    finally:
        gc.enable()
    assert_close(result.numpy(), reference(chain(), {"x": normal(1, WIDTH)})[1], 1e-5)
    session.close()
    with pytest.raises(pumice.InputError, match="closed"):
        session.run(None, {"x": normal(1, WIDTH)})


@pytest.mark.parametrize("node", ["ReduceSum(x, one)", "Transpose(x)"])
@pytest.mark.parametrize("widths", [(50, 200_000, 50), (200_000,)], ids=str)
def test_an_input_that_outgrows_the_gpu_goes_to_cpu(node, widths):
    source = model(f"(float[n,m] x) => (float[a,b] y) {{ y = {node} }}", one=[1])
    session = pumice.InferenceSession(source, device=ids()[::2], memory_limit={ids()[0]: 2**20})
    with mock.patch.object(placement, "_CPU_RATE", 1e6):
        for width in widths:
            feeds = {"x": abs(normal(4, width))}
            assert_close(session.run(None, feeds)[0], reference(source, feeds)[0], 1e-5)


def test_the_limit_of_cpu_counts_the_weights_on_both_sides_of_a_round_trip():
    (first, early), (second, late) = layers("a", "x", 2), layers("b", "kept", 2)
    choice = "s = ReduceSum<keepdims=0>(a1, one) c = Greater(s, z) kept = Compress<axis=0>(a1, c)"
    text = f"(float[n,{WIDTH}] x) => (float[m,{WIDTH}] b1) {{ {first} {choice} {second} }}"
    source = model(text, one=[1], z=np.float32(0), **early, **late)
    agrees(pumice.InferenceSession(source, device="cpu", memory_limit=5 * LAYER), source, 9)
    with pytest.raises(pumice.OutOfMemoryError, match=r"1.0 MiB of it for w.*more devices$"):
        agrees(pumice.InferenceSession(source, device="cpu", memory_limit=3 * LAYER), source, 9)


def test_the_arrays_of_a_split_session_go_together(monkeypatch):
    session = pumice.InferenceSession(chain(), device=ids()[:2], memory_limit=4 * LAYER)
    x = xp.asarray(values := normal(5, WIDTH), device=ids()[0])
    last, first = session.run(None, {"x": x})
    assert_close(np.asarray(last + first), sum(reference(chain(), {"x": values})), 1e-5)
    with pytest.raises(pumice.UnsupportedError, match="on one device"):
        session.run(None, {"x": x}, weights={})
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    agrees(pickle.loads(pickle.dumps(session)), chain(), 2)


@pytest.mark.parametrize("closes", [True, False])
def test_a_session_that_was_recorded_leaves_nothing_behind(closes, unchecked):
    session = pumice.InferenceSession(chain(), device=unchecked)
    np.asarray(session.run(None, {"x": normal(2, WIDTH)}, weights={})[0])
    alive, before = weakref.ref(session._model), held()
    if closes:
        session.close()
    else:
        del session
        wait_for_dead_sessions()
    assert held() <= before - 6 * LAYER and alive() is None


@pytest.mark.parametrize("executor", [CpuExecutor, GpuExecutor])
def test_a_signal_handler_may_close_the_session_that_it_interrupts(executor, monkeypatch):
    before, name = held(), "_execute" if executor is CpuExecutor else "ran"
    session = pumice.InferenceSession(
        chain(), device="cpu" if executor is CpuExecutor else ids()[0]
    )
    usual, old = getattr(executor, name), signal.signal(signal.SIGUSR1, lambda *_: session.close())
    monkeypatch.setattr(executor, name, lambda *x: signal.raise_signal(signal.SIGUSR1) or usual(*x))
    agrees(session, chain(), 3)
    signal.signal(signal.SIGUSR1, old)
    assert held() == before
    with pytest.raises(pumice.InputError, match="closed"):
        agrees(session, chain(), 3)


def test_closing_waits_for_a_call(monkeypatch):
    session, usual, order = pumice.InferenceSession(chain(), device="cpu"), CpuExecutor.run, []
    closer = threading.Thread(target=lambda: session.close() or order.append("closed"))

    def run(*arguments):
        closer.start()
        closer.join(0.1)
        order.append("ran")
        return usual(*arguments)

    monkeypatch.setattr(CpuExecutor, "run", run)
    agrees(session, chain(), 3)
    closer.join()
    assert order == ["ran", "closed"]


def test_a_pickled_session_opens_on_the_default_device(tmp_path, monkeypatch):
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    (path := tmp_path / "model.onnx").write_bytes(source := chain(2))
    onnx.save(onnx.load(path), apart := tmp_path / "apart.onnx", save_as_external_data=True)
    sessions = [pumice.InferenceSession(x, device=ids()[0]) for x in (source, path, apart)]
    pickled = [*map(pickle.dumps, sessions)]
    path.unlink()
    for twin in map(pickle.loads, pickled):
        assert twin.device.id == "cpu"
        agrees(twin, source, 3)
    with pytest.raises(pumice.ModelError, match="no longer the file"):
        pickle.dumps(sessions[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": []}, "a list of ids"),
        ({"device": ["cpu", 0]}, "a list of ids"),
        ({"device": ["cpu", "cpu"]}, "named twice"),
        ({"device": "cpu", "memory_limit": "2 GiB"}, "number of bytes"),
        ({"device": "cpu", "memory_limit": 0}, "number of bytes"),
        ({"device": "cpu", "memory_limit": {"vulkan:7": 9}}, "names 'vulkan:7'"),
        ({"device": "cpu", "replicate": "no"}, "True or False"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(pumice.InputError, match=message):
        pumice.InferenceSession(chain(1), **options)
