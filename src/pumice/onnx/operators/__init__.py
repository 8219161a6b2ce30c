"""What ONNX adds to `ops`: names, attributes, and the differences between opsets."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
