"""Execution providers. Programs choose them and check them, and only `device_id` has an effect."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from pumice.onnxruntime import errors

PUMICE, CPU, CUDA = "PumiceExecutionProvider", "CPUExecutionProvider", "CUDAExecutionProvider"
_OPENVINO = "OpenVINOExecutionProvider"

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None
Chosen: TypeAlias = dict[str, dict[str, str]]


def get_available_providers() -> list[str]:
    """CUDA is listed for the programs that insist on it."""
    return [PUMICE, CPU, CUDA]


def chosen(providers: Providers, options: ProviderOptions) -> Chosen:
    """Each provider's options, from either way of giving them."""
    entries: list[Any] = list(providers or ())
    if entries and options is not None:
        if len(entries) != len(options):
            raise errors.InvalidArgument("providers and provider_options differ in length")
        entries = list(zip(entries, options, strict=True))
    result: Chosen = {}
    for entry in entries:
        match entry:
            case str() if not isinstance(providers, str):
                result.setdefault(entry, {})
            case (str(name), Mapping() as given):
                result.setdefault(name, {str(key): str(value) for key, value in given.items()})
            case _:
                raise errors.InvalidArgument(
                    f"providers must be a list of names or of (name, dict) pairs, got {providers!r}"
                )
    return result


def device_id(named: Chosen) -> str | None:
    """That of the first provider which has one. OpenVINO's is no number of a card."""
    ids = (x.get("device_id") for name, x in named.items() if name not in (CPU, _OPENVINO))
    return next(filter(None, ids), None)


def reported(named: Chosen, device: str | None) -> Chosen:
    """Those named count as active, but never come first: programs then pass raw CUDA pointers.

    `device` is None for a model that the real onnxruntime runs.
    """
    first: Chosen = {CPU: {}} if device is None else {PUMICE: {"device": device}}
    others = {
        name: {"device_id": "0", **named[name]} for name in named if name not in (CPU, PUMICE)
    }
    return {**first, **others, CPU: named.get(CPU, {})}
