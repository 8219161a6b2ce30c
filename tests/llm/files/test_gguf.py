import os
import random
import tracemalloc

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16

from pumice.core.blocks import FORMATS
from pumice.core.errors import MissingFileError, ModelError, UnsupportedError
from pumice.llm.files.gguf_header import TYPES, GgufFile
from pumice.llm.files.opening import open_checkpoint
from pumice.ops.quant.encoders import encode
from tests.llm.files.samples import (
    TENSORS,
    assert_tiny,
    reference,
    tiny_gguf,
    tiny_parts,
)
from tests.support.gguf_files import write_gguf

DOWN = "blk.0.ffn_down.weight"


@pytest.mark.parametrize(("version", "alignment"), [(2, None), (3, None), (3, 256)])
def test_tensors_are_views_of_the_file(tmp_path, version, alignment):
    path = tiny_gguf(tmp_path, {"general.alignment": alignment}, version=version)
    checkpoint = open_checkpoint(path)
    assert_tiny(checkpoint)
    assert not any(x.data.flags.writeable for x in checkpoint.weights.values())
    assert checkpoint.name == "tiny"
    assert checkpoint.vocabulary["tokenizer.ggml.tokens"] == ["a", "", "é", "世界"]
    for tensor in gguf.GGUFReader(path).tensors:
        np.testing.assert_array_equal(tensor.data, TENSORS[tensor.name])


def test_formats_have_the_numbers_of_the_gguf_package():
    assert {x.value: x.name.lower() for x in gguf.GGMLQuantizationType}.items() <= TYPES.items()
    assert FORMATS.keys() <= set(TYPES.values())


def test_matrices_keep_their_format_and_the_rest_is_float32(tmp_path):
    blocks = encode(TENSORS[DOWN], "q6_k")
    narrow = {"token_embd.weight": bfloat16, "blk.0.attn_q.weight": "e", "output_norm.weight": "e"}
    tensors = {name: TENSORS[name].astype(dtype) for name, dtype in narrow.items()}
    path = tiny_gguf(tmp_path, tensors=tensors | {DOWN: ((32, 256), blocks, "q6_k")})
    weights = open_checkpoint(path).weights
    assert [weights[name].data.dtype for name in narrow] == [bfloat16, np.float16, np.float32]
    assert (weights[DOWN].shape, weights[DOWN].format) == ((32, 256), "q6_k")
    np.testing.assert_array_equal(weights[DOWN].data, blocks, strict=True)


def test_joined_projections_are_split(tmp_path):
    names = [f"blk.0.attn_{x}.weight" for x in "qkv"]
    joined = encode(np.vstack([TENSORS[name] for name in names]), "q8_0")
    tensors = dict.fromkeys(names) | {"blk.0.attn_qkv.weight": ((64, 32), joined, "q8_0")}
    weights = open_checkpoint(tiny_gguf(tmp_path, tensors=tensors)).weights
    for name in names:
        np.testing.assert_array_equal(weights[name].data, encode(TENSORS[name], "q8_0"))


def test_layers_that_predict_further_tokens_are_left_out(tmp_path):
    metadata = {"llama.block_count": 2, "llama.nextn_predict_layers": 1}
    path = tiny_gguf(tmp_path, metadata, {"blk.1.nextn.eh_proj.weight": TENSORS[DOWN]})
    assert_tiny(open_checkpoint(path))


def test_parts(tmp_path):
    paths = tiny_parts(tmp_path)
    for path in paths:
        assert_tiny(open_checkpoint(path))
    assert open_checkpoint(paths[0]).name == "tiny"
    with pytest.raises(ModelError, match="is part 2 of 3"):
        open_checkpoint(paths[1].rename(tmp_path / "alone.gguf"))
    with pytest.raises(MissingFileError, match="00002-of-00003"):
        open_checkpoint(paths[0])


def test_the_identity_follows_the_file(tmp_path):
    path = tiny_gguf(tmp_path)
    first = open_checkpoint(path).identity
    assert open_checkpoint(str(path)).identity == first
    os.utime(path, (1, 1))
    assert open_checkpoint(path).identity != first


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "message"),
    [
        ({"general.architecture": "mamba"}, {}, UnsupportedError, "architecture 'mamba'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, UnsupportedError, "longrope"),
        ({"prism.hadamard.version": 1}, {}, UnsupportedError, "hadamard"),
        ({"llama.expert_count": 8}, {}, UnsupportedError, "expert_count"),
        ({"llama.attention.causal": False}, {}, UnsupportedError, "causal"),
        ({"llama.block_count": None}, {}, ModelError, "'llama.block_count' is missing"),
        ({"llama.block_count": 2**31}, {}, ModelError, "block_count' must be an integer"),
        ({"llama.block_count": 2}, {}, ModelError, "lacks tensors: 'blk.1.attn_norm"),
        ({"llama.attention.head_count_kv": [2]}, {}, ModelError, "must be an integer"),
        ({"llama.attention.head_count_kv": 3}, {}, ModelError, "cannot share 3"),
        ({"llama.rope.freq_base": float("nan")}, {}, ModelError, "positive number"),
        ({}, {DOWN: TENSORS[DOWN].T}, ModelError, r"must be \[32, 256\], got \[256, 32\]"),
        ({}, {DOWN: ((32, 256), np.zeros(2112, "B"), "iq2_xxs")}, UnsupportedError, "iq2_xxs"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f")}, UnsupportedError, "attn_sinks"),
        ({}, {"rope_freqs.weight": np.zeros(4, "f")}, ModelError, "4 positive floats"),
    ],
)
def test_refusals(tmp_path, metadata, tensors, error, message):
    with pytest.raises(error, match=message):
        open_checkpoint(tiny_gguf(tmp_path, metadata, tensors))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"", ModelError, "is empty"),
        (b"<html>", ModelError, "not a GGUF file"),
        (b"version git-lfs/spec/v1\n", ModelError, "Git LFS"),
        (b"GGUF\1\0\0\0", UnsupportedError, "version 1"),
        (b"GGUF\0\0\0\3", UnsupportedError, "big-endian"),
    ],
)
def test_other_files(tmp_path, data, error, message):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(error, match=message):
        open_checkpoint(tmp_path / "m.gguf")


def header_size(data):
    return len(data) - sum(array.nbytes for array in TENSORS.values())


def test_every_truncation_is_named(tmp_path):
    data = tiny_gguf(tmp_path).read_bytes()
    for length in [*range(1, header_size(data)), *range(len(data) - 1, 0, -997)]:
        path = tmp_path / f"{length}.gguf"
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            open_checkpoint(path)


def mutated(header, choices):
    at, data = choices.randrange(len(header)), bytearray(header)
    match choices.randrange(4):
        case 0:
            data[at] ^= 1 << choices.randrange(8)
        case 1:
            number = 2 ** choices.randrange(64) - choices.randrange(2)
            data[at : at + 8] = number.to_bytes(8, "little")
        case 2:
            data[at : at + choices.randrange(16)] = choices.randbytes(choices.randrange(16))
        case 3:
            data[at] = choices.randrange(14)
    return data


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_header_gets_our_error_in_little_memory(tmp_path, seed):
    """A change to a token or to a number may leave a valid file."""
    data, choices, refused = tiny_gguf(tmp_path).read_bytes(), random.Random(seed), 0
    header, body = data[: header_size(data)], data[header_size(data) :]
    tracemalloc.start()
    try:
        for trial in range(400):
            path = tmp_path / f"{trial}.gguf"
            path.write_bytes(mutated(header, choices) + body)
            try:
                open_checkpoint(path)
            except (ModelError, UnsupportedError) as error:
                assert path.name in str(error)
                refused += 1
            path.unlink()
        assert refused > 300 and tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", ["gemma3-linear-capped", "qwen2-yarn", "qwen35", "qwen3moe"])
def test_a_setting_of_any_value_gets_our_error(tmp_path, case):
    file, refused = GgufFile(reference(case) / "model.gguf"), 0
    kept = {"token_embd.weight": file.weights()["token_embd.weight"]}
    settings = {k: x for k, x in file.metadata.items() if not k.startswith("tokenizer.")}
    for key in settings:
        for value in (0, 1, -1, 2**32 - 1, 0.5, float("inf"), "x", ["x"], [1, 2], True):
            path = write_gguf(tmp_path / f"{refused}.gguf", settings | {key: value}, kept)
            with pytest.raises((ModelError, UnsupportedError)):
                open_checkpoint(path)
            path.unlink()
            refused += 1
