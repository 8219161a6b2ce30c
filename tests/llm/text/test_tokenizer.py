import json
import random
import sys

import pytest
import tokenizers

from pumice.core.errors import ArgumentError, InputError, ModelError, UnsupportedError
from pumice.llm.text.tokenizer import Tokenizer
from tests.llm.text.vocabularies import (
    byte_level,
    byte_level_folder,
    fetched,
    folder,
    real,
    real_entries,
    sentencepiece,
    spelled,
)

SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PIECE_MERGES = ["h e", "l l", "he ll", "hell o", "▁ hello", "s >", "< s>"]


@pytest.mark.parametrize(
    "name", ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "starcoder"]
)
def test_real_vocabularies_give_the_tokens_of_llama_cpp(name):
    tokenizer = real(name)
    texts = fetched(f"ggml-vocab-{name}.gguf.inp").read_bytes().decode()
    lines = fetched(f"ggml-vocab-{name}.gguf.out").read_text().splitlines()
    for text, line in zip(texts.split("\n__ggml_vocab_test__\n")[:-1], lines, strict=True):
        assert tokenizer.encode(text, begin=False) == [int(word) for word in line.split()]
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_merges_from_scores_follow_the_definition_of_sentencepiece():
    entries = real_entries("llama-spm")
    scores = dict(zip(*(entries[f"tokenizer.ggml.{k}"] for k in ("tokens", "scores")), strict=True))
    rng = random.Random(0)
    for _ in range(300):
        parts = rng.choices(["a", "the", "in", "-", "=", ".", " ", "    ", "*", "ss"], k=12)
        text = "".join(part * rng.choice([1, 1, 2, 7]) for part in parts)
        pieces = list("▁" + text.replace(" ", "▁"))
        while pairs := [
            (-scores[joined], i)
            for i in range(len(pieces) - 1)
            if (joined := pieces[i] + pieces[i + 1]) in scores
        ]:
            _, i = min(pairs)
            pieces[i : i + 2] = [pieces[i] + pieces[i + 1]]
        assert spelled(entries, real("llama-spm").encode(text, begin=False)) == pieces


@pytest.mark.parametrize("make", [byte_level, sentencepiece, byte_level_folder])
@pytest.mark.parametrize(
    "text", ["", " ", " hello  ", "a\0b", "é 😀 字\U0010ffff", "\r\n \n\t", "<s><think><b></s>"]
)
def test_text_comes_back(make, text):
    tokenizer = Tokenizer(make())
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("pre", ["llama-bpe", "tekken", "qwen35", "smollm"])
@pytest.mark.parametrize("character", " \na!")
def test_long_runs_come_back(pre, character):
    tokenizer, text = Tokenizer(byte_level(pre=pre)), character * 200_000 + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_tekken_splits_where_the_case_changes():
    for pre, expected in [("tekken", ["he", "Ab"]), ("qwen2", ["h", "eA", "b"])]:
        vocabulary = byte_level(pre=pre, merges=["e A", "h e", "A b"])
        vocabulary["tokenizer.ggml.tokens"][257] = "eA"
        assert spelled(vocabulary, Tokenizer(vocabulary).encode("heAb", begin=False)) == expected


def test_control_tokens_count_only_on_request():
    vocabulary, text = byte_level(), "<|im_end|><think><b>"
    tokenizer = Tokenizer(vocabulary)
    as_tokens = spelled(vocabulary, tokenizer.encode(text, special=True))
    assert as_tokens == ["<|im_end|>", "<think>", "<b>"]
    assert spelled(vocabulary, tokenizer.encode(text)) == [*"<|im_end|><think>", "<b>"]


def test_merges_do_not_lead_to_a_control_token():
    tokenizer = Tokenizer(folder(sentencepiece(), PIECE_MERGES, normalizer=SPACES))
    assert spelled(sentencepiece(), tokenizer.encode("<s>")) == [*"<s>"]


def test_the_first_token_is_added_once_and_only_if_wanted():
    tokenizer = Tokenizer(sentencepiece())
    for text in ("hello", "<s>hello", "<s> hello"):
        assert spelled(sentencepiece(), tokenizer.encode(text, special=True)) == ["<s>", "▁hello"]
    assert spelled(sentencepiece(), tokenizer.encode("hello", begin=False)) == ["▁hello"]
    assert Tokenizer(byte_level()).encode("") == []
    assert spelled(byte_level(), Tokenizer(byte_level(pre="llama-bpe")).encode("")) == ["<s>"]


def test_a_folder_says_what_comes_first():
    single = [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]
    processor = {"type": "TemplateProcessing", "single": single}
    for files in (
        byte_level_folder({"add_bos_token": True}),
        byte_level_folder(post_processor={"type": "Sequence", "processors": [processor]}),
    ):
        assert spelled(byte_level(), Tokenizer(files).encode("")) == ["<s>"]
    assert Tokenizer(byte_level_folder()).encode("") == []


def test_gemma_has_no_first_space_and_matches_its_blank_lines():
    vocabulary = sentencepiece(add_space_prefix=False)
    tokenizer = Tokenizer(vocabulary)
    ids = tokenizer.encode("hello\n\nhello hello", begin=False)
    assert spelled(vocabulary, ids) == ["hello", "\n\n", "hello", "▁hello"]
    assert tokenizer.decode(ids[-1:]) == " hello"


def metaspace(scheme):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"pre_tokenizer": step}


@pytest.mark.parametrize(
    "steps",
    [
        {"normalizer": SPACES},
        {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES],
            }
        },
        *map(metaspace, ["first", "always", "never"]),
    ],
)
def test_a_folder_gives_the_tokens_of_the_library_alone(steps):
    files = folder(sentencepiece(), PIECE_MERGES, **steps)
    whole = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    whole = whole.compile() if hasattr(whole, "compile") else whole
    tokenizer, rng = Tokenizer(files), random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["hello", " ", "<s>", "\n\n", "é"], k=5))
        assert tokenizer.encode(text, special=True) == whole.encode(text).ids


def test_added_tokens_can_take_the_spaces_beside_them():
    files = byte_level_folder()
    files["tokenizer.json"] = files["tokenizer.json"].replace('strip": false', 'strip": true')
    ids = Tokenizer(files).encode("a <s>\n b", special=True)
    assert spelled(byte_level(), ids) == ["a", "<s>", "b"]


def test_ends():
    expected = {"</s>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"}
    assert set(spelled(byte_level(), Tokenizer(byte_level()).ends)) == expected
    first = byte_level()["tokenizer.ggml.bos_token_id"]
    files = byte_level_folder() | {"generation_config.json": json.dumps({"eos_token_id": [first]})}
    assert set(spelled(byte_level(), Tokenizer(files).ends)) == expected | {"<s>"}


def test_bytes():
    tokenizer = Tokenizer(sentencepiece())
    assert [tokenizer.bytes_of(token) for token in (0, 1, 2, tokenizer.size)] == [b""] * 4
    assert tokenizer.bytes_of(3 + 0xE9) == b"\xe9"
    assert tokenizer.decode([3 + 0xE9]) == "\ufffd"
    tokenizer = Tokenizer(byte_level())
    assert b"".join(map(tokenizer.bytes_of, range(256))) == bytes(range(256))


def test_bad_arguments():
    tokenizer = Tokenizer(byte_level())
    with pytest.raises(InputError, match=r"surrogate U\+D800"):
        tokenizer.encode("a\ud800")
    with pytest.raises(ArgumentError, match="got bytes"):
        tokenizer.encode(b"a")
    with pytest.raises(InputError, match="negative"):
        tokenizer.decode([-1])


@pytest.mark.parametrize(
    ("vocabulary", "error", "message"),
    [
        ({}, UnsupportedError, "no tokenizer"),
        (byte_level(model="bert"), UnsupportedError, "'bert'"),
        (byte_level(pre="falcon"), UnsupportedError, "pre-tokenizer 'falcon'"),
        ({"tokenizer.json": '{"model": {"type": "Unigram"}}'}, UnsupportedError, "Unigram"),
        ({"tokenizer.json": '{"version": "9.0"}'}, UnsupportedError, "'9.0'"),
        ({"tokenizer.json": "{"}, ModelError, "not JSON"),
        ({"tokenizer.ggml.model": "gpt2"}, ModelError, "lacks 'tokens'"),
        (byte_level(token_type=[1]), ModelError, "1 types"),
        (byte_level(merges=["no such"]), ModelError, "cannot be built"),
        (sentencepiece(scores=[0.0]), ModelError, "damaged"),
    ],
)
def test_bad_vocabularies(vocabulary, error, message):
    with pytest.raises(error, match=message):
        Tokenizer(vocabulary)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UnsupportedError, match=r"tokenizers: pip install 'pumice\[llm\]'"):
        Tokenizer(byte_level())
