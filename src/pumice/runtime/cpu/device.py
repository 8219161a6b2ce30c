"""The part of a `Device` that a plan needs: it compiles kernels, and holds weights."""

from functools import lru_cache
from typing import cast

import numpy as np

from pumice.codegen import llvm as codegen
from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.features import Features, Processor
from pumice.ir.kernel import Kernel, Signature
from pumice.runtime.cpu import host, llvm
from pumice.runtime.device import Buffer, DeviceInfo, Place, Program
from pumice.runtime.workers import Finished

_LINE = 64


def allocate(size: int) -> Buffer:
    """It starts a cache line. Its handle is its address."""
    memory = np.empty(size + _LINE, np.uint8)
    skipped = -(address := memory.ctypes.data) % _LINE
    return Buffer(size, Place.HOST, address + skipped, memory[skipped : skipped + size])


class CpuDevice:
    def __init__(self, info: DeviceInfo, processor: Processor, threads: int) -> None:
        self.info, self.features = info, host.features(processor, threads)
        self.target = f"object files of {llvm.version()}"

    def compile(self, kernel: Kernel, features: Features) -> Program:
        code = _compiled(codegen.emit(kernel, features), cast(Processor, features.processor))
        return self.load(kernel.signature, code, features)

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        library = _loaded(code)
        return Program(kernel, code, library, lambda: library)

    def upload(self, array: NDArray) -> Buffer:
        buffer = allocate(array.nbytes)
        np.copyto(cast(NDArray, buffer.host).view(array.dtype).reshape(array.shape), array)
        return buffer


_compiled = lru_cache(maxsize=256)(llvm.machine_code)


@lru_cache(maxsize=1024)
def _loaded(code: bytes) -> Finished[llvm.Library]:
    count(kernels_compiled=1)
    return Finished(llvm.load(code, codegen.ENTRY))
