"""Simulates a CUDA card where there is none, under NVIDIA's real bindings.

The runtime and the emitted source are the real ones, but for NVRTC and the lines of PTX. So this
cannot show what a card does, or that the manuals were read rightly.
"""

import ctypes
import hashlib
import re
import subprocess
import threading
from pathlib import Path

from pumice.codegen.cuda.emitter import _prelude
from pumice.runtime.cuda import nvrtc

_HERE = Path(__file__).parent
_HEAD = """
#define __device__
#define __global__
#define __builtin_assume(condition)
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static __attribute__((section("shared")))
"""
_TAIL = """
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
static void poison() {{ __builtin_memset(__start_shared, 0xFF, __stop_shared - __start_shared); }}
static void start(void** given) {{ run({arguments}); }}
static const int sizes[] = {{{sizes}, 0}};
void* kernel[] = {{(void*)start, (void*)sizes, (void*){new_group}}};
"""
driver = None
"""The simulated libcuda, or None beside a real one."""


def _build(source, library, *options):
    draft = library.with_suffix(f".{threading.get_ident()}")
    command = ["g++", "-x", "c++", "-", "-shared", "-fPIC", "-w", "-o", draft, *options]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return draft.replace(library)


def _for_the_host(source):
    body = source.rpartition("\nKERNEL(")[2]
    parameters = re.search(r" run\((.*)\) \{", body)[1].split(", ")
    types = [parameter.rpartition(" ")[0] for parameter in parameters]
    cooperates = re.search("SHARED|barrier|shuffle", source.partition("void body(")[2] or body)
    tail = _TAIL.format(
        arguments=", ".join(f"*({type_}*)given[{i}]" for i, type_ in enumerate(types)),
        sizes=", ".join(f"sizeof({type_})" for type_ in types),
        new_group="poison" if cooperates else "0",
    )
    for real, twin in (("ptx.h", "builtins.h"), ("hopper.h", "hopper.h")):
        source = source.replace(_prelude(real), (_HERE / twin).read_text())
    return _HEAD + source + tail


def install(folder):
    global driver
    try:
        ctypes.CDLL("libcuda.so.1")
        return
    except OSError:
        source = (_HERE / "driver.cpp").read_text()
    library = _build(source, folder / "libcuda.so.1", "-O1", "-Wl,-soname,libcuda.so.1")
    driver = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)

    def image(name, source, target):
        path = folder / f"{hashlib.sha256(source).hexdigest()}.so"
        options = ("-Og", "-fno-strict-aliasing", "-ffp-contract=off")
        options += ("-nostdlib", "-lgcc")  # linking libstdc++ takes as long as a small kernel
        return bytes(_build(_for_the_host(source.decode()), path, *options)) + b"\0"

    nvrtc.image = image
