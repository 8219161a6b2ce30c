"""Installs Pumice with no extras in a new environment, and runs a model outside the checkout."""

import subprocess
import tempfile
import venv
from pathlib import Path

import numpy as np
import onnx

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = '<ir_version: 10, opset_import: ["" : 21]> g (float[n] x) => (float[n] y) { y = Relu(x) }'

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    venv.create(folder / "env", with_pip=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", CHECKOUT], check=True)
    onnx.save(onnx.parser.parse_model(MODEL), folder / "relu.onnx")
    np.save(folder / "x.npy", np.float32([-1, 2, -3]))
    command = [folder / "env/bin/pumice", "run", "relu.onnx", "x.npy", "--output", "y.npz"]
    subprocess.run(command, cwd=folder, check=True)
    np.testing.assert_array_equal(np.load(folder / "y.npz")["y"], [0, 2, 0])
