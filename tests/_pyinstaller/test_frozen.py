"""A program is frozen by plain `pyinstaller app.py`, and run away from its sources."""

import os
import pkgutil
import shutil
import subprocess
import sys

import numpy as np
import pytest

from pumice.onnx import operators
from tests.support.arrays import sample
from tests.support.devices import gpu_id
from tests.support.running import model

MODEL = "(float[n,8] x) => (float[n,8] y) { product = MatMul(x, w)  y = Softmax(product) }"
SOURCES = {
    "app.py": """
import sys

import numpy as np

import pumice
import pumice.array as xp
import pumice.lang as pl
from parts import secret, square
from parts.helpers import twice


@pumice.kernel
def affine(x: pl.Tensor, out: pl.Output) -> None:
    i, j = pl.global_id(0), pl.global_id(1)
    if i < x.shape[0] and j < x.shape[1]:
        out[i, j] = square(twice(x[i, j])) + 1


def compute(device):
    host = np.load("x.npy")
    x = xp.asarray(host, device=device)
    affine.launch(x, out := xp.empty_like(x), groups=x.shape, group=(1, 1))
    (y,) = pumice.InferenceSession("model.onnx", device=device).run(None, {"x": host})
    sums = pumice.jit(xp.tanh)(x * 2).sum(0)
    np.savez("results.npz", model=y, array=np.asarray(sums), kernel=np.asarray(out))


def operators():
    pumice.InferenceSession, pumice.onnx.backend, pumice.onnx.operator
    print(*sys.modules)


def cuda():
    from pumice.runtime.cuda import device, nvrtc

    x = xp.zeros((2, 2), xp.float32)
    print(len(nvrtc.image("affine", affine.source("cuda", x, x, group=(1, 1)).encode(), "sm_90")))


def hidden():
    out = xp.zeros(1, xp.float32, device="cpu")
    secret.fill.launch(out, groups=1, group=1)
    print(out)


globals()[sys.argv[1]](*sys.argv[2:])
""",
    "parts/__init__.py": """
from pumice.lang import function


@function
def square(x):
    return x * x
""",
    "parts/helpers.py": """
import pumice.lang as pl


@pl.function
def twice(x):
    return x + x
""",
    "parts/compat.py": "import pumice as gpu\nimport pumice.lang as pl\n",
    "parts/secret.py": """
from parts.compat import gpu, pl


@gpu.kernel
def fill(out: pl.Output) -> None:
    out[0] = 1
""",
}
# Optional imports of Pumice's dependencies, which would only make freezing slow.
HEAVY = ("torch", "scipy", "matplotlib", "PIL", "onnxruntime", "pytest", "setuptools", "tkinter")
HEAVY += ("pip", "jinja2", "tornado", "yaml", "psutil", "charset_normalizer", "distutils")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sources, shipped = (tmp_path_factory.mktemp(name) for name in ("sources", "shipped"))
    (sources / "parts").mkdir()
    for name, text in SOURCES.items():
        (sources / name).write_text(text)
    command = [sys.executable, "-m", "PyInstaller", "app.py", "--distpath", shipped]
    command += [f"--exclude-module={name}" for name in HEAVY]
    environment = {**os.environ, "PYINSTALLER_CONFIG_DIR": str(sources / "config")}
    done = subprocess.run(command, cwd=sources, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(sources)
    yield shipped / "app/app"
    shutil.rmtree(shipped)


def run(program, folder, *arguments):
    """With an empty cache, so that every kernel is compiled."""
    environment = {**os.environ, "PUMICE_CACHE_DIR": str(folder / "cache")}
    command = [program, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("profile", ["gpu", "webgpu"])
def test_a_model_an_array_and_a_kernel(profile, program, tmp_path):
    x, w = sample((5, 8)), sample((8, 8))
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "model.onnx").write_bytes(model(MODEL, w=w))
    done = run(program, tmp_path, "compute", gpu_id(profile))
    assert done.returncode == 0, done.stderr
    powers = np.exp(x @ w)
    expected = {
        "model": powers / powers.sum(1, keepdims=True),
        "array": np.tanh(x * 2).sum(0),
        "kernel": 4 * x * x + 1,
    }
    with np.load(tmp_path / "results.npz") as results:
        for name, wanted in expected.items():
            np.testing.assert_allclose(results[name], wanted, rtol=1e-4, atol=1e-5)
    assert any((tmp_path / "cache").rglob("kernels/*"))


def test_it_has_every_operator(program, tmp_path):
    done = run(program, tmp_path, "operators")
    families = pkgutil.walk_packages(operators.__path__, f"{operators.__name__}.")
    assert {x.name for x in families} <= {*done.stdout.split()}, done.stderr


def test_it_compiles_for_cuda(program, tmp_path):
    done = run(program, tmp_path, "cuda")
    assert done.returncode == 0 and int(done.stdout) > 0, done.stderr


def test_only_the_sources_of_kernels_are_shipped(program):
    shipped = {x.name for x in (program.parent / "_internal/parts").iterdir()}
    assert shipped == {"__init__.py", "helpers.py"}


def test_a_kernel_that_the_hook_misses_says_what_to_do(program, tmp_path):
    done = run(program, tmp_path, "hidden")
    assert "--add-data parts/secret.py:parts" in done.stderr
