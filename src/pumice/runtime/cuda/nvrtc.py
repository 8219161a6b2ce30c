"""Compiles CUDA source with NVRTC, through the disk cache."""

from typing import Any

from cuda.bindings import nvrtc

from pumice.core.errors import CompileError
from pumice.runtime import cache

HOPPER = "sm_90a"
"""With the instructions that no other chip has, and static shared memory of over 48 KiB."""

_FOLDER = "pipelines"


def _call(function: Any, *arguments: Any) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise CompileError(f"{function.__name__} gave {status.name}")
    return list(results)


def version() -> list[int]:
    return _call(nvrtc.nvrtcVersion)


def target(capability: int) -> str | None:
    """For a card that is newer than NVRTC, the driver finishes the work."""
    (known,) = _call(nvrtc.nvrtcGetSupportedArchs)
    if capability in known:
        return HOPPER if capability == 90 else f"sm_{capability}"
    older = [other for other in known if other < capability]
    return f"compute_{max(older)}" if older else None


def image(name: str, source: bytes, target: str) -> bytes:
    """What the driver loads: machine code, or PTX."""
    key = f"NVRTC {version()} {target}".encode() + source
    if (found := cache.read(_FOLDER, key)) is None:
        cache.write(_FOLDER, key, found := compiled(name, source, target))
    return found


def compiled(name: str, source: bytes, target: str) -> bytes:
    (program,) = _call(nvrtc.nvrtcCreateProgram, source, b"kernel.cu", 0, [], [])

    def read(what: str) -> bytes:
        (size,) = _call(getattr(nvrtc, f"nvrtcGet{what}Size"), program)
        _call(getattr(nvrtc, f"nvrtcGet{what}"), program, data := bytearray(size))
        return bytes(data)

    try:
        options = [f"--gpu-architecture={target}".encode(), b"--disable-warnings", b"--no-cache"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = read("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise CompileError(f"NVRTC cannot compile kernel {name}: {log or status.name}")
        return read("CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
