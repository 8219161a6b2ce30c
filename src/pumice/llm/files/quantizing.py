"""Packs the matrices of a float model."""

from dataclasses import replace

from pumice.core.blocks import FORMATS
from pumice.core.errors import InputError, ModelError
from pumice.llm.checkpoint import Checkpoint, Weight
from pumice.llm.files.tensors import is_large
from pumice.ops.quant.encoders import ENCODERS, encode

_IN_SHORT_BLOCKS = {
    "q2_k": "q4_0",
    "q3_k": "q4_0",
    "q4_k": "q4_0",
    "q5_k": "q5_0",
    "q6_k": "q8_0",
    "iq4_xs": "iq4_nl",
}
"""The nearest format with blocks of 32 and at least as many bits a weight."""
_GATES = ("ssm_alpha.weight", "ssm_beta.weight")
"""They are a few rows each, and an error in a decay compounds over the sequence."""


def check_format(format: str) -> None:
    if not isinstance(format, str) or format not in ENCODERS:
        raise InputError(f"quantize must be one of {', '.join(ENCODERS)}, got {format!r}")


def quantized(checkpoint: Checkpoint, format: str) -> Checkpoint:
    weights = {name: _packed(name, x, format) for name, x in checkpoint.weights.items()}
    return replace(checkpoint, weights=weights, identity=f"{checkpoint.identity}-{format}")


def _packed(name: str, weight: Weight, wanted: str) -> Weight:
    if weight.format:
        raise InputError(f"quantize needs a float model, but {name!r} is already {weight.format}")
    if not is_large(name, weight.shape) or name.endswith(_GATES):
        return weight
    for format in (wanted, _IN_SHORT_BLOCKS.get(wanted, wanted)):
        if weight.shape[-1] % FORMATS[format][0] == 0:
            try:
                return Weight(weight.shape, encode(weight.data, format), format)
            except InputError as error:
                raise ModelError(f"{name!r} cannot be quantised: {error}") from None
    return weight
