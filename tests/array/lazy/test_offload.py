"""The software driver stands in for a GPU here, and a calibration is given, not timed."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import pumice
import pumice.array as xp
from pumice.array.lazy import calibration, offload
from pumice.runtime import discovery
from tests.support.arrays import assert_same, sample
from tests.support.running import measured

TYPICAL = calibration.Calibration(cpu_call=5e-6, cpu_addition=1e-9, gpu_call=2e-4, gpu_byte=1e-10)


@pytest.fixture
def best(unchecked):
    info = replace(discovery.resolve(unchecked), kind="discrete")
    with (
        mock.patch.object(
            discovery.vulkan, "survey", return_value=mock.Mock(devices=[info])
        ) as survey,
        mock.patch.object(offload, "calibration", return_value=TYPICAL),
    ):
        yield survey.return_value.devices


def test_small_work_stays_on_cpu_and_starts_no_driver():
    with mock.patch.object(discovery.vulkan, "survey", side_effect=AssertionError):
        explanation = pumice.explain(xp.sin(xp.asarray(sample(100))) + 1)
    assert explanation.device == "cpu" and "too small" in explanation


def test_the_work_decides_and_not_the_size_alone(unchecked, best):
    x = sample(100_000)
    assert pumice.explain(xp.asarray(x) + 1).device == "cpu"
    heavy = xp.exp(xp.sin(xp.asarray(x)))
    explanation = pumice.explain(heavy)
    assert (explanation.device, explanation.kernels) == (unchecked, ("map",))
    assert "ms on cpu" in explanation.reason and "sin, exp -> float32[100000]" in explanation
    assert_same(heavy, np.exp(np.sin(x)))


def test_resident_data_stays_where_it_is(unchecked, best):
    resident = xp.exp(xp.sin(xp.asarray(sample(100_000)))).compute()
    with measured() as changes:
        explanation = pumice.explain(resident[:3] + xp.ones(3, xp.float32))
    assert (explanation.device, explanation.reason) == (unchecked, "its data is there")
    assert changes["bytes_downloaded"] == 0


def test_an_input_is_uploaded_once(unchecked, best):
    x = xp.asarray(sample(100_000))
    with measured() as changes:
        for _ in range(3):
            xp.exp(xp.sin(x)).compute()
    assert changes["bytes_uploaded"] == x.nbytes


def test_a_named_device_is_obeyed_and_two_are_not_mixed(unchecked, monkeypatch):
    x = xp.ones(2, device=unchecked)
    assert pumice.explain(x + xp.ones(2)).device == (x + 1).device == unchecked
    with pytest.raises(ValueError, match="to_device"):
        x + xp.ones(2, device="cpu")
    assert (x.to_device("cpu") + xp.ones(2, device="cpu")).tolist() == [2, 2]
    monkeypatch.setenv("PUMICE_DEVICE", unchecked)
    assert xp.ones(2).device == unchecked


def test_a_calibration_is_measured_once_and_stored(unchecked):
    info = discovery.resolve(unchecked)
    timed = calibration.calibration.__wrapped__(info)
    assert min(timed) >= 0 < timed.gpu_call
    with measured() as changes:
        assert calibration.calibration.__wrapped__(info) == timed
    assert changes["dispatches"] == 0
