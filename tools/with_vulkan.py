"""Runs a command with what the tests need of Vulkan: python tools/with_vulkan.py COMMAND...

It installs the loader, the validation layer and spirv-val from conda-forge into .vulkan/, and
the software driver lavapipe too if the machine has no GPU. It adds clang, for HIP. Linux only.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler

ROOT = Path(__file__).resolve().parents[1] / ".vulkan"
TOOLS = ["libvulkan-loader", "vulkan-validation-layers", "spirv-tools"]
LAVAPIPE = ["mesa-lavapipe >=26"]
# Only these go on the library path: the rest would shadow what a real driver links to.
EXPOSED = ["libvulkan.so.1", "libVkLayer_khronos_validation.so", "libstdc++.so.6", "libgcc_s.so.1"]


def install(name, packages):
    prefix = ROOT / name
    if not (prefix / "complete").exists():
        print(f"Installing {', '.join(packages)} into {prefix}", flush=True)

        async def solve_and_install():
            system = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], packages, virtual_packages=system)
            await rattler.install(records, prefix)

        asyncio.run(solve_and_install())
        (prefix / "complete").touch()
    return prefix


def prepend(variable, folder):
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def has_gpu():
    probe = "import pumice; print(*(device.kind for device in pumice.devices()))"
    kinds = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
    return not {"software", "cpu"}.issuperset(kinds)


def main(command):
    tools, exposed = install("tools", TOOLS), ROOT / "lib"
    exposed.mkdir(exist_ok=True)
    for name in EXPOSED:
        if not (exposed / name).is_symlink():
            (exposed / name).symlink_to(Path("../tools/lib", name))
    prepend("LD_LIBRARY_PATH", exposed)
    prepend("VK_LAYER_PATH", tools / "share/vulkan/explicit_layer.d")
    prepend("PATH", tools / "bin")
    prepend("PATH", install("clang", ["clang-23"]) / "bin")
    if not has_gpu():
        (driver,) = install("lavapipe", LAVAPIPE).glob("share/vulkan/icd.d/lvp_icd*.json")
        os.environ["VK_DRIVER_FILES"] = str(driver)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
