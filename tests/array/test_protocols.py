import os
import subprocess
import sys

import numpy as np
import pytest

import pumice
import pumice.array as xp
from tests.support import devices
from tests.support.arrays import assert_same, sample
from tests.support.running import measured, model

CALLS = [
    lambda x: np.sin(x) * np.float32(2) + np.ones(30, np.float32),
    lambda x: (np.mean(x), np.std(x, 0, ddof=1), np.concatenate([x, x]), np.transpose(x)),
    lambda x: (np.add.reduce(x), np.maximum.accumulate(x, 1), np.multiply.outer(x[0], x[1])),
    lambda x: (np.power(x, 2), np.add(x, 1, dtype="float64"), np.clip(x, 0, 1), np.ones(40) @ x),
    lambda x: (np.exp(x, out=x), np.sum(x, axis=0, out=x[0]), x),
]


@pytest.mark.parametrize("call", CALLS)
def test_numpys_functions_stay_on_the_device(gpu, call):
    source = sample((40, 30))
    with measured() as changes:
        result = call(xp.asarray(source, device=gpu))
    assert changes["bytes_downloaded"] == 0
    assert_same(result, call(source))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.polyfit(x, x, 1),
        lambda x: np.gcd(x, x),
        lambda x: np.add.reduceat(x, [0]),
        lambda x: np.sum(x, where=x > 0),
        lambda x: np.add(x, x, where=x > 0),
        lambda x: x.reshape(-1, order="F"),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 2),
    ],
)
def test_what_is_lacking_raises_and_downloads_nothing(gpu, call):
    x = xp.asarray(np.arange(1000), device=gpu)
    with measured() as changes, pytest.raises(TypeError, match=r"numpy\.asarray"):
        call(x)
    assert changes["bytes_downloaded"] == 0


def test_dlpack_goes_both_ways(device):
    source = sample((3, 4), "complex64")
    x = xp.from_dlpack(source.T, device=device)
    np.testing.assert_array_equal(np.from_dlpack(x * 2, device="cpu"), source.T * 2)
    with pytest.raises(BufferError):
        np.from_dlpack(x, device="cpu", copy=False)


@pytest.mark.parametrize(
    "given",
    [sample((9, 20)).T, sample(200)[::-2], sample(90).astype(">f4"), np.broadcast_to(1.5, (9, 9))],
)
def test_any_numpy_array_is_as_good_as_its_plain_copy(device, given):
    assert_same(xp.asarray(given, device=device) + 1, given + 1)


@pytest.mark.parametrize("given", [["a"], [None], np.ma.masked_all(2), np.zeros(2, "M8[s]")])
def test_what_no_device_can_hold_is_refused(given):
    with pytest.raises(pumice.Error):
        xp.asarray(given)


def test_a_session_takes_and_returns_arrays_without_the_host(unchecked):
    source = model("(float[n] x) => (float[n] y) { y = Relu(x) }")
    session, x = (
        pumice.InferenceSession(source, device=unchecked),
        xp.asarray(sample(9999), device=unchecked),
    )
    with measured() as changes:
        (y,) = session.run(None, {"x": -x})
        z = (y + y).compute()
    assert changes["bytes_uploaded"] == changes["bytes_downloaded"] == 0
    assert_same(z, 2 * np.maximum(-sample(9999), 0))
    assert_same(xp.asarray(session.run_on_device(None, {"x": z})[0]), np.asarray(z))


def test_a_session_on_cpu_gives_sequences_of_arrays():
    source = model("(float[n] x) => (seq(float[n]) y) { y = SequenceConstruct(x, x) }")
    (y,) = pumice.InferenceSession(source, device="cpu").run(None, {"x": xp.asarray(sample(3))})
    assert_same(y, [sample(3)] * 2)


def test_arrays_need_no_onnx():
    code = "import sys, pumice.array as xp; print(xp.ones(2).sum(), 'onnx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2.0 False\n"


def test_scikit_learn_and_scipy_run_on_arrays():
    """SciPy reads its switch when it is imported, so they get a process of their own."""
    environment = {**os.environ, "SCIPY_ARRAY_API": "1"}
    command = [sys.executable, "-m", "tests.support.clients", devices.gpu_id()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "agreed\n"), done.stderr
