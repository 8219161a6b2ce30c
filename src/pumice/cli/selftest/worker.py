"""Runs checks in a process of their own, so that a driver that crashes or hangs ends only that."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from pumice.cli.selftest.checks.common import Check
from pumice.cli.selftest.findings import Finding
from pumice.cli.selftest.report import Status, described
from pumice.core.errors import DeviceError, UnsupportedError
from pumice.core.features import Features
from pumice.runtime import discovery

Catalogue: TypeAlias = Callable[[], list[Check]]
"""Each process calls it for itself, since checks cannot be pickled."""

_SECONDS_TO_DIE = 2  # a process that is stuck in the kernel's driver never does


class Fault(Exception):
    """What ended a check early. After a crash or a hang, the worker is of no more use."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(status, reason)
        self.status, self.reason = status, reason


class Worker:
    """It counts as hung when it has said nothing for `patience` seconds."""

    def __init__(self, device: str, catalogue: Catalogue, patience: float) -> None:
        context, self._patience = multiprocessing.get_context("spawn"), patience
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, device, catalogue))
        self._process.start()
        theirs.close()

    def opened(self) -> Features | None:
        """Wait for the device to start."""
        features: Features | None = self._receive()
        return features

    def findings(self, check: Check) -> Iterator[Finding]:
        with suppress(OSError):  # if it has died, the reply says so
            self._pipe.send(check.name)
        return iter(self._receive, None)

    def close(self) -> None:
        self._process.kill()
        self._process.join(_SECONDS_TO_DIE)
        self._pipe.close()

    def _receive(self) -> Any:
        try:
            if not self._pipe.poll(self._patience):
                raise Fault(Status.hung, f"no answer for {self._patience:.0f} s")
            message = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_DIE)
            raise Fault(Status.crashed, _ending(self._process.exitcode or 0)) from None
        if isinstance(message, Fault):
            raise message
        return message


def _ending(code: int) -> str:
    how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with status {code}"
    return f"the process ended {how}"


def _serve(pipe: Any, device: str, catalogue: Catalogue) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command answers Ctrl-C for both
    np.seterr(all="ignore")
    os.environ["PUMICE_DEVICE"] = device
    try:
        checks = {check.name: check for check in catalogue()}
        opened = discovery.open_device(discovery.resolve(device))
    except Exception as error:
        pipe.send(Fault(Status.crashed, described(error)))
        return
    with suppress(EOFError, OSError):  # the command has gone
        pipe.send(opened and opened.features)
        while True:
            for message in _messages(checks[pipe.recv()], device):
                pipe.send(message)


def _messages(check: Check, device: str) -> Iterator[Finding | Fault | None]:
    try:
        yield from check.run(device)
    except UnsupportedError as error:
        yield Fault(Status.skipped, described(error))
    except DeviceError as error:
        yield Fault(Status.crashed, described(error))
    except Exception as error:
        yield Fault(Status.failed, described(error))
    else:
        yield None
