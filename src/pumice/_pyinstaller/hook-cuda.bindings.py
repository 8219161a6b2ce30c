"""Collects the `cuda` extra. Its compiled modules hide what they import and load."""

from contextlib import suppress
from importlib import metadata

from PyInstaller.utils.hooks import collect_submodules

hiddenimports = collect_submodules("cuda.bindings") + collect_submodules("cuda.pathfinder")

with suppress(metadata.PackageNotFoundError):
    # There is no site-packages to find NVRTC in, but the top folder is on the loader's path.
    binaries = [
        (str(file.locate()), ".")
        for file in metadata.files("nvidia-cuda-nvrtc") or []
        if {".so", ".dll"} & {*file.suffixes} and ".alt" not in file.suffixes
    ]
