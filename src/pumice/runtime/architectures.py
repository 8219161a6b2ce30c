"""The performance model of each architecture, and which one a chip has.

The figures are those that vendors publish for a middling chip of the family. Clocks differ by a
third within one and bandwidths by half, which changes few choices.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from pumice.core.performance import Performance

NVIDIA, AMD, INTEL, QUALCOMM = 0x10DE, 0x1002, 0x8086, 0x5143
METAL_THREADS = 256
"""Metal skips, with no error, a dispatch whose workgroup needs more registers than a core has."""
_K = 1024
_SYSTEM_BANDWIDTH = (25e9, 100e9)  # an integrated GPU's: from one channel of DDR4 to LPDDR5


class Chip(NamedTuple):
    """What a driver tells. Each number is 0 where it tells nothing."""

    kind: str
    name: str
    vendor: int
    device: int = 0
    """Its PCI id."""
    cores: int = 0
    capability: int = 0
    """CUDA's: 75 for 7.5."""
    least_subgroup: int = 0
    byte_dots: int = 0
    """1 if it has dot products of bytes, and 2 if also of mixed signs."""


_GCN: dict[str, Any] = {"spills": 0}  # scratch of any size limits the waves on a core
_RDNA: dict[str, Any] = _GCN | {"packs_float16": True}
_WMMA: dict[str, Any] = _RDNA | {"matrix_registers": 1.75}  # each half of a wave has all operands
_MOBILE: dict[str, Any] = {"unrolled": 128}  # they hoist an unrolled loop's loads until they spill
_PACKING: dict[str, Any] = _MOBILE | {"packs_float16": True}
# Mesa copies the sums of Intel's matrices at each turn of a loop. It loads operands a word at a
# time, which feeds the units at a quarter of their rate.
_XMX: dict[str, Any] = _MOBILE | {"matrix_registers": 2.25}
_SOFT: dict[str, Any] = _PACKING | {"unrolled": 0}  # an unrolled loop takes seconds to compile

# fmt: off
_FAMILIES = [  # cores, clock, bandwidth; f32, f64, f16, matrices; subgroup, registers, shared
    Performance("Pascal",    16, 1.6e9,  250e9, 128,  4, 128,    0, 32, 255,  96 * _K),
    Performance("Turing",    32, 1.6e9,  380e9,  64,  2,  64,  512, 32, 255,  64 * _K),
    Performance("A100",     108, 1.4e9, 1555e9,  64, 32,  64, 1024, 32, 255, 164 * _K),
    Performance("Ampere",    32, 1.7e9,  380e9, 128,  2, 128,  512, 32, 255, 100 * _K),
    Performance("Ada",       32, 2.4e9,  290e9, 128,  2, 128,  512, 32, 255, 100 * _K),
    Performance("Hopper",   132, 1.7e9, 3350e9, 128, 64, 128, 2048, 32, 255, 228 * _K),
    Performance("Blackwell", 32, 2.5e9,  400e9, 128,  2, 128,  512, 32, 255, 100 * _K),
    Performance("GCN",       32, 1.2e9,  220e9,  64,  4,  64,    0, 64, 192,  64 * _K, **_GCN),
    Performance("RDNA1",     32, 1.7e9,  350e9,  64,  4,  64,    0, 32, 192,  64 * _K, **_RDNA),
    Performance("RDNA2",     32, 2.2e9,  260e9,  64,  4, 128,    0, 32, 192,  64 * _K, **_RDNA),
    Performance("RDNA3",     32, 2.3e9,  290e9, 128,  2, 256,  256, 32, 192,  64 * _K, **_WMMA),
    Performance("RDNA4",     32, 2.6e9,  320e9, 128,  2, 256,  512, 32, 192,  64 * _K, **_RDNA),
    Performance("Gen9",       3, 1.0e9,   30e9,  64, 16,  64,    0,  8, 120,  64 * _K, **_MOBILE),
    Performance("Xe-LP",      5, 1.3e9,   68e9, 128,  0, 128,    0,  8, 120, 128 * _K, **_MOBILE),
    Performance("Xe-HPG",    24, 2.1e9,  420e9, 128,  0, 128,    0,  8, 120, 128 * _K, **_MOBILE),
    Performance("Xe-LPG",     7, 2.0e9,   90e9, 128,  4, 128,    0,  8, 120, 128 * _K, **_MOBILE),
    Performance("Xe2",       20, 2.4e9,  450e9, 128,  8, 128,  256, 16, 120, 128 * _K, **_XMX),
    Performance("Xe3",       10, 2.4e9,  120e9, 128,  8, 128,  256, 16, 120, 128 * _K, **_XMX),
    Performance("Apple",      8, 1.3e9,   68e9, 128,  0, 128,    0, 32, 128,  64 * _K, **_PACKING),
    Performance("Adreno",     4, 0.8e9,   50e9, 256,  0, 256,    0, 64,  96,  32 * _K, **_MOBILE),
    Performance("unknown",    8, 1.0e9,   60e9,  64,  2,  64,  128, 32, 120,  64 * _K, **_MOBILE),
    Performance("software",   2, 2.5e9,   10e9,   8,  4,   8,   32, 32, 255, 228 * _K, **_SOFT),
]
# fmt: on
FAMILIES = {family.architecture: family for family in _FAMILIES}

_BY_CAPABILITY = {
    0: "Pascal",
    75: "Turing",
    80: "A100",
    86: "Ampere",
    89: "Ada",
    90: "Hopper",
    120: "Blackwell",
}
_BY_FIRST_ID = {  # NVIDIA numbers its chips in order
    0: "Pascal",
    0x1E00: "Turing",
    0x2080: "A100",
    0x2100: "Turing",
    0x2200: "Ampere",
    0x2300: "Hopper",
    0x2400: "Ampere",
    0x2600: "Ada",
    0x2900: "Hopper",  # the Blackwell of data centres has the same proportions
    0x2B00: "Blackwell",
}
_INTEL = {  # no driver counts Intel's cores, so they go by the id, in hexadecimal
    "56(90|a0)": ("Xe-HPG", 32),
    "56(9[12]|a[12])": ("Xe-HPG", 24),
    "56..": ("Xe-HPG", 8),
    "7d[46].": ("Xe-LPG", 4),
    "7d..": ("Xe-LPG", 7),
    "64..": ("Xe2", 8),
    "e2..": ("Xe2", 20),
    "b08.": ("Xe3", 10),
    "(b0|fd)..": ("Xe3", 4),
    "(46[89d]|a78|4c8|9a[67]).": ("Xe-LP", 2),
    "(46|49|9a|a7)..": ("Xe-LP", 5),
}
_APPLE_CORES = {"Pro": 16, "Max": 32, "Ultra": 64}
_NO_TENSOR_CORES = r"GTX|MX\d|\bT(400|5[05]0|600|1[02]00|2000)\b"


def performance(chip: Chip) -> Performance:
    name, cores = _recognise(chip)
    family = FAMILIES[name]
    cores = chip.cores or cores or (family.cores if chip.kind == "discrete" else 8)
    bandwidth, matrices = family.bandwidth * cores / family.cores, family.matrices
    if chip.kind == "integrated" and name != "Apple":  # whose bus grows with its cores
        bandwidth = min(max(bandwidth, _SYSTEM_BANDWIDTH[0]), _SYSTEM_BANDWIDTH[1])
    if "GeForce" in chip.name:  # it sums in float32 at half the rate
        matrices /= 2
    if chip.vendor == NVIDIA and re.search(_NO_TENSOR_CORES, chip.name):
        matrices = 0
    return replace(family, cores=cores, bandwidth=bandwidth, matrices=matrices)


def _recognise(chip: Chip) -> tuple[str, int]:
    """Its family, and its cores if its name or id gives them away."""
    if chip.kind == "software":
        return "software", 2
    if chip.name.startswith("Apple"):  # Metal gives no vendor, and Mesa its own
        return "Apple", max(_APPLE_CORES.get(word, 8) for word in chip.name.split())
    if chip.vendor == NVIDIA:
        table = _BY_CAPABILITY if chip.capability else _BY_FIRST_ID
        return table[max(first for first in table if first <= (chip.capability or chip.device))], 0
    if chip.vendor == AMD:
        newest = "RDNA4" if chip.device >= 0x7500 else "RDNA3"
        return "GCN" if chip.least_subgroup == 64 else ("RDNA1", "RDNA2", newest)[chip.byte_dots], 0
    if chip.vendor == INTEL:
        known = (found for ids, found in _INTEL.items() if re.fullmatch(ids, f"{chip.device:04x}"))
        other = "Xe3" if chip.least_subgroup >= 16 else "Xe-LP" if chip.byte_dots else "Gen9"
        return next(known, (other, FAMILIES[other].cores))
    return ("Adreno", 4) if chip.vendor == QUALCOMM else ("unknown", 0)
