import json
import re

import numpy as np
import pytest

from pumice.core.errors import InputError
from pumice.llm.text.grammars import Grammars
from pumice.llm.text.tokenizer import Tokenizer
from tests.llm.text.vocabularies import byte_level, byte_level_folder, real, sentencepiece

BYTES = Tokenizer(byte_level())
PROPERTIES = {
    "name": {"type": "string", "maxLength": 5},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": list(PROPERTIES),
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é 😀", "<s>", None]}},
}


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.allowed().view(np.uint8), bitorder="little"))


def generate(tokenizer, grammar, choose):
    ids = []
    while len(ids) < 600:
        choices = allowed(grammar)
        if set(choices) <= tokenizer.ends:
            assert set(choices) == tokenizer.ends
            grammar.take(choices[0])
            return tokenizer.decode(ids)
        ids.append(choose(choices))
        grammar.take(ids[-1])
    pytest.fail(f"it does not end: {tokenizer.decode(ids)!r}")


@pytest.mark.parametrize("source", [byte_level, sentencepiece, "llama-bpe", "llama-spm"])
def test_random_choices_fit_the_schema(source):
    tokenizer = real(source) if isinstance(source, str) else Tokenizer(source())
    grammars, rng = Grammars(tokenizer, tokenizer.size + 70), np.random.default_rng(0)
    for _ in range(25):
        value = json.loads(generate(tokenizer, grammars.for_schema(SCHEMA), rng.choice))
        assert list(value) == list(PROPERTIES)
        assert len(value["name"]) <= 5 and 0 <= value["age"] <= 120 and len(value["tags"]) <= 3
        assert set(value["tags"]) <= {"é 😀", "<s>", None}


@pytest.mark.parametrize("extra", [-3, 0, 1, 32 - BYTES.size % 32, 100])
def test_a_string_takes_any_text_but_no_control_token(extra):
    width = BYTES.size + extra
    grammar = Grammars(BYTES, width).for_schema({"type": "string"})
    grammar.take(ord('"'))
    assert (grammar.allowed().dtype, grammar.allowed().shape) == (np.int32, (-(-width // 32),))
    choices = set(allowed(grammar))
    assert ord("<") in choices and max(choices) < min(width, BYTES.size)
    assert choices.isdisjoint(BYTES.reserved.values())


def test_a_model_that_prefers_white_space_ends():
    def choose(choices):
        return next((byte for byte in b'\n \t"]9' if byte in choices), choices[0])

    schema = SCHEMA | {"x-guidance": {"whitespace_pattern": " +", "whitespace_flexible": True}}
    text = generate(BYTES, Grammars(BYTES, BYTES.size).for_schema(schema), choose)
    assert list(json.loads(text)) == list(PROPERTIES)
    assert not re.search(r"\s{50}", text)


@pytest.mark.parametrize("indent", [None, 2])
def test_the_usual_layouts_are_allowed(indent):
    grammar = Grammars(BYTES, BYTES.size).for_schema({"type": "object"})
    for token in BYTES.encode(json.dumps({"a": [1, {"b": "c"}], "d": {}}, indent=indent)):
        grammar.take(token)
    assert set(allowed(grammar)) == BYTES.ends


def test_a_constant_is_not_normalised():
    tokenizer = Tokenizer(byte_level_folder(normalizer={"type": "NFC"}))
    grammar = Grammars(tokenizer, tokenizer.size).for_schema({"const": "e\u0301"})
    assert json.loads(generate(tokenizer, grammar, min)) == "e\u0301"


def test_a_token_that_is_not_allowed_is_refused():
    with pytest.raises(InputError, match="does not allow token 97"):
        Grammars(BYTES, BYTES.size).for_schema({"type": "integer"}).take(ord("a"))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([], "got list"),
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"type": "string", "pattern": "("}, "regex"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"const": {1}}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
    ],
)
def test_bad_schemas(schema, cause):
    with pytest.raises(InputError, match=cause):
        Grammars(BYTES, BYTES.size).for_schema(schema)


def test_a_reference_reads_no_file(tmp_path):
    (path := tmp_path / "other.json").write_text('{"type": "null"}')
    with pytest.raises(InputError, match=r"other\.json"):
        Grammars(BYTES, BYTES.size).for_schema({"$ref": path.as_uri()})
