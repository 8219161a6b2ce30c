"""Compares SmolLM2-135M-Instruct with transformers' greedy text and llama.cpp's perplexity.

    .vendors/venv/bin/python -m tools.check_smollm --device vulkan:0

The perplexity is that of a Q4_K_M file from llama.cpp's own tools, so llama-quantize and
llama-perplexity must be on the PATH. conda-forge has them in the package llama.cpp.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from pumice import llm
from tools.llm_references import fetch_converter

ROOT = Path(__file__).resolve().parents[1]
REFERENCES = Path(os.environ.get("PUMICE_TEST_REFERENCES", ROOT / ".references"))
REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
TEXT, CHUNK, TOLERANCE = ROOT / "LICENSE", 256, 0.01
CHATS = [
    [("user", "Why does pumice float?")],
    [("system", "You write Python."), ("user", "Write a function that reverses a list.")],
    [("user", "My name is Zoë 🙂"), ("assistant", "Hello!"), ("user", "What is my name?")],
]


def check_text(folder, options):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = llm.load(folder, device=options.device, precision=options.precision)
    misses = 0
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        (ids,) = reference.generate(**prompt, do_sample=False, max_new_tokens=options.tokens)
        ids = ids[prompt["input_ids"].shape[1] :]
        expected = tokenizer.decode(ids, skip_special_tokens=True)
        text = "".join(model.chat(messages, temperature=0, max_tokens=options.tokens))
        misses += text != expected
        verdict = "the same" if text == expected else f"but transformers has {expected!r}"
        print(f"{len(ids)} tokens, {text!r}: {verdict}", flush=True)
    return not misses


def run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def quantize(folder, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(fetch_converter(REFERENCES)))
    import conversion
    import gguf

    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        floats, packed = Path(scratch, "bf16.gguf"), Path(scratch, "packed.gguf")
        kind = conversion.get_model_class("LlamaForCausalLM")
        converter = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, floats, eager=True)
        converter.set_vocab = converter._set_vocab_gpt2  # it would try SentencePiece first
        converter.write()
        run("llama-quantize", floats, packed, "Q4_K_M")
        packed.rename(target)


def perplexity(model, chunks):
    """As in llama-perplexity: each chunk is read alone, and only its second half is scored."""
    ids = model.tokenize(TEXT.read_text("utf-8"))[: chunks * CHUNK]
    losses = []
    for chunk in np.reshape(ids, (chunks, CHUNK)):
        logits = model.logits(chunk)[CHUNK // 2 : -1].astype(np.float64)
        picked = logits[np.arange(len(logits)), chunk[CHUNK // 2 + 1 :]]
        losses.append(np.logaddexp.reduce(logits, axis=1) - picked)
    return np.exp(np.mean(losses))


def check_perplexity(folder, options):
    if missing := [x for x in ("llama-quantize", "llama-perplexity") if not shutil.which(x)]:
        sys.exit(f"the PATH lacks {' and '.join(missing)}")
    if not (file := REFERENCES / "smollm/Q4_K_M.gguf").exists():
        quantize(folder, file)
    sizes = ["--ctx-size", CHUNK, "--batch-size", CHUNK, "--chunks", options.chunks]
    printed = run("llama-perplexity", "--model", file, "--file", TEXT, "--device", "none", *sizes)
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", printed)[1])
    model = llm.load(file, device=options.device, precision=options.precision)
    found = perplexity(model, options.chunks)
    print(f"Perplexity {found:.4f}, and llama.cpp has {expected:.4f}: {found / expected - 1:+.2%}")
    return abs(found / expected - 1) <= TOLERANCE


def main():
    from huggingface_hub import snapshot_download

    checks = {"text": check_text, "perplexity": check_perplexity}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=["half", "high", "exact"])
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--tokens", type=int, default=48, help="the most in a reply")
    parser.add_argument("--chunks", type=int, default=8, choices=range(1, 9), help="of 256 tokens")
    options = parser.parse_args()
    files = ["*.json", "model.safetensors"]
    folder = Path(snapshot_download(REPOSITORY, revision=REVISION, allow_patterns=files))
    wanted = [options.only] if options.only else checks
    if misses := [name for name in wanted if not checks[name](folder, options)]:
        sys.exit(f"Missed: {' and '.join(misses)}")


if __name__ == "__main__":
    main()
