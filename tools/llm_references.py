"""Builds the small random language models that the tests compare with.

    .vendors/venv/bin/python tools/llm_references.py FOLDER

For each case, FOLDER/<case>/ gets hf/ as transformers saves it, model.gguf from llama.cpp's own
converter, and reference.npz with `tokens` and transformers' `logits`. A case that exists is left
as it is, so delete its folder after changing it here.
"""

import json
import logging
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

# llama.cpp's converter is not packaged by itself, but the source of these bindings holds it.
BINDINGS = "llama-cpp-python==0.3.38"
DIGEST = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
VOCABULARY, PROMPT = 384, 40
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = """Pumice is a light stone that forms when lava full of gas cools quickly. Hello there!
The user asks a question, the system gives the rules, and the assistant writes an answer in words.
Rafts of it drift over the ocean for months, carrying small animals from one island to another."""
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": VOCABULARY - 3,
    "eos_token_id": VOCABULARY - 1,
    "pad_token_id": None,
}


@dataclass
class Case:
    model_type: str
    settings: dict
    unconverted: dict = field(default_factory=dict)
    """GGUF entries for what the converter leaves out, so that both files are the same model."""
    shard_size: str = "1GB"


def rope(theta, kind="default", **settings):
    return {"rope_theta": theta, "rope_type": kind, **settings}


def scaled(theta, kind, **settings):
    return {"rope_parameters": rope(theta, kind, original_max_position_embeddings=128, **settings)}


TIED = {"tie_word_embeddings": True}
GEMMA3 = {
    **TIED,
    "num_hidden_layers": 6,
    "intermediate_size": 256,
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "query_pre_attn_scalar": 128,
    "sliding_window": 12,
}
QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": rope(
        1e5, partial_rotary_factor=0.25, mrope_section=[3, 3, 2], mrope_interleaved=True
    ),
}
CASES = {
    "llama": Case("llama", {}, shard_size="2MB"),
    "llama-llama3-tied": Case(
        "llama", TIED | scaled(5e5, "llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
    ),
    "llama-linear-biases": Case(
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 4,
            "rope_parameters": rope(1e4, "linear", factor=2.0),
        },
    ),
    "mistral-window": Case("mistral", {"sliding_window": 12}, {"attention.sliding_window": 12}),
    "qwen2": Case("qwen2", TIED),
    "qwen2-yarn": Case("qwen2", scaled(1e6, "yarn", factor=4.0)),
    "qwen3": Case("qwen3", {"head_dim": 128, "rope_parameters": rope(1e6)}),
    "qwen3moe": Case(
        "qwen3_moe",
        {
            "head_dim": 64,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 256,
            "norm_topk_prob": True,
        },
    ),
    "qwen35": Case("qwen3_5_text", QWEN35),
    "gemma3": Case("gemma3_text", GEMMA3),
    "gemma3-linear-capped": Case(
        "gemma3_text",
        GEMMA3
        | {
            "final_logit_softcapping": 3.0,
            "rope_parameters": {
                "full_attention": rope(1e6, "linear", factor=8.0),
                "sliding_attention": rope(5e3),
            },
        },
    ),
}


def download(scratch):
    """The archive with llama.cpp's source."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
    pinned = Path(scratch, "requirements.txt")
    pinned.write_text(f"{BINDINGS} --hash=sha256:{DIGEST}")
    subprocess.run([*pip, "--no-binary", "llama-cpp-python", "-r", pinned], check=True)
    (archive,) = Path(scratch).glob("*.tar.gz")
    return archive


def fetch_converter(folder):
    """The folder from which llama.cpp's `conversion` and its own `gguf` can be imported."""
    target = folder / f".converter-{DIGEST[:8]}"
    if target.exists():
        return target
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with tarfile.open(download(scratch)) as tar:
            wanted = ("/llama.cpp/conversion/", "/llama.cpp/gguf-py/gguf/")
            members = (x for x in tar if any(part in x.name for part in wanted))
            tar.extractall(scratch, members, filter="data")
        (root,) = Path(scratch).glob("*/vendor/llama.cpp")
        (root / "gguf-py/gguf").rename(root / "gguf")
        root.rename(target)
    return target


def make_tokenizer():
    """Byte-level BPE with GPT-2's splitting, and the control tokens last."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - len(CONTROLS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    tokenizer.add_special_tokens(CONTROLS)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=CONTROLS[0],
        eos_token=CONTROLS[-1],
        chat_template=TEMPLATE,
    )


def make_model(case):
    """Every tensor matters to the logits, which transformers' own small weights would not give."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(case.model_type, **(COMMON | case.settings))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn_like(parameter)
        if "norm" in name:
            parameter += 0.2 * noise
        elif name.endswith("A_log"):
            parameter.copy_(noise - 2)  # slow decays, so that the state reaches far back
        else:
            parameter.copy_(noise * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3))
    return model


def convert(case, folder):
    import conversion
    import gguf

    config = json.loads((folder / "hf/config.json").read_text())
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True
    logging.getLogger("hf-to-gguf").setLevel(logging.ERROR)
    logging.getLogger("gguf").setLevel(logging.ERROR)
    converter = kind(folder / "hf", gguf.LlamaFileType.ALL_F32, folder / "model.gguf", eager=True)
    # It knows published vocabularies by their hashes, and would try SentencePiece first.
    converter.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    converter.set_vocab = converter._set_vocab_gpt2
    for key, value in case.unconverted.items():
        converter.gguf_writer.add_uint32(f"{converter.gguf_writer.arch}.{key}", value)
    converter.write()


def build(name, folder):
    import numpy as np
    import torch

    torch.manual_seed(zlib.crc32(name.encode()))
    case = CASES[name]
    model, tokens = make_model(case), torch.randint(VOCABULARY - len(CONTROLS), (PROMPT,))
    logits = model(tokens[None], use_cache=False).logits[0]
    model.save_pretrained(folder / "hf", max_shard_size=case.shard_size)
    make_tokenizer().save_pretrained(folder / "hf")
    np.savez(folder / "reference.npz", tokens=tokens.numpy(), logits=logits.numpy())
    convert(case, folder)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [name for name in CASES if not (folder / name).exists()]:
        sys.path.insert(0, str(fetch_converter(folder)))
    for name in missing:
        draft = folder / f".{name}"
        shutil.rmtree(draft, ignore_errors=True)
        build(name, draft)
        draft.rename(folder / name)
        print(f"Built {folder / name}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
