"""Calls Vulkan through cffi."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from pumice.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from pumice.runtime.health import LOST
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan import layouts

_LIBRARIES = {
    "win32": ["vulkan-1.dll"],
    "darwin": [
        f"{folder}{name}"
        for name in ("libvulkan.1.dylib", "libMoltenVK.dylib")
        for folder in ("", "/opt/homebrew/lib/", "/usr/local/lib/")
    ],
}
_OUT_OF_MEMORY = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY)

ffi: Any = layouts.ffi
NULL = ffi.NULL


def version(major: int, minor: int) -> int:
    return major << 22 | minor << 12


@functools.cache
def load_library() -> Any | None:
    for name in _LIBRARIES.get(sys.platform, ["libvulkan.so.1"]):
        try:
            return ffi.dlopen(name)
        except OSError:
            continue
    return None


class Functions:
    """Vulkan's functions as attributes, looked up on first use."""

    def __init__(self, lookup: Callable[[Any, bytes], Any], owner: Any) -> None:
        self._lookup, self._owner = lookup, owner

    def __getattr__(self, name: str) -> Any:
        address = self._lookup(self._owner, name.encode())
        if address == NULL:
            raise DeviceError(f"the Vulkan driver lacks {name}")
        function = self.__dict__[name] = ffi.cast(f"PFN_{name}", address)
        return function


class Structures:
    """Builds structures, and keeps whatever they point to alive as long as it lives itself."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def __call__(self, name: str, **fields: Any) -> Any:
        if name in vk.STRUCTURE_TYPES:
            fields["sType"] = vk.STRUCTURE_TYPES[name]
        self._alive.append(ffi.new(f"{name}*", fields))
        return self._alive[-1]

    def array(self, ctype: str, items: Any) -> Any:
        self._alive.append(ffi.new(f"{ctype}[]", items))
        return self._alive[-1]

    def strings(self, names: list[str]) -> Any:
        return self.array("char*", [self.array("char", name.encode()) for name in names])

    def listing(self, function: Any, name: str, *arguments: Any) -> list[Any]:
        """The result of a function that is asked for a count first, and then for the items."""
        count = ffi.new("uint32_t*")
        check(function(*arguments, count, NULL), f"listing {name}")
        typed = name in vk.STRUCTURE_TYPES
        items = self.array(name, [[vk.STRUCTURE_TYPES[name]]] * count[0] if typed else count[0])
        check(function(*arguments, count, items), f"listing {name}")
        return list(items)[: count[0]]


def check(result: int | None, action: str) -> None:
    if result is None or result >= 0:
        return
    name = vk.RESULTS.get(result, f"error {result}")
    if result in _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"out of memory while {action} ({name})")
    if result == vk.VK_ERROR_DEVICE_LOST:
        raise DeviceLostError(f"while {action}, {LOST}")
    raise DeviceError(f"Vulkan failed while {action} ({name})")


def create(function: Any, ctype: str, *arguments: Any) -> Any:
    """Call a function whose last parameter receives a new handle."""
    handle = ffi.new(f"{ctype}*")
    check(function(*arguments, handle), f"creating a {ctype}")
    return handle[0]


def text(characters: Any) -> str:
    return bytes(ffi.string(characters)).decode(errors="replace")
