import json
import random

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from pumice.core.errors import MissingFileError, ModelError, UnsupportedError
from pumice.llm.files.folder_config import model_settings, read_config
from pumice.llm.files.opening import open_checkpoint
from tests.llm.files.samples import (
    CONFIG,
    TENSORS,
    THEIR_TENSORS,
    assert_tiny,
    reference,
    tiny_folder,
    tiny_gguf,
)

TABLE = TENSORS["token_embd.weight"]


def test_a_bom_and_crlf_do_not_matter(tmp_path):
    tiny_folder(tmp_path)
    texts = {"config.json": json.dumps(CONFIG, indent=2), "chat_template.jinja": "é\n{{ x }}\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    checkpoint = open_checkpoint(tmp_path)
    assert_tiny(checkpoint)
    assert checkpoint.vocabulary == texts


def test_matrices_stay_views_and_norms_become_float32(tmp_path):
    narrow = {name: array.astype(bfloat16) for name, array in THEIR_TENSORS.items()}
    for weight in open_checkpoint(tiny_folder(tmp_path, tensors=narrow)).weights.values():
        assert weight.data.dtype == (bfloat16 if len(weight.shape) == 2 else np.float32)
        assert len(weight.shape) == 1 or not weight.data.flags.writeable


@pytest.mark.parametrize(("head", "stays"), [(TABLE.copy(), False), (TABLE + 1, True)])
def test_a_tied_head_stays_only_if_it_differs(tmp_path, head, stays):
    checkpoint = open_checkpoint(tiny_folder(tmp_path, tensors={"lm_head.weight": head}))
    assert ("output.weight" in checkpoint.weights) == stays


@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"model_type": "llama", "sliding_window": 8}, [None, None, None]),
        ({"model_type": "mistral"}, [4096, 4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None, None]),
        (
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 2},
            [None, None, 4096],
        ),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 2}, [4096, None, 4096]),
    ],
)
def test_windows(settings, windows):
    config = read_config(model_settings(CONFIG | {"num_hidden_layers": 3} | settings, "config"))
    assert [layer.window for layer in config.layers] == windows


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        ({"model_type": "phi3"}, {}, UnsupportedError, "architecture 'phi3'"),
        ({"hidden_act": "relu"}, {}, UnsupportedError, "relu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, {}, UnsupportedError, "dynamic"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, UnsupportedError, "awq"),
        ({"layer_types": ["chunked_attention"]}, {}, UnsupportedError, "chunked_attention"),
        ({"tie_word_embeddings": False}, {}, ModelError, "lacks 'lm_head.weight'"),
        ({"vocab_size": 5}, {}, ModelError, r"must be \[5, 32\]"),
        ({}, {"score.weight": TABLE.copy()}, UnsupportedError, "score.weight"),
        ({}, {"model.norm.weight": None}, ModelError, "lacks tensors: 'output_norm.weight'"),
        ({}, {"model.norm.weight": np.ones(32, "b")}, UnsupportedError, "format I8"),
    ],
)
def test_refusals(tmp_path, config, tensors, error, message):
    with pytest.raises(error, match=message):
        open_checkpoint(tiny_folder(tmp_path, config, tensors))


def test_rotated_weights_are_refused(tmp_path):
    (tiny_folder(tmp_path) / "hadamard_packing.json").write_text("{}")
    with pytest.raises(UnsupportedError, match="rotated weights"):
        open_checkpoint(tmp_path)


def test_missing_files(tmp_path):
    with pytest.raises(MissingFileError, match="absent does not exist"):
        open_checkpoint(tmp_path / "absent")
    tiny_gguf(tmp_path)
    with pytest.raises(MissingFileError, match=r"no config\.json.*tiny\.gguf"):
        open_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(MissingFileError, match=r"no model\.safetensors"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("shard", ["../a.safetensors", "..\\a.safetensors", "{}/a.safetensors", 1])
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, shard):
    save_file(THEIR_TENSORS, tmp_path / "a.safetensors")
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    places = dict.fromkeys(THEIR_TENSORS, shard if shard == 1 else shard.format(tmp_path))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ModelError, match="no shard in its folder"):
        open_checkpoint(folder)


def test_damaged_safetensors(tmp_path):
    path = tiny_folder(tmp_path) / "model.safetensors"
    data, choices, refused = path.read_bytes(), random.Random(0), 0
    for length in (3, 100, len(data) - 1):
        path.unlink()
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated"):
            open_checkpoint(tmp_path)
    for _ in range(300):
        damaged = bytearray(data)
        damaged[choices.randrange(int.from_bytes(data[:8], "little"))] = choices.choice(
            b'09-.,"[\xff'
        )
        path.unlink()
        path.write_bytes(damaged)
        try:
            open_checkpoint(tmp_path)
        except (ModelError, UnsupportedError):
            refused += 1
    assert refused > 250


@pytest.mark.parametrize("case", ["gemma3-linear-capped", "qwen2-yarn", "qwen35", "qwen3moe"])
def test_a_setting_of_any_value_gets_our_error(case):
    config, refused = json.loads((reference(case) / "hf/config.json").read_text()), 0
    for value in (None, 0, 1, -1, 10**400, 0.5, float("nan"), "x", [[]], {"type": []}, True):
        rope = config["rope_parameters"]
        inner = [{"rope_parameters": rope | {key: value}} for key in rope]
        for change in [*({key: value} for key in config), *inner]:
            try:
                read_config(model_settings(config | change, "config.json"))
            except (ModelError, UnsupportedError) as error:
                assert "config.json" in str(error)
                refused += 1
    assert refused > 100
