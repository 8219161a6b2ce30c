"""Fetches llama.cpp's vocabularies, expected tokens and chat templates for the tests.

python -m tools.llm_vocabularies FOLDER puts them in FOLDER/vocabularies. The tests look in the
folder that PUMICE_TEST_REFERENCES names, or else in .references.
"""

import sys
import tarfile
import tempfile
from pathlib import Path

from tools.llm_references import BINDINGS, download

VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "starcoder"]
TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "google-gemma-2-2b-it",
    "meta-llama-Llama-3.2-3B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
]
FILES = {f"ggml-vocab-{name}.gguf{end}" for name in VOCABULARIES for end in ("", ".inp", ".out")}
FILES |= {f"{name}.jinja" for name in TEMPLATES}


def main(folder):
    if all((folder / name).exists() for name in FILES):
        return
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(download(scratch)) as archive:
        for member in archive:
            if (name := Path(member.name).name) in FILES:
                (folder / name).write_bytes(archive.extractfile(member).read())
    if missing := sorted(name for name in FILES if not (folder / name).exists()):
        sys.exit(f"{BINDINGS} lacks {', '.join(missing)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "vocabularies")
