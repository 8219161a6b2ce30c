import itertools
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from PIL import Image

from pumice.execution.executor.profiling import measure_ceilings
from pumice.runtime import cache
from pumice.runtime.device import Program, Statistics
from tests.support import devices
from tests.support.running import assert_close, model, normal

A, B = normal(3, 4), normal(4)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def model_and_inputs(pumice):
    text = "(float[n,4] a, float[4] b) => (float[n,4] y) { d = Sub(a, b)  y = Relu(d) }"
    Path("m.onnx").write_bytes(model(text))
    np.save("a.npy", A), np.save("b.npy", B), np.savez("both.npz", b=B, a=A)


@pytest.mark.parametrize(
    "files",
    [
        "a.npy b.npy",
        "b=b.npy a.npy",
        "both.npz",
        "a=both.npz b.npy",
        "plain.npz",
        "k=1.npy b.npy",
        "wide.npz",
    ],
)
def test_run_matches_files_to_inputs(pumice, files):
    np.savez("plain.npz", A, B), np.save("k=1.npy", np.asfortranarray(A.astype(">f4")))
    np.savez_compressed("wide.npz", a=A.astype(np.float64), b=B.astype(">f8"))
    assert "y: float32[3, 4]" in pumice(f"run m.onnx {files} --output out.npz")
    assert_close(np.load("out.npz")["y"], np.maximum(A - B, 0))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run none.onnx a.npy", "'none.onnx' does not exist"),
        ("run a.npy a.npy", "a.npy is not an ONNX model"),
        ("run m.onnx a.npy none.npy", "'none.npy' does not exist"),
        ("run m.onnx a.npy", "no value was given for input 'b'"),
        ("run m.onnx b.npy a.npy", "input 'a' must be float32 [n, 4], got float32 [4]"),
        ("run m.onnx c=a.npy", "no input 'c'; it has 'a', 'b'"),
        ("run m.onnx both.npz a.npy", "too many inputs"),
        ("run m.onnx both.npz a=a.npy", "'a' is given twice"),
        ("run m.onnx short.npy b.npy", "cannot read 'short.npy'"),
        ("run m.onnx objects.npy b.npy", "Python objects"),
        ("run m.onnx b.png b.npy", "float32 [n, 4], which is no image"),
        ("run m.onnx m.onnx b.npy", "it takes a .npy or .npz file, not 'm.onnx'"),
        ("run m.onnx a.npy huge.npy", "input 'b' is float32, which cannot hold 1e+300"),
        ("run m.onnx a.npy whole.npy", "input 'b' must be float32 [4], got uint8 [4]"),
        ("run open.onnx b.png", "--layout chw or --layout hwc"),
        ("run open.onnx m.onnx --layout chw", "is no readable image"),
        ("run m.onnx both.npz --output out.npy", "must be a .npz file"),
        ("run m.onnx both.npz --scale nan", "--scale takes numbers"),
        ("run m.onnx both.npz --device cuda:3", "no device 'cuda:3'"),
        ("run m.onnx both.npz --output both.npz", "would overwrite"),
        ("run m.onnx both.npz --output no/out.npz", "folder that exists"),
        ("run m.onnx both.npz --mean 1;2", "--mean takes numbers"),
        ("run hf:model.onnx", "hf:owner/repo/file.onnx"),
        ("bench m.onnx --size m=3", "a name among ['n']"),
    ],
)
def test_a_mistake_is_one_line(pumice, line, message):
    Path("short.npy").write_bytes(Path("a.npy").read_bytes()[:-5])
    Image.fromarray(PIXELS).save("b.png")
    Path("open.onnx").write_bytes(model("(float[n,h,w,c] x) => (float[n,h,w,c] y) { y = Neg(x) }"))
    np.save("objects.npy", np.array([{}]))
    np.save("huge.npy", [np.inf, np.nan, 1e300, 0]), np.save("whole.npy", np.ones(4, np.uint8))
    (error,) = pumice(line, status=1).splitlines()
    assert error.startswith("error: ") and message in error


@pytest.mark.filterwarnings("always")
def test_an_array_file_that_goes_on_after_its_array(pumice):
    Path("two.npy").write_bytes(Path("a.npy").read_bytes() * 2)
    Path("text.npy").write_bytes(Path("a.npy").read_bytes().replace(b"\n", b"\r\n"))
    assert "longer than its header" in pumice("run m.onnx text.npy b.npy", status=1)
    assert "the first is used" in pumice("run m.onnx two.npy b.npy")


@pytest.mark.filterwarnings("always")
def test_options_for_pictures_are_not_ignored_in_silence(pumice):
    assert "do nothing" in pumice("run m.onnx both.npz --mean 0.5")
    assert "do nothing" not in pumice("run m.onnx both.npz")


def test_integers_of_another_width_are_taken_if_they_fit(pumice):
    Path("i.onnx").write_bytes(model("(int32[n] x) => (int32[n] y) { y = Neg(x) }"))
    np.save("fit.npy", [-5, 2**31 - 1]), np.save("over.npy", np.uint32([5, 2**31]))
    assert "values: 5, -2147483647" in pumice("run i.onnx fit.npy")
    assert "int32, which cannot hold 2147483648" in pumice("run i.onnx over.npy", status=1)


def test_the_installed_command_prints_no_traceback(tmp_path):
    command = [sys.executable, "-m", "pumice", "run", tmp_path / "none.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1


def test_a_hub_model_brings_its_weights(pumice):
    source = onnx.load_from_string(model("(float[4] b) => (float[3,4] y) { y = Add(a, b) }", a=A))
    Path("remote").mkdir(), Path("local").mkdir()
    onnx.save(
        source, "remote/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )

    def download(repository, file):
        assert (repository, Path(file).parent.name) == ("owner/repo", "onnx")
        return Path("remote", Path(file).name).rename(Path("local", Path(file).name))

    with mock.patch("huggingface_hub.hf_hub_download", download):
        pumice("run hf:owner/repo/onnx/m.onnx b.npy --output out.npz")
        assert "cannot download" in pumice("run hf:owner/repo/onnx/other.onnx", status=1)
    assert_close(np.load("out.npz")["y"], A + B)


def test_names_from_a_model_stay_text(pumice):
    name = "[bold]\x1b[31m/../y"
    proto = onnx.load("m.onnx")
    proto.graph.node[1].output[0] = proto.graph.node[1].name = proto.graph.output[0].name = name
    onnx.save(proto, "m.onnx")
    for line in ("run m.onnx both.npz --output out.npz", "inspect m.onnx --nodes"):
        printed = pumice(line)
        assert r"[bold]\x1b[31m/../y" in printed and "\x1b" not in printed


def test_inspect_bench_and_devices(pumice):
    gpu = devices.gpu_id()
    report = pumice(f"inspect m.onnx --size n=5 --device {gpu}")
    assert "subtract, maximum" in report and "float32[5, 4]" in report
    assert "2 nodes became 1 dispatches" in report and "Memory: " in report
    with mock.patch.object(Program, "statistics", return_value=Statistics(187, 23)):
        assert re.search(
            r"registers +spills.*187 +23", pumice(f"inspect m.onnx --device {gpu}"), re.S
        )
    assert "2 nodes became 1 kernels" in pumice("inspect m.onnx")
    assert "Median: " in pumice(f"bench m.onnx a.npy --seconds 0.01 --device {gpu}")
    listing = pumice("devices")
    assert gpu in listing and '"auto" is cpu' in listing


def test_a_limit_splits_a_model_over_the_listed_devices(pumice):
    u, v = normal(4, 4096), normal(4096, 4)
    text = "(float[n,4] a) => (float[n,4] y) { b = MatMul(a, u)  c = Relu(b)  y = MatMul(c, v) }"
    Path("m.onnx").write_bytes(model(text, u=u, v=v))
    np.save("a.npy", A[:1])
    gpu, limit = devices.gpu_id(), "--memory-limit 120000"
    assert "(memory_limit)" in pumice(f"run m.onnx a.npy --device {gpu} {limit}", status=1)
    placement = pumice(f"inspect m.onnx a.npy --device {gpu},cpu {limit}").split("takes over")[1]
    assert gpu in placement and "cpu" in placement
    pumice(f"run m.onnx a.npy --device {gpu},cpu {limit} --output out.npz")
    assert_close(np.load("out.npz")["y"], np.maximum(A[:1].astype(float) @ u, 0) @ v)


def test_profile_counts_each_kernels_work_and_writes_a_trace(pumice):
    text = """(float[n, 64] x) => (float[n, 64] y) {
        a = MatMul(x, w)  b = LogSoftmax(a)  c = MatMul(b, w)  y = Softmax(c)
    }"""
    Path("p.onnx").write_bytes(model(text, w=normal(64, 64)))
    printed = pumice(f"profile p.onnx --size n=32 --trace t.json --device {devices.gpu_id()}")
    assert "Ceilings, as measured" in printed
    (row,) = (line.split() for line in printed.splitlines() if " matmul " in line)
    assert row[1] == "2"
    events = json.loads(Path("t.json").read_bytes())["traceEvents"]
    kernels = [event for event in events if event["name"] not in ("upload", "download")]
    assert [event["name"] for event in kernels] == ["matmul", "rows"] * 2
    assert kernels[0]["args"]["nodes"] == ["MatMul node 'a'"]
    assert kernels[0]["args"]["flops"] == 2 * 32 * 64 * 64
    assert [event["args"]["bytes"] for event in kernels[:2]] == [4 * 128 * 64, 4 * 64 * 64]
    for event, following in itertools.pairwise(events):
        assert event["ts"] < following["ts"] == pytest.approx(event["ts"] + event["dur"])
    assert "cpu has no kernels to profile" in pumice("profile p.onnx", status=1)


def test_the_probes_of_the_ceilings_are_valid_kernels():
    reach = measure_ceilings(devices.device("one-core"))
    assert reach.bandwidth > 0 and reach.arithmetic > 0
    assert (reach.matrices is None) == (devices.real().features.subgroup_matrix is None)


def test_cache_shows_and_clears_only_its_own_files(pumice, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", ".")
    assert "holds 0 B, of at most 1.0 GiB" in pumice("cache")
    cache.write("kernels", b"a", bytes(5000)), cache.write("tuning", b"b", b"{}")
    Path("kernels/mine.cu").write_text("mine")
    theirs = set(Path().rglob("*")) - set(Path().rglob("*.pumice"))
    assert ["kernels", "1", "8.0", "KiB"] in [line.split() for line in pumice("cache").splitlines()]
    with mock.patch("os.unlink", side_effect=OSError(30, "Read-only file system")):
        error = pumice("cache --clear", status=1)
    assert "cannot remove 2 of 2 files" in error and "Read-only file system" in error
    assert "Removed 12.0 KiB" in pumice("cache --clear")
    assert set(Path().rglob("*")) == theirs
