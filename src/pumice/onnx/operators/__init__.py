"""What ONNX adds to `ops`: names, attributes, and the differences between opsets."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
