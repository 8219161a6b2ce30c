"""Usage: python -m tools.vendors [--chips CHIP...] [--models MODEL...] [--dtypes DTYPE...]

It fails unless every pipeline compiles, soon and without spilling, and AMD's and Intel's assembly
has the instructions that products of float16 and int8 should use. SwiftShader, which runs kernels,
takes the checks of `pumice devices --check`.
"""

import argparse
import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from . import HOME
from .drivers import CHIPS, install
from .models import DTYPES, MODELS, PROGRAMS

USUAL = "amd:navi21 amd:navi31 amd:gfx1201 amd:renoir intel:tgl intel:dg2 intel:bmg apple"
USUAL += " swiftshader"
MOST_SECONDS = 3
MOST_SPILLS = 32  # but none on AMD
HALVES, BYTES = ("attention-64", "float16"), ("int8", "float32")
INSTRUCTIONS = {
    "amd:navi21": {HALVES: "v_dot2", BYTES: "v_dot4"},
    "amd:navi31": {HALVES: "v_wmma_f32", BYTES: "v_wmma_i32"},
    "amd:gfx1201": {HALVES: "v_wmma_f32", BYTES: "v_wmma_i32"},
    "intel:tgl": {BYTES: "dp4a"},
    "intel:dg2": {BYTES: "dp4a"},
    "intel:bmg": {HALVES: "dpas", BYTES: "dpas"},
}


def compiling(chip, jobs, **variables):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | variables | {"PUMICE_CACHE_DIR": cache}
        arguments = ["-m", "tools.vendors.compiling", *jobs]
        return CHIPS[chip].run(
            arguments, env=environment, cwd=HOME.parent, capture_output=True, text=True
        )


def self_test(chip):
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", "pumice", "devices", "--check", "--seconds", "3600"]
        done = CHIPS[chip].run(arguments, cwd=folder, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    counts = next((line for line in lines if line.startswith("vulkan:0: ")), "it stopped")
    faults = [line for line in lines if done.returncode and not line.startswith("passed")]
    return f"{CHIPS[chip].title}: {counts.removeprefix('vulkan:0: ')}", faults


def check(jobs, chip):
    """Returns a line that sums the chip up, and its faults."""
    if CHIPS[chip].runs:
        return self_test(chip)
    title, done = CHIPS[chip].title, compiling(chip, jobs)
    if done.returncode:
        return f"{title}: stopped with status {done.returncode}", done.stderr.splitlines()[-12:]
    pipelines, faults = list(map(json.loads, done.stdout.splitlines())), []
    for x in pipelines:
        limit = 0 if chip.startswith("amd:") else MOST_SPILLS
        if x["error"] or x["seconds"] > MOST_SECONDS or (x["is_used"] and x["spills"] > limit):
            fault = x["error"] or f"{x['seconds']:.1f} s, {x['spills']} spills"
            faults.append(f"{x['model']}: {x['kernel']}: {fault}")
    used = [x for x in pipelines if x["is_used"]]
    most = {key: max(x[key] for x in used) for key in ("seconds", "registers", "spills")}
    summary = f"{title}: {len(used)} pipelines; at most {most['seconds']:.1f} s, "
    summary += f"{most['registers']} registers and {most['spills']} spills"
    if unused := len(pipelines) - len(used):
        summary += f"; {unused} more that read a parameter block would spill, and are unused"
    for job, instruction in INSTRUCTIONS.get(chip, {}).items():
        assembly = compiling(chip, [":".join(job)], RADV_DEBUG="cs,asm", INTEL_DEBUG="cs").stderr
        summary += f"; {assembly.count(instruction)} {instruction} in {job[0]}"
        faults += [f"no {instruction} in its assembly"] * (instruction not in assembly)
    return summary, faults


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.vendors")
    parser.add_argument("--chips", nargs="+", choices=[*CHIPS, "all"], default=USUAL.split())
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, *PROGRAMS], default=[*MODELS, *PROGRAMS]
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    options = parser.parse_args()
    chips = CHIPS if "all" in options.chips else options.chips
    jobs = [(name, dtype) for name in options.models for dtype in options.dtypes]

    install()
    for name, dtype in (*jobs, HALVES, BYTES):
        if name in MODELS:
            MODELS[name].path(dtype)
    has_failed = False
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for summary, faults in pool.map(partial(check, list(map(":".join, jobs))), chips):
            print(summary, *dict.fromkeys(faults), sep="\n    ", flush=True)
            has_failed |= bool(faults)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
