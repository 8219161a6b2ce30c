import numpy as np
import pytest

from pumice.core.blocks import FORMATS
from pumice.core.errors import InputError, ModelError
from pumice.llm.files.opening import open_checkpoint
from pumice.ops.quant.encoders import ENCODERS, encode
from tests.llm.files.samples import TENSORS, tiny_folder, tiny_gguf

DOWN, UP = "blk.0.ffn_down.weight", "blk.0.ffn_up.weight"


def bits(format):
    return 8 * FORMATS[format][1] / FORMATS[format][0]


@pytest.mark.parametrize("format", ENCODERS)
def test_short_rows_take_blocks_of_32_and_no_fewer_bits(tmp_path, format):
    checkpoint = open_checkpoint(tiny_folder(tmp_path), quantize=format)
    weights = checkpoint.weights
    assert (weights[DOWN].shape, weights[DOWN].format) == ((32, 256), format)
    np.testing.assert_array_equal(weights[DOWN].data, encode(TENSORS[DOWN], format))
    enough = [bits(x) for x in ENCODERS if FORMATS[x][0] == 32 and bits(x) >= bits(format)]
    assert FORMATS[weights[UP].format][0] == 32
    assert bits(format) <= bits(weights[UP].format) <= min(enough) + 0.25
    assert weights["output_norm.weight"].format == ""
    assert checkpoint.identity != open_checkpoint(tmp_path).identity


def test_rows_that_fill_no_block_stay_floats(tmp_path):
    tensors = {x: TENSORS[x][:40] for x in (UP, "blk.0.ffn_gate.weight")}
    path = tiny_gguf(
        tmp_path, {"llama.feed_forward_length": 40}, tensors | {DOWN: TENSORS[DOWN][:, :40]}
    )
    weights = open_checkpoint(path, quantize="q4_k").weights
    assert (weights[UP].format, weights[DOWN].format) == ("q4_0", "")


def test_an_unknown_format_is_refused_before_anything_is_read():
    with pytest.raises(InputError, match=r"one of q4_0.*got 'q4_k_m'"):
        open_checkpoint("absent.gguf", quantize="q4_k_m")


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (((32, 256), encode(TENSORS[DOWN], "q8_0"), "q8_0"), InputError, "already q8_0"),
        (TENSORS[DOWN] * np.nan, ModelError, "ffn_down.*NaN"),
    ],
)
def test_refusals(tmp_path, tensor, error, message):
    with pytest.raises(error, match=message):
        open_checkpoint(tiny_gguf(tmp_path, tensors={DOWN: tensor}), quantize="q4_0")
