"""The CUDA back end, on NVIDIA's driver and NVRTC. The other files need their packages."""

from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pumice.core.errors import Error, UnsupportedError
from pumice.runtime.surveys import Survey, once

if TYPE_CHECKING:
    from pumice.runtime.cuda.device import CudaDevice


@once
def survey() -> "Survey[CudaDevice]":
    found = Survey["CudaDevice"]()
    package = find_spec("cuda")  # a user's own cuda.py is none, and must not be run
    if not (package and package.submodule_search_locations and find_spec("cuda.bindings")):
        return found
    try:
        from pumice.runtime.cuda.card import Card, card_count
        from pumice.runtime.cuda.device import CudaDevice

        for number in range(card_count()):
            try:
                card = Card(number)
                found.add(card.info, partial(CudaDevice, card), card.identity)
            except UnsupportedError as error:
                found.problems.append(str(error))
    except (Error, ImportError, RuntimeError) as error:
        found.problems.append(f"CUDA could not be started: {error}")
    return found
