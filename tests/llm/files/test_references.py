"""Against transformers' logits, and the files of llama.cpp's converter."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pumice.llm.files.opening import open_checkpoint
from tests.llm.files import definition
from tests.llm.files.samples import changed, every_case, reference


@every_case
@pytest.mark.parametrize("kind", ["hf", "model.gguf"])
def test_a_checkpoint_means_what_transformers_computes(case, kind):
    expected = np.load(reference(case) / "reference.npz")
    found = definition.logits(open_checkpoint(reference(case) / kind), expected["tokens"])
    assert expected["logits"].std() > 0.5
    np.testing.assert_allclose(found, expected["logits"], atol=2e-4)


@every_case
def test_both_kinds_of_file_agree(case):
    folder, file = (open_checkpoint(reference(case) / kind) for kind in ("hf", "model.gguf"))
    assert file.config.epsilon == pytest.approx(folder.config.epsilon)
    assert replace(file.config, layers=(), epsilon=0) == replace(
        folder.config, layers=(), epsilon=0
    )
    assert folder.weights.keys() == file.weights.keys()
    for name, weight in file.weights.items():
        ours, theirs = folder.weights[name].data, weight.data
        assert ours.shape == theirs.shape == weight.shape
        if file.config.architecture in ("llama", "qwen35"):  # the converter reorders these
            ours, theirs = np.sort(ours, None), np.sort(theirs, None)
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, strict=True, err_msg=name)


def test_the_vocabulary_is_what_the_gguf_package_reads():
    path = reference("qwen2") / "model.gguf"
    fields = gguf.GGUFReader(path).fields
    expected = {key: x.contents() for key, x in fields.items() if key.startswith("tokenizer.")}
    found = open_checkpoint(path).vocabulary
    assert {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in found.items()} == expected


def assert_same_when_rewritten(case, folder, rewrite_config, rewrite_tensors=dict):
    source = reference(case) / "hf"
    config = rewrite_config(json.loads((source / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        rewrite_tensors(load_file(source / "model.safetensors")), folder / "model.safetensors"
    )
    expected, found = open_checkpoint(source), open_checkpoint(folder)
    assert found.config == expected.config and found.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        np.testing.assert_array_equal(found.weights[name].data, weight.data, strict=True)


OLDER = {
    "qwen2-yarn": {
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        "sliding_window": 8,
        "max_window_layers": 0,
    },
    "gemma3-linear-capped": {
        "rope_local_base_freq": 5e3,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    },
    "qwen35": {"rope_theta": 1e5},
}


@pytest.mark.parametrize("case", OLDER)
def test_configs_from_before_transformers_5(case, tmp_path):
    changes = {"rope_parameters": None, "layer_types": None} | OLDER[case]
    assert_same_when_rewritten(case, tmp_path, lambda config: changed(config, changes))


@pytest.mark.parametrize(
    ("case", "prefix", "spare"),
    [
        ("gemma3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
        ("qwen35", "model.language_model.", ["model.visual.a", "mtp.fc.weight"]),
    ],
)
def test_the_text_part_of_a_model_with_vision(case, prefix, spare, tmp_path):
    def nested(tensors):
        renamed = {name.replace("model.", prefix): x for name, x in tensors.items()}
        return renamed | dict.fromkeys(spare, np.zeros(3, np.int64))

    assert_same_when_rewritten(case, tmp_path, lambda text: {"text_config": text}, nested)


def test_experts_that_are_stored_stacked(tmp_path):
    def stacked(tensors):
        for stem in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                np.stack([tensors.pop(f"{stem}.{index}.{name}_proj.weight") for index in range(6)])
                for name in ("gate", "up", "down")
            )
            tensors |= {f"{stem}.gate_up_proj": np.hstack([gate, up]), f"{stem}.down_proj": down}
        return tensors

    assert_same_when_rewritten("qwen3moe", tmp_path, dict, stacked)


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35"])
def test_routers_and_gates_are_not_quantised(case):
    weights = open_checkpoint(reference(case) / "hf", quantize="q4_k").weights
    for name, weight in weights.items():
        is_small = any(x in name for x in ("norm", "gate_inp", "ssm")) and "ssm_out" not in name
        assert weight.format == ("" if is_small else "q4_k"), name
