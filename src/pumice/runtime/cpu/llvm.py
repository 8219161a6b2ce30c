"""Turns LLVM's IR into machine code, and loads that into this process."""

import itertools
import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pumice.core.errors import CompileError
from pumice.core.features import Processor
from pumice.core.interrupts import deferred

_lock = threading.RLock()
"""A fork waits for it, or the child would find LLVM in the middle of another thread's call."""
_numbers = itertools.count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Library(NamedTuple):
    addresses: Sequence[int]
    owner: object
    """The code is unloaded when it dies."""
    statistics: None = None


@cache
def _binding() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@cache
def version() -> str:
    with _lock:
        return "LLVM " + ".".join(map(str, _binding().llvm_version_info))


@cache
def _machine(processor: Processor) -> Any:
    flags = [
        *(f"+{x}" for x in sorted(processor.flags)),
        *(f"-{x}" for x in sorted(processor.lacks)),
    ]
    target = _binding().Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, ",".join(flags), opt=2, reloc="pic", codemodel="small"
    )


@cache
def _jit() -> Any:
    return _binding().create_lljit_compiler(use_jit_link=sys.platform != "win32")


def machine_code(text: str, processor: Processor, *, as_assembly: bool = False) -> bytes:
    """An object file."""
    with deferred(), _lock:
        binding, machine = _binding(), _machine(processor)
        head = (
            f'target triple = "{processor.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        )
        try:
            module = binding.parse_assembly(head + text, binding.create_context())
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM refuses a kernel: {error}") from None
        with module, binding.create_pipeline_tuning_options(speed_level=1) as options:
            options.loop_vectorization = options.loop_interleaving = False
            builder = binding.create_pass_builder(machine, options)
            (passes := builder.getModulePassManager()).run(module, builder)
            binding.newpassmanagers.NewPassManager._dispose(passes)  # its own `close` frees nothing
            passes.detach()
            code: bytes = (
                machine.emit_assembly(module).encode()
                if as_assembly
                else machine.emit_object(module)
            )
        return code


def load(code: bytes, *names: str) -> Library:
    with deferred(), _lock:
        builder = _binding().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        try:
            owner = builder.link(_jit(), f"kernel {next(_numbers)}")
        except RuntimeError as error:
            raise CompileError(f"LLVM cannot load a kernel: {error}") from None
        return Library([owner[name] for name in names], owner)
