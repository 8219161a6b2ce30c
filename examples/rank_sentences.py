"""Ranks sentences by how near their meaning is to a question, with MiniLM.

Usage: python examples/rank_sentences.py ["a question" ["a sentence" ...]]
"""

import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pumice

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "Which rock can float on water?"
SENTENCES = [
    "The orchestra tuned up before the second half.",
    "Granite is dense and hard, and makes a good worktop.",
    "Knead the dough until it springs back.",
    "Pumice is volcanic stone so full of gas bubbles that it drifts across oceans.",
    "A graphics card runs thousands of threads at once.",
    "The ferry leaves the harbour at noon.",
]


def embed(session, tokenizer, texts):
    """A unit vector for each text: the mean of its tokens' vectors."""
    tokens = [tokenizer.encode(text).ids for text in texts]
    ids = np.zeros((len(texts), max(map(len, tokens))), np.int64)
    for row, own in zip(ids, tokens, strict=True):
        row[: len(own)] = own
    mask = np.sign(ids)  # 0 is the padding token
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (states,) = session.run(None, feeds)
    sums = (states * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(question=QUESTION, *sentences):
    sentences = sentences or SENTENCES
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    session = pumice.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    print(f"Running {REPOSITORY} on {session.device.id} ({session.device.name}).")

    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        asked, *answers = embed(session, tokenizer, [question, *sentences])
        seconds.append(time.perf_counter() - start)
    print(f"\n{question}")
    for score, sentence in sorted(zip(np.dot(answers, asked), sentences, strict=True))[::-1]:
        print(f"  {score:5.2f}  {sentence}")
    print(f"\nThe first call took {seconds[0]:.2f} s, and the second {seconds[1] * 1e3:.1f} ms.")


if __name__ == "__main__":
    main(*sys.argv[1:])
