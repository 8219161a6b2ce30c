"""Builds and compiles a template's kernels, or takes their code from the disk cache.

Tracing a kernel takes longer than a driver needs to load it from its own cache. An entry is JSON,
under all that went into the kernels, our own source included.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from pumice.compiler.plan.digests import digest, dump, restore
from pumice.core import algebra
from pumice.core.algebra import Expr, Term
from pumice.core.dtypes import FLOAT64
from pumice.core.features import Features
from pumice.core.source import source_digest
from pumice.ir.kernel import Signature
from pumice.kernels import costs
from pumice.kernels.formula import ScalarArgument
from pumice.kernels.template import Scratch, Template
from pumice.kernels.users import UserTemplate
from pumice.runtime import cache
from pumice.runtime.device import Device, Program

_FOLDER = "kernels"


@dataclass(frozen=True)
class Recipe:
    """How to start a kernel at any sizes."""

    groups: Term
    times: int
    buffers: tuple[int | Scratch, ...]
    scalars: tuple[Expr | ScalarArgument, ...]
    emulates_float64: bool
    femtoseconds: Term


Kernels = Sequence[tuple[Recipe, Program]]

_ATOMS = (algebra.Symbol, algebra.Quotient, algebra.Remainder)
_STORED = (Recipe, Signature, Scratch, ScalarArgument, Expr, *_ATOMS)


SOURCE = source_digest("core", "ir", "codegen", "lang", "kernels", "compiler")


def compiled(device: Device, features: Features, template: Template, variant: Hashable) -> Kernels:
    key = None
    if SOURCE and not isinstance(template, UserTemplate):  # a user's may call anything
        key = str([SOURCE, device.target, *map(digest, (features, template, variant))]).encode()
    if key and (stored := cache.read(_FOLDER, key)):
        entries = restore(stored, _STORED)
        return [(recipe, device.load(kernel, code, features)) for recipe, kernel, code in entries]
    kernels = []
    for launch in template.build(features, variant):
        buffers, scalars = cast(Any, (launch.traced.buffers, launch.traced.scalars))
        program = device.compile(launch.traced.kernel, features)
        emulates = launch.traced.has_doubles and FLOAT64 in features.emulated
        cost = emulates, costs.femtoseconds(launch, template.formula, features)
        recipe = Recipe(launch.groups, launch.times, buffers, scalars, *cost)
        kernels.append((recipe, program))
    entries = tuple((recipe, program.kernel, program.code) for recipe, program in kernels)
    if key:
        cache.write(_FOLDER, key, dump(entries))
    return kernels
