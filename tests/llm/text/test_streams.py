import random

import pytest

from pumice.core.errors import InputError
from pumice.llm.text.streams import TextStream
from pumice.llm.text.tokenizer import Tokenizer
from tests.llm.text.vocabularies import byte_level, sentencepiece

BYTES = Tokenizer(byte_level())


def pushed(stream, tokens):
    return [*map(stream.push, tokens), stream.finish()]


def test_only_whole_characters_come_out():
    assert pushed(TextStream(BYTES, []), "é😀".encode()) == ["", "é", "", "", "", "😀", ""]
    assert pushed(TextStream(BYTES, []), b"\xffa\xc3") == ["\ufffd", "a", "", "\ufffd"]


def test_only_the_beginning_of_a_stop_string_is_held():
    stream = TextStream(BYTES, ["abc"])
    assert pushed(stream, b"xabxaab") == ["x", "", "", "abx", "", "a", "", "ab"]
    assert not stream.is_stopped


def test_text_ends_before_the_first_stop_string():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "é", " hello"], k=12))
        stop = ["".join(rng.choices(["a", "é", "o", "lo "], k=rng.randint(1, 4)))]
        stream = TextStream(BYTES, stop)
        assert "".join(pushed(stream, BYTES.encode(text))) == text.split(stop[0])[0]
        assert stream.is_stopped == (stop[0] in text)


def test_the_earlier_of_two_stop_strings_in_a_token_counts():
    assert pushed(TextStream(BYTES, ["o", "ll"]), BYTES.encode("hello!")) == ["he", "", ""]


@pytest.mark.parametrize(("prompt", "text"), [("", "hello"), ("so", " hello"), ("so</s>", "hello")])
def test_the_first_space_of_sentencepiece_is_kept_after_text(prompt, text):
    tokenizer = Tokenizer(sentencepiece())
    stream = TextStream(tokenizer, [], after=tokenizer.encode(prompt, special=True))
    assert "".join(pushed(stream, tokenizer.encode("hello hello"))) == text + " hello"


def test_markers_come_through_and_other_control_tokens_do_not():
    ids = BYTES.encode("<think></think>[INST][TOOL_CALLS]f[ARGS]<|im_end|>", special=True)
    assert "".join(pushed(TextStream(BYTES, []), ids)) == "<think></think>[TOOL_CALLS]f[ARGS]"


@pytest.mark.parametrize(("stop", "message"), [("", "empty"), ("\ud800", "surrogate")])
def test_bad_stop_strings(stop, message):
    with pytest.raises(InputError, match=message):
        TextStream(BYTES, [stop])
