"""Each architecture against transformers' logits, through a prompt and through decoding."""

from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

from pumice import llm
from pumice.llm.engine import batching
from pumice.llm.files.opening import open_checkpoint
from tests.llm.files import definition
from tests.llm.files.samples import every_case, reference

EXACT = {"precision": "exact", "cache": "float32"}
FAMILIES = ["llama", "qwen2", "qwen3moe", "qwen35", "gemma3"]


def expected(case):
    saved = np.load(reference(case) / "reference.npz")
    return saved["tokens"].tolist(), saved["logits"]


@every_case
@pytest.mark.parametrize("kind", ["hf", "model.gguf"])
def test_a_prompt(case, kind, gpu):
    tokens, logits = expected(case)
    found = llm.load(reference(case) / kind, device=gpu, **EXACT).logits(tokens)
    np.testing.assert_allclose(found, logits, atol=2e-4)


@every_case
@pytest.mark.parametrize("chunk", [1, 7])
def test_token_by_token_and_in_chunks(case, chunk, gpu):
    tokens, logits = expected(case)
    with mock.patch.object(batching, "CHUNK", chunk):
        found = llm.load(reference(case) / "model.gguf", device=gpu, **EXACT).logits(tokens)
    np.testing.assert_allclose(found, logits, atol=2e-4)


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize(("cache", "tolerance"), [("float16", 0.01), ("int8", 0.04)])
def test_the_default_precision(case, cache, tolerance, device):
    tokens, logits = expected(case)
    found = llm.load(reference(case) / "model.gguf", device=device, cache=cache).logits(tokens)
    assert np.median(np.abs(found - logits).max(1)) < tolerance * np.abs(logits).max()


@pytest.mark.parametrize("case", FAMILIES)
def test_sequences_that_are_decoded_together(case, gpu):
    """They cross a page's end at different steps, and one waits for a place."""
    path, tokens = reference(case) / "model.gguf", expected(case)[0] * 2
    model, checkpoint = llm.load(path, device=gpu, batch=2, **EXACT), open_checkpoint(path)
    prompts = [tokens[:61], tokens[5:7], tokens[9:67]]
    replies = [model.generate(x, max_tokens=8, seed=1, logprobs=0).steps() for x in prompts]
    firsts = [next(reply) for reply in replies]
    for prompt, first, reply in zip(prompts, firsts, replies, strict=True):
        picked = [step.token for step in [first, *reply] if step.token]
        ids = [token.id for token in picked]
        rows = log_softmax(definition.logits(checkpoint, np.array(prompt + ids)), 1)
        wanted = rows[len(prompt) - 1 + np.arange(len(ids)), ids]
        np.testing.assert_allclose([token.logprob for token in picked], wanted, atol=2e-4)


@pytest.mark.parametrize("case", ["qwen3moe", "qwen35"])
@pytest.mark.parametrize("device", ["small"], indirect=True)
def test_quantised_weights_with_few_bindings(case, device):
    path, tokens = reference(case) / "hf", expected(case)[0]
    ours, plain = (llm.load(path, device=x, quantize="q4_k", **EXACT) for x in (device, "cpu"))
    for count in 1, 40:
        np.testing.assert_allclose(
            ours.logits(tokens[:count]), plain.logits(tokens[:count]), atol=2e-4
        )


def test_a_state_is_reused_only_where_a_prompt_goes_on_from_it():
    model = llm.load(reference("qwen35") / "model.gguf", device="cpu", **EXACT)
    tokens, logits = expected("qwen35")

    def next_after(count):
        reply = model.generate(tokens[:count], max_tokens=1, logprobs=1)
        ((_, logprob),) = next(reply.steps()).token.top
        assert logprob == pytest.approx(log_softmax(logits[count - 1]).max(), abs=2e-4)
        return reply.cached_tokens

    assert [*map(next_after, (20, 30, 25, 40))] == [0, 20, 0, 30]
