"""Every test runs with the validation layer on, and every GPU is a `CheckedDevice`."""

import gc
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

import pumice
from pumice.onnx.recording import ModelRecorder
from pumice.runtime import background, discovery
from tests.support import arrays, cuda, devices, sweeps
from tests.support.running import collect_garbage, wait_for_dead_sessions

_FOLDER = Path(tempfile.mkdtemp(prefix="pumice-tests-"))
_LOG = _FOLDER / "validation.log"
os.environ.update(
    OMP_NUM_THREADS="1",  # in workers and their children; BLAS threads spin on others' cores
    PUMICE_CACHE_DIR=str(_FOLDER / "cache"),
    VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
    VK_KHRONOS_VALIDATION_DEBUG_ACTION="VK_DBG_LAYER_ACTION_LOG_MSG",
    VK_KHRONOS_VALIDATION_REPORT_FLAGS="error",
    VK_KHRONOS_VALIDATION_LOG_FILENAME=str(_LOG),
    VK_KHRONOS_VALIDATION_CHECK_SHADERS_CACHING="false",
)


def pytest_sessionstart():
    if not shutil.which("spirv-val"):
        pytest.exit("spirv-val is missing: run the tests with `make test`", returncode=1)
    if not shutil.which("g++"):
        pytest.exit("g++ is missing, which builds the simulated CUDA card", returncode=1)
    cuda.install(_FOLDER)
    discovery._first_warning.acquire(blocking=False)  # or whichever test came first would get it
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    if devices.id_of("vulkan") is None:
        pytest.exit("there is no Vulkan device: run the tests with `make test`", returncode=1)
    # The layer has opened its log. A child process would truncate it, so it gets standard output.
    del os.environ["VK_KHRONOS_VALIDATION_LOG_FILENAME"]
    os.environ.pop("PUMICE_DEVICE", None)


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    sweeps.mark_repetition(items)


def pytest_report_header():
    info = devices.real().info
    return f"Vulkan device: {info.name} ({info.driver})"


def pytest_unconfigure():
    shutil.rmtree(_FOLDER, ignore_errors=True)


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Many tests collect garbage. Searching all that earlier files left would take a second."""
    arrays.forget_compiled()  # what is frozen alive is never collected, nor is its device memory
    collect_garbage()
    gc.freeze()


@pytest.fixture(autouse=True)
def validation_errors():
    """Gives a function that takes the layer's new messages. Any left at the end fail the test."""
    with _LOG.open(errors="replace") as log:
        log.seek(0, os.SEEK_END)
        yield log.read
        messages = log.read()
    assert not messages, messages


@pytest.fixture(autouse=True)
def recorded_sessions(monkeypatch):
    """Their end must not fall into a later test that counts traces or bytes."""
    made, make = [], ModelRecorder.__init__
    monkeypatch.setattr(ModelRecorder, "__init__", lambda *x, **y: made.append(1) or make(*x, **y))
    yield
    if made:
        wait_for_dead_sessions()


@pytest.fixture(autouse=True)
def no_leftover_compilation():
    """Drops the variants that a test queued for later shapes, and the plans that count on them."""
    yield
    if background._jobs:
        background._jobs.clear()
        arrays.forget_compiled()


@pytest.fixture(autouse=True)
def no_lost_errors():
    """A kernel's error that the test has not seen fails it."""
    yield
    pumice.synchronize()


@pytest.fixture(params=devices.EVERYWHERE)
def device(request, monkeypatch):
    """The id of `cpu` or of the GPU, which also stands in for a small one."""
    yield from _on(request.param, monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    yield from _on("gpu", monkeypatch)


@pytest.fixture
def unchecked(monkeypatch):
    """The GPU for tests that count bytes: the checks move some of their own."""
    yield from _on("unchecked", monkeypatch)


def _on(profile, monkeypatch):
    with arrays.on(profile) as name:
        yield name
        monkeypatch.undo()  # or it would later put back what `on` has patched
