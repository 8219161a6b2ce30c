import getpass
import json
import platform
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pumice.cli.selftest import checks, running, worker
from pumice.cli.selftest.findings import close, exact, within_ulp
from tests.cli import faults
from tests.support import devices


def outcomes(path="r.json"):
    return {check["name"]: check for check in json.loads(Path(path).read_bytes())["checks"]}


def statuses(path="r.json"):
    return {name: check["status"] for name, check in outcomes(path).items()}


def test_numpy_passes_every_check(pumice):
    printed = pumice("devices --check --seconds 3600")
    found = outcomes("pumice-check-cpu.json")
    assert len(found) == len(checks.catalogue()) - 1  # it has no rates to measure
    others = {name: x["reason"] for name, x in found.items() if x["status"] != "passed"}
    reason = "the device has no bfloat16 matrices"
    assert others == dict.fromkeys(("matmul high", "conv high", "attention high"), reason)
    assert all(x["findings"] for name, x in found.items() if name not in others)
    assert f"cpu: {len(found) - 3} passed, 3 skipped." in printed


def test_the_report_has_measured_rates_beside_the_model(pumice):
    printed = pumice(f"devices --check --device {devices.gpu_id()} --only rates --report r.json")
    rates = {x["subject"]: x["rate"] for x in outcomes()["rates"]["findings"] if x["rate"]}
    assert sum(name.startswith("matmuls") for name in rates) == 2
    assert f"bandwidth: {rates['bandwidth'] / 1e9:,.0f} GB/s" in printed
    model = json.loads(Path("r.json").read_bytes())["capabilities"]["performance"]
    assert model["cores"] == devices.real().features.performance.cores


def test_a_wrong_kernel_function_fails(pumice, monkeypatch):
    monkeypatch.setenv("PUMICE_CACHE_DIR", "cache")  # the wrong kernel must not be found again
    monkeypatch.setattr(checks, "catalogue", faults.with_a_wrong_function)
    only = "--only '*trigonometry float32' --only 'map float32'"
    printed = pumice(f"devices --check --device {devices.gpu_id()} {only} --report r.json", 1)
    assert "sin: worst error" in printed and "1 passed, 1 failed" in printed
    findings = outcomes()["functions trigonometry float32"]["findings"]
    assert [finding["subject"] for finding in findings if not finding["passed"]] == ["sin"]
    report, gpu = json.loads(Path("r.json").read_bytes()), devices.real()
    assert report["device"]["driver"] == gpu.info.driver
    assert report["capabilities"]["shared_bytes"] == gpu.features.shared_bytes
    assert report["versions"]["numpy"] == np.__version__


def test_the_report_outlives_crashes_and_hangs_and_tells_nothing_private(pumice, monkeypatch):
    findings = worker.Worker.findings

    def impatient(self, check):
        self._patience = 0.1 if check.name == "hangs" else 600
        return findings(self, check)

    monkeypatch.setattr(worker.Worker, "findings", impatient)
    monkeypatch.setattr(checks, "catalogue", faults.mishaps)
    pumice("devices --check --seconds 3600 --report r.json", status=1)
    assert statuses() == {
        "crashes": "crashed",
        "raises": "failed",
        "is lost": "crashed",
        "is refused": "skipped",
        "is wrong, then refused": "failed",
        "needs": "skipped",
        "hangs": "hung",
        "passes": "passed",
    }
    assert statuses("before.json")["crashes"] == "running"
    crash, raised = outcomes()["crashes"], outcomes()["raises"]
    assert "signal 9" in crash["reason"] and len(crash["findings"]) == 1
    assert raised["reason"].startswith("OSError: <name> on <name> has no <path> or <path> (at cli/")
    for private in (getpass.getuser(), platform.node(), Path.cwd().name):
        assert not re.search(rf"\b{re.escape(private)}\b", Path("r.json").read_text())


def test_a_device_that_does_not_start_fails(pumice, monkeypatch):
    monkeypatch.setattr(checks, "catalogue", faults.with_a_dead_driver)
    printed = pumice("devices --check --only scan --report r.json", status=1)
    assert statuses() == {"scan": "not reached", "starting the device": "crashed"}
    assert "ended with status 7" in printed


def test_what_time_leaves_out_is_named(pumice):
    clock = mock.Mock()
    clock.monotonic = lambda: 61 if statuses_so_far().get("rows") == "passed" else 0

    def statuses_so_far():
        return statuses() if Path("r.json").exists() else {}

    with mock.patch.object(running, "time", clock):
        printed = pumice("devices --check --only rows --only s??? --report r.json", status=3)
    assert "Not reached: scan, sort." in printed
    assert statuses() == {"rows": "passed", "scan": "not reached", "sort": "not reached"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cpu", "need --check"),
        ("--check --device cuda:9", "no device 'cuda:9'"),
        ("--check --only nothing", "matches no check; their names start: attention, conv"),
        ("--check --report no/r.json", "a .json file in a folder that exists"),
    ],
)
def test_a_mistake_is_one_line(pumice, options, message):
    (error,) = pumice(f"devices {options}", status=1).splitlines()
    assert message in error and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("found", "expected"),
    [(np.nan, 1), (1, np.nan), (np.inf, 1), (-np.inf, np.inf), (3e38, np.inf), (1.001, 1), (0, 1)],
)
@np.errstate(all="ignore")
def test_one_wrong_element_fails_each_comparison(found, expected):
    result, reference = np.ones(10**6, np.float32), np.ones(10**6)
    result[77], reference[77] = found, expected
    for compare, *limit in ((exact,), (close, 3e-6), (within_ulp, 4)):
        finding = compare("", result, reference, *limit)
        assert not finding.passed and "1 of 1000000 are wrong, the first at [77]" in finding.detail
        assert compare("", reference.astype(np.float32), reference, *limit).passed


@np.errstate(all="ignore")
def test_comparisons_see_small_errors_signs_of_zero_and_low_bits():
    assert not close("", np.full(9, 1.00001), np.ones(9), 3e-6).passed
    assert not exact("", [0.0], [-0.0]).passed and not exact("", [2**60], [2**60 + 1]).passed
    assert not within_ulp("", np.float32([0]), np.array([-0.0]), 4).passed
    assert within_ulp("", np.float32([0]), np.array([1e-40]), 4).passed
