"""Constrained output of random models, judged by `re` and `jsonschema`."""

import json
import re
import sys
import warnings
from functools import cache

import jsonschema
import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tzoo
from tzoo.cli.main import app
from tzoo.data.tokenizer import Tokenizer
from tzoo.data.tokenizer_types import ROLES, Bpe, Char
from tzoo.decoding import texts
from tzoo.models.metadata import SpecialIds

pytestmark = pytest.mark.filterwarnings("error::tzoo.CutOff")

TEXT = 'yes no maybe 猫 é 0123456789 -., {"name": ["tag"], "ok": true, "n": false} [END] abc/ ' * 3
PATTERNS = [r"(yes|no|maybe)", r"[0-9]{2}-[0-9]{1,3}", r"^[猫é]{1,3} a/b$", r" ?a|b c", r"\[END\]."]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-c猫]{1,4}$"},
        "n": {"type": "integer", "minimum": -5, "maximum": 120},
        "tag": {"type": "array", "items": {"enum": ["yes", 1.5, True]}, "maxItems": 2},
    },
    "required": ["name", "n"],
    "additionalProperties": False,
}
SEARCHES = [
    {},
    {"temperature": 2.0, "num_return_sequences": 3},
    {"num_beams": 3, "num_return_sequences": 2},
]


def like_t5():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=ROLES["unknown"]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = tokenizers.decoders.Metaspace()
    specials = list(dict.fromkeys(ROLES.values()))
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=specials, show_progress=False)
    backend.train_from_iterator([TEXT.replace("[END]", "[ E N D ]")], trainer)
    return Tokenizer(backend, ROLES)


TOKENIZERS = {
    "char": lambda: Char().fit(lambda: [TEXT]),
    "bpe": lambda: Bpe().fit(lambda: [TEXT.replace("[END]", "")]),
    "spaces": like_t5,
}


@cache
def build(kind="bpe", family="decoder"):
    torch.manual_seed(0)
    tokenizer = TOKENIZERS[kind]()
    rows = tokenizer.vocab_size + 3  # published tables have spare rows
    model = tzoo.build(family, vocab_size=rows, dim=8, depth=1, heads=1, init={"std": 0.5})
    model.tokenizer = tokenizer
    model.special = SpecialIds(tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id)
    return model.eval()


@pytest.mark.parametrize("family", ["decoder", "seq2seq"])
@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("search", SEARCHES, ids=["greedy", "sampled", "beams"])
def test_every_finished_output_matches(family, kind, search):
    model, prompts = build(kind, family), ["yes", "no no 12"]
    for pattern in PATTERNS:
        for text in texts.complete(model, prompts, regex=pattern, max_new_tokens=30, **search):
            assert re.fullmatch(pattern, text), (pattern, text)
    for text in texts.complete(model, prompts, json_schema=SCHEMA, max_new_tokens=90, **search):
        jsonschema.validate(json.loads(text), SCHEMA)


@given(st.integers(0, 999), st.integers(1, 6))
def test_a_result_is_reported_just_when_the_limit_ended_it(seed, limit):
    model, options = build("char"), {"num_return_sequences": 4, "temperature": 3.0, "seed": seed}
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = texts.complete(
            model, ["a", "no no"], 1, regex=r"a{1,4}\.", max_new_tokens=limit, **options
        )
    reported = [result for each in caught for result in each.message.results]
    assert reported == [index for index, text in enumerate(found) if not text.endswith(".")]


def test_ids_and_streams_report_it_too_even_if_the_text_matches_so_far():
    model, options = build("char"), {"regex": "a+", "min_new_tokens": 3, "max_new_tokens": 3}
    with pytest.warns(tzoo.CutOff, match="cut off result 0, 1"):
        tzoo.generate(model, torch.full((2, 1), 9), **options)
    with pytest.warns(tzoo.CutOff):
        assert "".join(texts.stream(model, "b", **options)) == "aaa"


def test_it_takes_the_likeliest_allowed_token_and_a_processor_cannot_lift_it():
    model = build("char")
    ids, digits = torch.tensor([[9, 12]]), model.tokenizer.encode("0123456789")
    best = digits[model(ids)[0, -1, digits].argmax()]
    assert tzoo.generate(model, ids, regex="[0-9]")[0, 2:].tolist() == [best, model.special.end]
    flat = [lambda _, scores: torch.zeros_like(scores)]
    assert texts.complete(model, ["a"], logits_processor=flat, regex="no") == ["no"]


def test_any_end_token_ends_a_match_and_none_is_part_of_it():
    model = build("char")
    ends = model.tokenizer.encode("ab")
    options = {"eos_token_id": ends, "temperature": 5.0, "num_return_sequences": 9}
    assert set(texts.complete(model, ["c"], regex="[abc]{2}", **options)) == {"cc"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex: cannot be enforced"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "aZ"}, "vocabulary has every character"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "eos_token_id": []}, "needs an end token"),
        ({"json_schema": "{'type': 1}"}, "json_schema: is no JSON"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {}, "x-guidance": {"lenient": True}}}, "cannot be enforced"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
    ],
    ids=str,
)
def test_a_constraint_that_cannot_be_kept_is_an_error(options, message):
    with pytest.raises(tzoo.TzooError, match=message):
        texts.complete(build("char"), ["a"], **options)


def test_a_missing_library_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(tzoo.TzooError, match=r"tzoo\[constraints\]"):
        texts.complete(build(), ["a"], regex="a")


def test_the_command_marks_what_was_cut_off_and_exits_with_1(tmp_path):
    tzoo.save(build("char"), model := tmp_path / "model")
    (lines := tmp_path / "lines.txt").write_text("\nyes\n")
    (schema := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")

    def run(*arguments):
        return CliRunner().invoke(app, ["generate", str(model), *map(str, arguments)])

    whole = run("a", "--regex", "[0-9]{3}")
    assert whole.exit_code == 0 and re.fullmatch("a[0-9]{3}\n", whole.stdout)
    cut = run("--file", lines, "--json-schema", schema, "--json", "max_new_tokens=4")
    assert cut.exit_code == 1 and "cut off result 1 " in cut.stderr
    assert [each["cut_off"] for each in json.loads(cut.stdout)] == [[False], [True]]
