"""Compiles models on the chip that this process has, and prints a line of JSON for each pipeline.

Usage: python -m tools.vendors.compiling MODEL:DTYPE...

That takes in every variant that a session compiles, also in the background or only to reject it.
Each has a second pipeline, which reads a parameter block. One that spills too much is unused.
"""

import json
import sys
import time
from itertools import product
from unittest import mock

import pumice
from pumice.compiler.plan import variants
from pumice.runtime import background, indirection
from pumice.runtime.vulkan.pipelines import Pipelines

from .models import MODELS, PROGRAMS


def compile_model(name, dtype):
    seconds, programs = {}, {}
    build, compiled = Pipelines._build, variants.compiled

    def timed(self, kernel, features, code, is_indirect):
        start = time.thread_time()  # other compilers share the cores
        try:
            return build(self, kernel, features, code, is_indirect)
        finally:
            seconds[code, is_indirect] = time.thread_time() - start

    def noted(device, features, template, variant):
        kernels = compiled(device, features, template, variant)
        programs.update((x, (f"{x.kernel.name} {variant}", features)) for _, x in kernels)
        return kernels

    with (
        mock.patch.object(Pipelines, "_build", timed),
        mock.patch.object(variants, "compiled", noted),
    ):
        if name in PROGRAMS:
            PROGRAMS[name](dtype)
        else:
            session = pumice.InferenceSession(MODELS[name].path(dtype), device="vulkan:0")
            for feeds in MODELS[name].feeds(dtype):
                session._report(feeds)
        background.settle()
    for (program, (label, features)), is_indirect in product(programs.items(), (False, True)):
        try:
            with mock.patch.object(Pipelines, "_build", timed):
                pipeline = (program.indirect() if is_indirect else program.pipeline).result()
            (registers, spills), error = pipeline.statistics or (0, 0), None
        except pumice.CompileError as failure:
            registers, spills, error = 0, 0, str(failure)
        if is_indirect:
            indirection.prepare([program], features)
        is_used = not is_indirect or indirection.are_ready([program], features)
        kernel = label.strip() + ", indirect" * is_indirect
        found = {"model": f"{name} in {dtype}", "kernel": kernel, "error": error}
        found |= {
            "seconds": seconds.get((program.code, is_indirect), 0),
            "registers": registers,
            "spills": spills,
            "is_used": is_used,
        }
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_model(*argument.split(":"))
