"""What a check is, and the data that checks use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

import pumice.array as xp
from pumice.cli.selftest.findings import Finding
from pumice.compiler.options import Precision
from pumice.core.dtypes import NDArray
from pumice.onnx import InferenceSession

Findings: TypeAlias = Iterator[Finding]

LIMITS = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 6e-3, "float64": 1e-12}
"""Of the relative L2 error."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[str], Findings]
    """It takes a device's id."""
    needs: tuple[str, ...] = ()
    """Among `DeviceInfo.features`."""
    is_for_gpus: bool = False


def for_dtype(name: str, run: Callable[[str, str], Findings], dtype: str) -> Check:
    """`run` takes the device and the dtype."""
    return Check(f"{name} {dtype}", lambda device: run(device, dtype))


def normal(*shape: int, dtype: str = "float32", seed: int = 0) -> NDArray:
    """Numbers that `dtype` has, but in float64."""
    drawn = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return drawn.astype(dtype).astype(np.float64)


def integers(*shape: int, dtype: str = "int32", seed: int = 0) -> NDArray:
    """From the whole range."""
    limits, random = np.iinfo(dtype), np.random.default_rng([seed, *shape])
    return np.asarray(random.integers(limits.min, limits.max, shape, np.dtype(dtype), True))


def put(device: str, array: Any, dtype: str = "float32") -> Any:
    return xp.asarray(np.asarray(array, dtype), device=device)


def run_model(device: str, text: str, precision: Precision = "exact", **feeds: NDArray) -> NDArray:
    """`text` is a graph with one output, in ONNX's syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> check {text}')
    session = InferenceSession(model.SerializeToString(), device=device, precision=precision)
    return np.asarray(session.run(None, feeds)[0])


def softmax(x: NDArray) -> NDArray:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def normalized(x: NDArray) -> NDArray:
    centered = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(centered / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5))
