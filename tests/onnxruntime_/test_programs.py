"""`install()` and `pumice exec`, each in a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pumice
from tests.support import devices
from tests.support.running import model

EXEC = ("-m", "pumice", "exec")
NO_GPU = {"VK_DRIVER_FILES": os.devnull, "VK_ICD_FILENAMES": os.devnull}
NO_GPU |= {"CUDA_VISIBLE_DEVICES": "", "PUMICE_DEVICE": ""}
WHERE = """
def where(path="m.onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert session.run(None, {"x": [1.0, -2.0]})[0].tolist() == [-1, 2]
    options = session.get_provider_options()
    return options.get("PumiceExecutionProvider", {}).get("device", "real")
"""
# As if onnxruntime were not installed: the standard finder sees neither it nor its metadata.
HIDE = """
import sys
from importlib.machinery import PathFinder

class Blind(PathFinder):
    @classmethod
    def find_spec(cls, name, *rest):
        return None if name == "onnxruntime" else PathFinder.find_spec(name, *rest)

    @staticmethod
    def find_distributions(*context):
        return (d for d in PathFinder.find_distributions(*context) if d.name != "onnxruntime")

sys.meta_path[sys.meta_path.index(PathFinder)] = Blind
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Writes `code` to app/main.py, and runs Python with `arguments`."""
    monkeypatch.chdir(tmp_path)
    for name in ("m.onnx", "vad.onnx"):
        Path(name).write_bytes(model("(float[2] x) => (float[2] y) { y = Neg(x) }"))
    Path("app").mkdir(), Path("hide").mkdir()
    Path("hide/sitecustomize.py").write_text(HIDE)
    monkeypatch.setenv("PUMICE_DEVICE", "cpu")
    monkeypatch.setenv("PYTHONPATH", str(Path(pumice.__file__).parents[1]), prepend=os.pathsep)

    def run(code, *arguments, has_real=True, status=0, **variables):
        Path("app/main.py").write_text(WHERE + textwrap.dedent(code))
        if not has_real:
            variables["PYTHONPATH"] = f"{tmp_path / 'hide'}{os.pathsep}{os.environ['PYTHONPATH']}"
        done = subprocess.run(
            [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.mark.parametrize("has_real", [True, False])
@pytest.mark.parametrize("way", ["install", "exec"])
def test_every_way_of_importing(python, has_real, way):
    first = "import pumice.onnxruntime; pumice.onnxruntime.install()" if way == "install" else ""
    code = f"""
        {first}
        import importlib.metadata, importlib.util
        assert importlib.util.find_spec("onnxruntime")
        version = importlib.metadata.version("onnxruntime")
        from onnxruntime.capi.onnxruntime_pybind11_state import NoSuchFile
        import onnxruntime.capi._pybind_state as C
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        import onnxruntime, pumice.onnxruntime
        assert onnxruntime is pumice.onnxruntime and onnxruntime.__version__ == version
        assert InferenceSession is onnxruntime.InferenceSession and C.NoSuchFile is NoSuchFile
        assert hasattr(onnxruntime, "SparseTensor") == {has_real}
        try:
            where("missing.onnx")
        except NoSuchFile:
            print(where())
    """
    done = python(code, *EXEC * (way == "exec"), "app/main.py", has_real=has_real)
    assert (done.stdout, done.stderr) == ("cpu\n", "")


def test_install_after_the_real_one_keeps_its_tools(python):
    code = """
        import onnxruntime, pumice.onnxruntime
        print(where())
        pumice.onnxruntime.install()
        pumice.onnxruntime.install(exclude=["va?.onnx"])
        print(where(), where("vad.onnx"))
        from onnxruntime import datasets
        from onnxruntime.quantization import quantize_dynamic
        quantize_dynamic("m.onnx", "q.onnx")
        print(where("q.onnx"))
    """
    assert python(code, "app/main.py").stdout.split() == ["real", "cpu", "real", "cpu"]


@pytest.mark.parametrize(
    ("first", "command"),
    [
        ("", EXEC),
        ("import pumice.onnxruntime as ort; ort.install(); ort.install()", ()),
        (
            "import pumice.onnxruntime as ort\n"
            "assert ort.InferenceSession('m.onnx').get_providers() == ['CPUExecutionProvider']",
            (),
        ),
    ],
)
def test_without_a_gpu_the_real_one_works_and_that_is_said_once(python, first, command):
    done = python(f"{first}\nprint(where(), where())", *command, "app/main.py", **NO_GPU)
    assert done.stdout == "real real\n"
    assert done.stderr.count("leaves the work to onnxruntime") == 1


def test_without_a_gpu_or_the_real_one(python):
    done = python("print(where())", *EXEC, "app/main.py", has_real=False, **NO_GPU)
    assert done.stdout == "cpu\n" and "runs on the CPU" in done.stderr
    done = python("", *EXEC, "--exclude", "*", "app/main.py", has_real=False, status=1)
    assert done.stderr.startswith("error: excluded models need the real onnxruntime")


def test_workers_get_the_stand_in_and_its_options(python):
    code = """
        import multiprocessing, sys
        assert "numpy" not in sys.modules
        import onnxruntime
        from pumice.onnxruntime.routing import settings
        assert settings.precision == "half"
        if __name__ == "__main__":
            for method in {"spawn", "fork"} & {*multiprocessing.get_all_start_methods()}:
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.map(where, ["m.onnx", "vad.onnx"]))
    """
    device = devices.gpu_id()
    options = ("--device", device, "--precision", "half", "--exclude", "vad*", "--exclude", "x")
    assert {*python(code, *EXEC, *options, "app/main.py").stdout.splitlines()} == {f"{device} real"}


def test_threads_that_import_at_once_all_get_the_stand_in(python):
    code = """
        import sys, threading, time

        def latecomer():
            while "onnxruntime.capi" not in sys.modules:
                time.sleep(0.001)
            print(where())

        thread = threading.Thread(target=latecomer)
        thread.start()
        import onnxruntime
        thread.join()
    """
    assert python(code, *EXEC, "app/main.py").stdout == "cpu\n"


@pytest.mark.parametrize("target", [("app/main.py",), ("-m", "app.main")])
def test_a_program_runs_as_under_python(python, target):
    code = """
        import sys, warnings
        print(__name__, sys.argv, sys.path, sys.stdout.errors)
        warnings.warn("mine")
        open("missing")
    """
    arguments = (*target, "--help", "-m", "--", "--device", "x")
    plain, ours = (python(code, *command, *arguments, status=1) for command in ((), EXEC))
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)


def test_exit_statuses(python):
    python("raise SystemExit(7)", *EXEC, "app/main.py", status=7)
    assert "nowhere" in python("", *EXEC, "--device", "nowhere", "app/main.py", status=1).stderr


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_reaches_the_program(python):
    code = "import time\nprint(flush=True)\ntime.sleep(60)"
    Path("wait.py").write_text(code)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a job in the background inherits SIG_IGN

    with subprocess.Popen(
        [sys.executable, *EXEC, "wait.py"], preexec_fn=interruptible, **pipes
    ) as p:
        p.stdout.readline()
        p.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in p.communicate()[1]
    assert p.returncode == -signal.SIGINT
