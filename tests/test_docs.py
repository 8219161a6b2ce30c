"""The docs' examples run, and what they list is current."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.devices import gpu_id
from tests.support.running import model

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example(code, tmp_path):
    text = """(float[n,3,224,224] input) => (float[n,3] logits) {
        pooled = GlobalAveragePool(input)  means = Flatten(pooled)  logits = Mul(means, gains)
    }"""
    (tmp_path / "model.onnx").write_bytes(model(text, gains=np.ones(3, np.float32)))
    (tmp_path / "example.py").write_text(code, "utf-8")  # a kernel's source must be in a file
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_the_table_of_operators_is_current():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "tools/generate_operators.py"], text=True
    )
    assert (ROOT / "docs/operators.md").read_text("utf-8") == printed


@pytest.mark.parametrize("name", ["histogram", "sha3", "softmax"])
@pytest.mark.parametrize("profile", ["cpu", "gpu", "webgpu"])
def test_a_kernel_among_the_examples_checks_itself(name, profile):
    environment = {**os.environ, "PUMICE_DEVICE": "cpu" if profile == "cpu" else gpu_id(profile)}
    command = [sys.executable, ROOT / f"examples/{name}.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def printed_by(name, *arguments, cwd):
    command = [sys.executable, ROOT / f"examples/{name}.py", *arguments]
    environment = {**os.environ, "PUMICE_DEVICE": "cpu"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_digits_are_learnt(tmp_path):
    assert float(re.findall(r"([\d.]+)% of held-out", printed_by("digits", cwd=tmp_path))[-1]) >= 97


def test_a_text_is_learnt(tmp_path):
    line = "the quick brown fox jumps over the lazy dög. "
    (tmp_path / "text").write_text(line * 20, "utf-8-sig")
    printed = printed_by("characters", "text", "--steps", "50", cwd=tmp_path)
    assert printed.count(line) >= 4 and (tmp_path / "loss.png").stat().st_size
