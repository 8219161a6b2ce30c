"""Checks what users pass to a model, before any work starts."""

import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pumice.core.errors import InputError
from pumice.llm.engine.sampling import MOST_LOGPROBS, Sampling

_TAKEN = {"messages", "self", "tools"}
_LEAST_TEMPERATURE = 1e-6  # below it, a draw is greedy


class ContextError(InputError):
    """A prompt does not fit into the model's context."""


def whole(name: str, value: Any, least: int, most: int = 2**31 - 1) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"{name} must be an integer from {least} to {most}, got {value!r}")
    return int(value)


def real(name: str, value: Any, most: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 <= float(value) <= most
    ):
        raise InputError(f"{name} must be a number from 0 to {most}, got {value!r}")
    return float(value)


def token_ids(given: Any, vocabulary: int) -> list[int]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"tokens must be a list of integers, got {type(given).__name__}")
    listed = np.atleast_1d(given).tolist() if isinstance(given, np.ndarray) else given
    return [whole("a token", token, 0, vocabulary - 1) for token in listed]


def stop_texts(stop: Any) -> list[str]:
    texts = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(texts, Sequence) or not all(isinstance(x, str) and x for x in texts):
        raise InputError(f"stop must be a text that is not empty, or a list of those, got {stop!r}")
    return list(texts)


def variables(given: Any) -> Mapping[str, Any]:
    given = {} if given is None else given
    if (
        not isinstance(given, Mapping)
        or not all(isinstance(x, str) for x in given)
        or _TAKEN & {*given}
    ):
        raise InputError(f"variables must be a dict of names other than {sorted(_TAKEN)}")
    return given


def sampling(
    temperature: Any, top_k: Any, top_p: Any, min_p: Any, seed: Any, logprobs: Any
) -> Sampling:
    temperature = real("temperature", temperature, 1000)
    return Sampling(
        temperature * (temperature >= _LEAST_TEMPERATURE),
        None if top_k is None else whole("top_k", top_k, 1),
        real("top_p", top_p, 1),
        real("min_p", min_p, 1),
        int.from_bytes(os.urandom(8))
        if seed is None
        else whole("seed", seed, -(2**63), 2**64 - 1) % 2**64,
        None if logprobs is None else whole("logprobs", logprobs, 0, MOST_LOGPROBS),
    )
