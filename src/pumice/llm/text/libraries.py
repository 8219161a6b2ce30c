"""The libraries of the `llm` extra, imported at their first use."""

import importlib
from typing import Any

from pumice.core.errors import UnsupportedError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        message = f"language models need {name}: pip install 'pumice[llm]'"
        raise UnsupportedError(message) from error
