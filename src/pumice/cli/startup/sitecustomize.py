"""Python runs this as it starts, in the program of `pumice exec` and in all of its workers.

Pumice is imported only when onnxruntime is, since a program may first set variables that NumPy
reads. Other environments, and older releases of Python, pass through here too.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module, machinery, util

_ARGUMENTS = os.environ.get("_PUMICE_INSTALL", "{}")


class _OnFirstUse:
    """A finder, and the loader of what it finds."""

    def find_spec(self, name: str, *_: object) -> machinery.ModuleSpec | None:
        if name != "onnxruntime" or not util.find_spec("pumice"):
            return None
        return machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def find_distributions(self, context: object = None) -> list[object]:
        if getattr(context, "name", None) == "onnxruntime" and util.find_spec("pumice"):
            from importlib import metadata

            import_module("onnxruntime")
            return [*metadata.distributions(name="onnxruntime")]
        return []

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        """An import gives whatever is in `sys.modules` when this returns."""
        del sys.modules["onnxruntime"]
        self.install()

    def install(self) -> None:
        import json

        # A new list, since the caller may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if id(finder) != id(self)]
        from pumice.onnxruntime.installing import install_while_importing

        install_while_importing(**json.loads(_ARGUMENTS))


def _run_the_hidden_one() -> None:
    spec = machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        module = sys.modules[__name__] = util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
_run_the_hidden_one()
if "onnxruntime" in sys.modules and util.find_spec("pumice"):
    _OnFirstUse().install()
else:
    sys.meta_path.insert(0, _OnFirstUse())
