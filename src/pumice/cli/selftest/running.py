"""Takes a device through the checks, and keeps the report on disk up to date."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fnmatch import fnmatch
from pathlib import Path

from pumice.cli.selftest import checks
from pumice.cli.selftest.checks.common import Check
from pumice.cli.selftest.report import FAILURES, Outcome, SelfTestReport, Status
from pumice.cli.selftest.worker import Fault, Worker
from pumice.cli.terminal import progress, say
from pumice.core.errors import InputError
from pumice.runtime.device import DeviceInfo

_LEAST_PATIENCE = 20  # seconds; a software driver can take half of that over one kernel
_START = "starting the device"


def self_test(
    device: DeviceInfo, patterns: list[str], seconds: float, target: Path
) -> SelfTestReport:
    """No check starts after `seconds`."""
    deadline, patience = time.monotonic() + seconds, max(_LEAST_PATIENCE, seconds / 3)
    chosen = [(check, _expectation(check, device)) for check in _matching(patterns, device)]
    say(f"Checking {device.id} ({device.name}; {device.driver}).")
    report = SelfTestReport(device=device, checks=[outcome for _, outcome in chosen])
    pending = deque(pair for pair in chosen if pair[1].status is not Status.skipped)
    report.save(target)
    for outcome in report.checks:
        if outcome.status is Status.skipped:
            _show(outcome)

    def goes_on() -> bool:
        return bool(pending) and time.monotonic() < deadline

    while goes_on():
        with closing(Worker(device.id, checks.catalogue, patience)) as worker:
            report.checks.append(start := Outcome(_START))
            with _recorded(start, report, target):
                report.capabilities = worker.opened()
                report.checks.remove(start)
            if start.status is not Status.passed:
                _show(start)
                break
            while goes_on():
                check, outcome = pending.popleft()
                with _recorded(outcome, report, target):
                    for finding in worker.findings(check):
                        outcome.findings.append(finding)
                _show(outcome)
                if outcome.status in (Status.crashed, Status.hung):
                    break
    return report


def _matching(patterns: list[str], device: DeviceInfo) -> list[Check]:
    every = [x for x in checks.catalogue() if device.kind != "cpu" or not x.is_for_gpus]
    for pattern in patterns:
        if not any(fnmatch(check.name, pattern) for check in every):
            groups = ", ".join(sorted({check.name.split()[0] for check in every}))
            raise InputError(f"--only {pattern!r} matches no check; their names start: {groups}")
    return [x for x in every if any(fnmatch(x.name, pattern) for pattern in patterns)]


def _expectation(check: Check, device: DeviceInfo) -> Outcome:
    if missing := [need for need in check.needs if need not in device.features]:
        return Outcome(check.name, Status.skipped, f"the device has no {' or '.join(missing)}")
    return Outcome(check.name)


@contextmanager
def _recorded(outcome: Outcome, report: SelfTestReport, target: Path) -> Iterator[None]:
    outcome.status, start = Status.running, time.monotonic()
    report.save(target)
    try:
        with progress(outcome.name):
            yield
    except Fault as fault:
        outcome.status, outcome.reason = fault.status, fault.reason
    else:
        outcome.status = Status.passed
    if outcome.status not in FAILURES and not all(x.passed for x in outcome.findings):
        outcome.status = Status.failed
    outcome.seconds = round(time.monotonic() - start, 2)
    report.save(target)


def _show(outcome: Outcome) -> None:
    say(f"{outcome.status:8}{outcome.name}" + f": {outcome.reason}" * bool(outcome.reason))
    for finding in outcome.findings:
        if not finding.passed or finding.rate:
            say(f"{'':10}{finding.subject}: {finding.detail}")
