"""A model and its ports, as onnxruntime describes them."""

from dataclasses import dataclass
from typing import NamedTuple

from pumice.core import dtypes

_SPELLINGS = {
    "float32": "float",
    "float64": "double",
    "float8_e8m0fnu": "float8e8m0",
    "float4_e2m1fn": "float4e2m1",
}


def type_name(dtype: dtypes.DType) -> str:
    """As onnxruntime spells it: "tensor(float)"."""
    return f"tensor({_SPELLINGS.get(dtype.name) or dtype.name.replace('_', '')})"


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]
    """A size that varies is its name, or None. A shape of unknown rank is empty."""


@dataclass(frozen=True)
class Metadata:
    """What a model says about itself, under onnxruntime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class BoundOutput(NamedTuple):
    """An output that has to fit a given tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: dtypes.DType
    input: str | None
    """The input that the tensor is too, if there is one."""
    is_own: bool
    """Whether nothing else holds its memory, so that the run may write there."""
