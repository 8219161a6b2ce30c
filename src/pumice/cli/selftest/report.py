"""The report that a user can send us. It holds no names of people, machines or folders."""

import dataclasses
import getpass
import json
import platform
import re
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import metadata
from pathlib import Path

from pumice.cli.output_files import replacing
from pumice.cli.selftest.findings import Finding
from pumice.core.features import Features
from pumice.core.version import VERSION
from pumice.runtime.device import DeviceInfo

_PACKAGES = ("numpy", "ml_dtypes", "onnx", "cffi", "wgpu")
_SOURCE = Path(__file__).parents[2]
_PATH = re.compile(r"""(['"])(\w:|~)?[\\/].*?\1|(?<!\w)(\w:|~)?[\\/]+\w[^\s'"]*""")


class Status(StrEnum):
    passed = "passed"
    failed = "failed"
    crashed = "crashed"
    hung = "hung"
    skipped = "skipped"
    not_reached = "not reached"
    running = "running"
    """It stays in the file if the command is interrupted, or the machine goes down."""


FAILURES = (Status.failed, Status.crashed, Status.hung)


@dataclass
class Outcome:
    name: str
    status: Status = Status.not_reached
    reason: str = ""
    seconds: float = 0
    findings: list[Finding] = field(default_factory=list)


def _versions() -> dict[str, str]:
    found = {"pumice": VERSION, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


@dataclass(kw_only=True)
class SelfTestReport:
    versions: dict[str, str] = field(default_factory=_versions)
    system: str = f"{platform.system()} {platform.release()} {platform.machine()}"
    device: DeviceInfo
    capabilities: Features | None = None
    """Known once the device has started. `cpu` has none."""
    checks: list[Outcome]

    def counts(self) -> Counter[Status]:
        return Counter(outcome.status for outcome in self.checks)

    def save(self, target: Path) -> None:
        contents = {"summary": self.counts(), **dataclasses.asdict(self)}
        with replacing(target) as file:
            file.write(json.dumps(contents, indent=1, default=_plain).encode())


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, frozenset) else str(value)


def described(error: BaseException) -> str:
    """With the last line of Pumice that it passed through."""
    frames = [(Path(x.filename), x.lineno) for x in traceback.extract_tb(error.__traceback__)]
    places = [
        f" (at {path.relative_to(_SOURCE).as_posix()}:{line})"
        for path, line in frames
        if path.is_relative_to(_SOURCE)
    ]
    return f"{type(error).__name__}: {_anonymous(str(error))}{''.join(places[-1:])}"


def _anonymous(message: str) -> str:
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(OSError, KeyError, RuntimeError):  # a container's user may have no name or home
        names.append(getpass.getuser())
        message = message.replace(f"{Path.home()}", "/home")  # it may hold spaces
    message = _PATH.sub("<path>", message)
    for name in filter(None, names):
        message = re.sub(rf"\b{re.escape(name)}\b", "<name>", message, flags=re.IGNORECASE)
    return message
