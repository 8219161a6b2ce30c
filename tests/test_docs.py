"""The docs' examples run, their links resolve, and what they list is current."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support.devices import gpu_id, id_of
from tests.support.forks import script_runner
from tests.support.language_models import write_llama
from tests.support.running import model
from tests.support.sweeps import covering, exhaustive

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
BLOCKS = [
    (page.name, code)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
]


def has_kernels(page, code):
    return page in ("kernels.md", "kernel-tutorial.md") or "@pumice.kernel" in code


@pytest.fixture(scope="module")
def run_script():
    with script_runner() as run:
        yield run


@pytest.fixture
def run_example(run_script, tmp_path):
    text = """(float[n,3,224,224] input) => (float[n,3] logits) {
        pooled = GlobalAveragePool(input)  means = Flatten(pooled)  logits = Mul(means, gains)
    }"""
    (tmp_path / "model.onnx").write_bytes(model(text, gains=np.ones(3, np.float32)))

    def run(code, **variables):
        if "model.gguf" in code:
            write_llama(tmp_path / "model.gguf")
        (script := tmp_path / "example.py").write_text(code, "utf-8")  # kernels need a source file
        done = run_script(script, **variables)
        assert done.returncode == 0, done.stderr
        assert "Validation Error" not in done.stdout, done.stdout

    return run


def test_an_example_can_fail(run_example):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_example("1 / 0")


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=page, marks=exhaustive if has_kernels(page, code) else ())
        for page, code in BLOCKS
    ],
)
def test_example(code, run_example):
    """On "auto", which is `cpu` where the only Vulkan driver is a software one."""
    run_example(code)


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=page) for page, code in BLOCKS if has_kernels(page, code)]
)
def test_kernel_example_on_vulkan(code, run_example, tmp_path):
    cache = tmp_path / "cache"
    run_example(code, PUMICE_DEVICE=id_of("vulkan"), PUMICE_CACHE_DIR=str(cache))
    assert any(cache.glob("pipelines/*")), "the driver compiled no kernel"


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings. A repeated one gets a number."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


@pytest.mark.parametrize("page", [ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [x for x in links if not re.match(r"[a-z]+:", x) and not resolves(x)] == []


def test_the_table_of_operators_is_current():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "tools/generate_operators.py"], text=True
    )
    assert (ROOT / "docs/operators.md").read_text("utf-8") == printed


@pytest.mark.parametrize("name", ["histogram", "sha3", "softmax"])
@pytest.mark.parametrize("profile", [pytest.param("cpu", marks=exhaustive), "gpu", "webgpu"])
@covering("name", "profile")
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
