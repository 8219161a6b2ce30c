"""Asks one card what it can do."""

from cuda.bindings import driver

from pumice.codegen.cuda import MATRIX
from pumice.core import dtypes
from pumice.core.errors import UnsupportedError
from pumice.core.features import MOST_BYTES, Features
from pumice.runtime.architectures import NVIDIA, Chip, performance
from pumice.runtime.cuda import nvrtc
from pumice.runtime.cuda.context import call, check
from pumice.runtime.device import DeviceInfo, Kind, labels

_LEAST_NVRTC = 13
_AMPERE = 80  # the first with the instructions of `codegen/cuda/matrices.h`


def card_count() -> int:
    """PyTorch brings the bindings along, so a machine with no NVIDIA driver has no problem."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError:
        return 0
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    check(status, "cuInit")
    return int(call(driver.cuDeviceGetCount))


class Card:
    def __init__(self, number: int) -> None:
        self.handle = call(driver.cuDeviceGet, number)
        name = call(driver.cuDeviceGetName, 256, self.handle).partition(b"\0")[0].decode()
        self.identity = bytes(call(driver.cuDeviceGetUuid, self.handle).bytes)
        major, minor = (self._ask(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        version, compiler = call(driver.cuDriverGetVersion), nvrtc.version()
        if compiler[0] < _LEAST_NVRTC:
            raise UnsupportedError(
                f"{name} needs NVRTC {_LEAST_NVRTC} for CUDA: "
                "pip install -U nvidia-cuda-nvrtc cuda-bindings"
            )
        if version // 1000 < compiler[0]:
            raise UnsupportedError(
                f"{name} has a driver for CUDA {version // 1000}, and NVRTC is {compiler[0]}. "
                "Update the driver."
            )
        if not (target := nvrtc.target(10 * major + minor)):
            raise UnsupportedError(f"{name} is too old for NVRTC {compiler[0]}. Use Vulkan.")
        self.target = target
        self.takes_pages = bool(self._ask("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"))
        memory = int(call(driver.cuDeviceTotalMem, self.handle))
        kind: Kind = "integrated" if self._ask("INTEGRATED") else "discrete"
        cores = self._ask("MULTIPROCESSOR_COUNT")
        chip = Chip(kind, name, NVIDIA, cores=cores, capability=10 * major + minor)
        self.features = self._features(memory, chip)
        versions = "CUDA {}.{}, NVRTC {}.{}".format(*divmod(version // 10, 100), *compiler)
        self.info = DeviceInfo(
            f"cuda:{number}", name, kind, memory, labels(self.features), versions
        )

    def _ask(self, name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, attribute, self.handle))

    def _features(self, memory: int, chip: Chip) -> Features:
        is_hopper, has_matrices = self.target == nvrtc.HOPPER, chip.capability >= _AMPERE
        return Features(
            performance=performance(chip),
            max_threads=self._ask("MAX_THREADS_PER_BLOCK"),
            max_groups=self._ask("MAX_GRID_DIM_X"),
            shared_bytes=self._ask("MAX_SHARED_MEMORY_PER_BLOCK"),
            argument_bytes=4096,
            max_bindings=24,  # addresses have no limit, but each takes registers
            max_allocation=min(memory // 256 * 256, MOST_BYTES),
            unified_memory=False,
            strict_floats=frozenset({dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64}),
            rounds_float16=True,
            subgroup_size=MATRIX.threads,
            subgroup_matrix=MATRIX if has_matrices else None,
            limb_dtype=dtypes.BFLOAT16 if has_matrices else None,
            warpgroup_bytes=self._ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") * is_hopper,
            wide_atomics=True,
            float_atomics=True,
            byte_dots=True,
        )
