"""A kernel as text for people, in any target's language."""

from dataclasses import replace

import numpy as np

from pumice.codegen import cuda, spirv, wgsl
from pumice.codegen.spirv.grammar import Opcode
from pumice.core.dtypes import BFLOAT16
from pumice.core.errors import InputError
from pumice.core.features import Features
from pumice.ir.kernel import Kernel
from pumice.ir.printer import format_kernel

_EMITTERS = {"wgsl": wgsl.emit, "cuda": cuda.emit, "hip": cuda.emit_hip}
_TARGETS = ("ir", "spirv", *_EMITTERS)
_HEADER_WORDS = 5


def adapted(features: Features, target: str) -> Features:
    """With the subgroups and matrices of `target`, and without what it cannot express."""
    if target not in _TARGETS:
        raise InputError(f"{target!r} is not one of the targets {', '.join(map(repr, _TARGETS))}")
    if target not in _EMITTERS:
        return features
    features = replace(features, half_dots=False, byte_dots=target != "hip")
    if target != "wgsl":
        features = replace(features, emulated=frozenset())
    if target == "cuda":
        return replace(features, subgroup_size=32, subgroup_matrix=cuda.MATRIX, limb_dtype=BFLOAT16)
    plain = replace(features, subgroup_matrix=None, limb_dtype=None)
    return (
        replace(plain, subgroup_size=32) if target == "hip" else replace(plain, float_atomics=False)
    )


def listing(kernel: Kernel, features: Features, target: str) -> str:
    if target in _EMITTERS:
        return _EMITTERS[target](kernel, features).decode()
    return format_kernel(kernel) if target == "ir" else _instructions(spirv.emit(kernel, features))


def _instructions(code: bytes) -> str:
    """Each by its name, with its operands as bare words."""
    words, lines, at = np.frombuffer(code, np.uint32).tolist(), [], _HEADER_WORDS
    while at < len(words):
        count, opcode = divmod(words[at], 1 << 16)
        lines.append(" ".join([f"Op{Opcode(opcode).name}", *map(str, words[at + 1 : at + count])]))
        at += count
    return "\n".join(lines)
