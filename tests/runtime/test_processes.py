"""Finding devices, and starting and ending the process."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from pumice.runtime import discovery
from pumice.runtime.vulkan import diagnosis
from pumice.runtime.vulkan.instance import VulkanSurvey
from tests.support import devices

NO_DRIVER = {"VK_DRIVER_FILES": os.devnull, "VK_INSTANCE_LAYERS": ""}
PRELUDE = """
import os, threading, numpy as np, pumice
from tests.support.running import model
source = model("(float[n] x) => (float[n] y) { y = Softmax(x) }")
feeds = {"x": np.zeros(4, np.float32)}
"""


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | {"PUMICE_DEVICE": devices.gpu_id()} | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0 and "VUID" not in done.stdout, done.stdout + done.stderr
    return done


def test_exit_with_live_sessions_and_a_busy_daemon_thread():
    done = python("""
        session = pumice.InferenceSession(source)
        print(*session.run(None, feeds)[0])
        def spin():
            try:
                while True:
                    session.run(None, feeds)
            except pumice.DeviceError:
                pass
        threading.Thread(target=spin, daemon=True).start()
    """)
    assert "0.25 0.25 0.25 0.25" in done.stdout
    assert "Traceback" not in done.stderr


def test_a_thread_can_compile_after_the_main_one_has_ended():
    done = python("""
        session = pumice.InferenceSession(source)
        def late():
            threading.main_thread().join()
            print(*session.run(None, feeds)[0])
        threading.Thread(target=late).start()
    """)
    assert "0.25 0.25 0.25 0.25" in done.stdout


def test_a_forked_worker_is_told_what_to_do():
    done = python("""
        session, large = pumice.InferenceSession(source), {"x": np.zeros(2**21, np.float32)}
        session.run(None, large)
        if not (child := os.fork()):
            attempts = lambda: session.run(None, large), lambda: pumice.InferenceSession(source)
            for attempt in attempts:
                try:
                    attempt()
                except pumice.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        print(*session.run(None, feeds)[0])
    """)
    assert done.stdout.count('"spawn" method') == 2
    assert "0.25 0.25 0.25 0.25" in done.stdout


def test_a_worker_that_is_forked_while_a_bucket_is_prepared_can_close_the_session():
    python("""
        import signal
        from pumice.execution.executor import gpu, replays
        gpu._LEAST_AHEAD, inside, forked = 0, threading.Event(), threading.Event()
        replays.Bucket.warm = lambda *_: (inside.set(), forked.wait(60))
        session = pumice.InferenceSession(source)
        for size in (9, 14):
            session.run(None, {"x": np.zeros(size, np.float32)})
        assert inside.wait(60)
        if not (child := os.fork()):
            signal.alarm(20)
            session.close()
            os._exit(0)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_pipelines_are_cached_on_disk_and_damage_costs_only_time(tmp_path):
    script = "print(*pumice.InferenceSession(source).run(None, feeds)[0])"
    python(script, PUMICE_CACHE_DIR=str(tmp_path))
    (entry,) = tmp_path.glob("pipelines/*")
    written = entry.stat().st_mtime_ns
    python(script, PUMICE_CACHE_DIR=str(tmp_path))
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(b"damaged" * 20)
    assert "0.25 0.25" in python(script, PUMICE_CACHE_DIR=str(tmp_path)).stdout
    assert b"damaged" not in entry.read_bytes()


def test_with_no_gpu_auto_warns_once_and_runs_on_the_cpu():
    script = """
        import warnings
        warnings.simplefilter("always")
        for device in ("cpu", "auto", "auto"):
            session = pumice.InferenceSession(source, device=device)
            print(session.device.id, session.run(None, feeds)[0][0])
    """
    done = python(script, PUMICE_DEVICE="", **NO_DRIVER)
    assert done.stdout.splitlines() == ["cpu 0.25"] * 3
    assert done.stderr.count("found no GPU") == 1


def test_auto_prefers_the_faster_back_end_then_a_discrete_gpu_and_never_a_software_one(monkeypatch):
    monkeypatch.setattr(discovery, "_PREFERRED", devices.PREFERRED)

    def offer(back_end, *kinds, features=()):
        info = replace(discovery.CPU, features=frozenset(features))
        found = [replace(info, id=f"{back_end}:{i}", kind=kind) for i, kind in enumerate(kinds)]
        monkeypatch.setattr(
            getattr(discovery, back_end), "survey", lambda: mock.Mock(devices=found)
        )
        return discovery.resolve("auto").id

    offer("vulkan", "software")
    offer("cuda")
    assert offer("webgpu", "software") == "cpu"
    assert offer("cuda", "discrete") == "cuda:0"
    assert offer("webgpu", "discrete") == "webgpu:0"
    assert offer("vulkan", "software", "integrated") == "vulkan:1"
    assert offer("vulkan", "software", "integrated", "discrete") == "vulkan:2"
    assert offer("cuda", "discrete", features=["subgroup matrices"]) == "cuda:0"
    monkeypatch.setenv("PUMICE_DEVICE", "vulkan:0")
    assert (discovery.resolve("auto").id, discovery.resolve("cpu").id) == ("vulkan:0", "cpu")


@pytest.mark.parametrize(
    ("has_loader", "files", "capabilities", "advice", "not_advised"),
    [
        (False, [], None, "apt install libvulkan1", "mesa-vulkan-drivers"),
        (True, [], None, "mesa-vulkan-drivers", "libvulkan1"),
        (True, ["dri/renderD128"], None, "usermod -aG render", "shows no GPU"),
        (True, ["nvidia0"], "compute,utility", "CAPABILITIES=graphics", "usermod"),
        (True, ["nvidia0"], "all", "install the full driver", "CAPABILITIES"),
    ],
)
def test_a_missing_gpu_is_explained(
    tmp_path, monkeypatch, has_loader, files, capabilities, advice, not_advised
):
    (tmp_path / "dri").mkdir()
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(diagnosis, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(os, "access", lambda *_: False)
    variables = {"NVIDIA_DRIVER_CAPABILITIES": capabilities} if capabilities else {}
    with mock.patch.dict(os.environ, variables, clear=True):
        explanation = " ".join(diagnosis.explain_absence(VulkanSurvey(has_loader)))
    assert advice in explanation and not_advised not in explanation


def test_a_large_result_is_each_process_s_own_after_a_fork():
    done = python("""
        double = pumice.InferenceSession(model("(float[n] x) => (float[n] y) { y = Add(x, x) }"))
        run = lambda value: double.run(None, {"x": np.full(2**19, value, np.float32)})[0]
        result, (ready, go) = run(1), os.pipe()
        if not (child := os.fork()):
            os.read(ready, 1)
            print(*np.unique(result), flush=True)
            os._exit(0)
        result[:] = 0
        del result
        print(*np.unique(run(2)), flush=True)
        os.write(go, b"!")
        assert os.waitpid(child, 0)[1] == 0
        held = pumice.stats()["device_bytes"]
        for _ in range(3):
            os.waitpid(os.fork() or os._exit(0), 0)
            run(3)
        assert pumice.stats()["device_bytes"] < held + 2**20
    """)
    assert done.stdout.split()[-2:] == ["4.0", "2.0"]
