"""Collects the `cuda` extra if it is installed. Its compiled modules hide what they import."""

from importlib import metadata

from PyInstaller.utils.hooks import collect_submodules

hiddenimports: list[str] = []
binaries: list[tuple[str, str]] = []


def _files(distribution: str) -> list[metadata.PackagePath]:
    try:
        return metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return []


if _files("cuda-bindings"):
    hiddenimports += collect_submodules("cuda.bindings") + collect_submodules("cuda.pathfinder")
    # There is no site-packages to find NVRTC in, but the top folder is on the loader's path.
    libraries = (x for x in _files("nvidia-cuda-nvrtc") if {".so", ".dll"} & {*x.suffixes})
    binaries += [(str(x.locate()), ".") for x in libraries if ".alt" not in x.suffixes]
