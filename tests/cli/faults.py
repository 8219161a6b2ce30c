"""Catalogues of checks that go wrong. The self-test's worker imports them."""

import getpass
import multiprocessing
import os
import platform
import signal
import time
from pathlib import Path

import pumice
from pumice.cli.selftest.checks import catalogue
from pumice.cli.selftest.checks.common import Check
from pumice.cli.selftest.findings import exact
from pumice.kernels.functions import FUNCTIONS


def _is_worker():
    return multiprocessing.parent_process() is not None


def with_a_wrong_function():
    if _is_worker():
        sine = FUNCTIONS["sin"]
        FUNCTIONS["sin"] = lambda x: sine(x) * 1.000002
    return catalogue()


def with_a_dead_driver():
    if _is_worker():
        os._exit(7)
    return catalogue()


def _passes(device):
    yield exact("one", [1], [1])


def _crashes(device):
    yield from _passes(device)
    Path("before.json").write_bytes(Path("r.json").read_bytes())
    os.kill(os.getpid(), signal.SIGKILL)


def _hangs(device):
    yield time.sleep(600)


def _raises(error, first=1):
    def run(device):
        yield exact("one", [first], [1])
        raise error

    return run


def mishaps():
    private = f"{getpass.getuser()} on {platform.node()} has no {Path.cwd()} or 'C:\\Jo Ann\\x'"
    return [
        Check("crashes", _crashes),
        Check("raises", _raises(OSError(private))),
        Check("is lost", _raises(pumice.DeviceError("the device is lost"))),
        Check("is refused", _raises(pumice.UnsupportedError("no uint8"))),
        Check("is wrong, then refused", _raises(pumice.UnsupportedError("no uint8"), first=2)),
        Check("needs", _passes, ("warp drive",)),
        Check("hangs", _hangs),
        Check("passes", _passes),
    ]
