"""Compiles CUDA source with NVRTC, and HIP source with clang. Neither needs a GPU."""

import shutil
import subprocess

import pytest

from pumice.runtime.cuda import nvrtc


def _joined(sources):
    prelude, *_ = sources[0].rpartition("\nKERNEL(")
    kernels = (x.removeprefix(prelude).replace(" run(", f" run{i}(") for i, x in enumerate(sources))
    return prelude + "".join(kernels)


def _by_nvrtc(source):
    return nvrtc.compiled("joined", source.encode(), "sm_90")


def _by_clang(source):
    options = "-x hip --offload-arch=gfx1100 --cuda-device-only -nogpulib -nogpuinc -O1 -w -S"
    if not (clang := shutil.which("clang-23") or shutil.which("clang")):
        pytest.skip("there is no clang: `make test` installs one")
    command = [clang, *options.split(), "-o", "-", "-"]
    done = subprocess.run(command, input=source.encode(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"rel32" not in done.stdout, "it calls a function that no library gives"
    return done.stdout


def compiled(target, sources):
    """The machine code of kernels that are called run0, run1 and so on."""
    return (_by_nvrtc if target == "cuda" else _by_clang)(_joined(sources))
