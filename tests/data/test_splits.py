"""Held-out data is held out: of this run's training data, and of all that a model has learnt."""

import io
import json
import random
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.data.base import Needs
from tzoo.data.examples import Example, hashed
from tzoo.data.hashes import passages
from tzoo.data.history import SeenData
from tzoo.data.pool import Pool
from tzoo.data.tokenizer_types import Byte

BYTES = Byte().fit(list)
FRACTIONS = {"val": 0.2, "test": 0.1}
with_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def table(rows, header="text,label"):
    return "\n".join([header, *(",".join(map(str, row)) for row in rows)])


def lines(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices("abcdefghij ", k=50)).strip() + "." for _ in range(count)]


def pool(texts, history=None, form="classes", **needs):
    rows = hashed({"train": [Example((text,), len(text.strip()) % 2) for text in texts]}, form)
    return Pool(rows, FRACTIONS).drawn(Needs(form, history=history or SeenData(), **needs))


def inputs(drawn):
    return {name: [r.texts[0].lower().strip() for r in rows] for name, rows in drawn.splits.items()}


def rows_of(options, form, history=None):
    needs = Needs(form, history=history or SeenData())
    return choose("data", options).pool(needs).drawn(needs)


def text_of(data, split):
    return BYTES.decode(data.splits[split].corpus.ids)


@pytest.fixture
def text(prepare, write):
    def run(content, history=None, **options):
        options = {"type": "text", "train": write("a.txt", content), **options}
        return prepare(options, "text", tokenizer=BYTES, history=history or SeenData())

    return run


@given(count=st.integers(10, 200))
def test_distinct_rows_are_drawn_as_in_format_1(count):
    texts = [*map(str, range(count))]
    assert inputs(pool(texts)) == inputs(pool(texts, format=1))


@given(st.lists(st.integers(1, 4), min_size=40, max_size=80), st.randoms(use_true_random=False))
def test_copies_stay_together_and_no_edit_lets_a_trained_row_out(copies, draw):
    texts = [f"row {n}" for n, count in enumerate(copies) for _ in range(count)]
    history, trained = SeenData(), set()
    for stage in range(3):
        texts = [draw.choice([str.upper, str.lower, " {}".format])(text) for text in texts]
        texts += [f"new {stage} {n}" for n in range(draw.randint(0, 20))]
        draw.shuffle(texts)
        drawn = pool(texts, history)
        found, history = inputs(drawn), history.merged(drawn.learnt())
        trained |= set(found["train"])
        assert trained.isdisjoint(found["val"] + found["test"])
        assert set(found["val"]).isdisjoint(found["test"])
        assert sum(map(len, found.values())) == len(texts)
        assert inputs(pool(texts, history)) == found


def test_val_and_test_keep_their_rows_when_the_data_grows():
    first = pool([*map(str, range(100))])
    grown = inputs(pool([*map(str, range(150))][::-1], first.learnt()))
    for name, count in (("val", 30), ("test", 15)):
        assert set(inputs(first)[name]) < set(grown[name]) and len(grown[name]) == count


def test_a_smaller_split_is_noted_and_half_is_refused():
    first = pool([*map(str, range(100))])
    left = [text for text in map(str, range(100)) if text not in inputs(first)["test"][:3]]
    assert "holds 8 examples, not 10" in pool(left, first.learnt()).notices[0].text
    with pytest.raises(TzooError, match=r"data\.val: .* trained on 70 of these"):
        pool(inputs(first)["train"], first.learnt())


def test_references_of_one_source_stay_together(write):
    rows = [(f"source {n // 8}", f"reference {n}") for n in range(400)]
    found = inputs(rows_of({"type": "table", "train": write("a.csv", table(rows))}, "pairs"))
    assert len(found["val"]) == 40 and set(found["val"]).isdisjoint(found["train"])


@pytest.mark.parametrize(
    ("options", "form"),
    [
        ({"label": "number"}, "numbers"),
        ({"text": "other", "label": "text"}, "pairs"),
        ({"text": ["other", "text"]}, "classes"),
        ({}, "text"),
    ],
)
def test_another_task_or_column_holds_out_the_same_rows(write, options, form):
    rows = [(f"text {n}", f"other {n}", n % 3, n) for n in range(50)]
    file = {"type": "table", "train": write("a.csv", table(rows, "text,other,label,number"))}
    first = rows_of(file | {"text": ["text", "other"]}, "classes")
    second = rows_of(file | options, form, first.learnt())
    assert [r.place for r in second.splits["val"]] == [r.place for r in first.splits["val"]]


@pytest.mark.parametrize("documents", [None, "lines"])
def test_language_modelling_and_classification_know_each_others_texts(text, write, documents):
    texts = lines(60)
    file = {"type": "table", "train": write("a.csv", table(zip(texts, "ab" * 30, strict=True)))}
    modelled = text("\n".join(texts), documents=documents)
    held_out = inputs(rows_of(file, "classes", modelled.learnt))["val"]
    assert not any(each[:20] in text_of(modelled, "train") for each in held_out)

    classified = rows_of(file, "classes")
    val = text_of(text("\n".join(texts), classified.learnt(), documents=documents), "val")
    assert len(val) > 250 and not any(each[-20:] in val for each in inputs(classified)["train"])


def test_a_mix_holds_a_text_out_of_all_its_sets(write):
    rows = [(f"english {n}", f"deutsch {n}", n % 2) for n in range(100)]
    whole, part = (
        {"type": "table", "train": write(name, table(each, "en,de,label"))}
        for name, each in (("a.csv", rows), ("b.csv", rows[40:10:-1]))
    )
    sets = [
        {"prefix": "to German:", "data": whole | {"text": "en", "label": "de"}},
        {"prefix": "to English:", "data": part | {"text": "de", "label": "en"}},
        {"prefix": "even:", "data": part | {"text": "en"}, "repeat": 2},
    ]
    first = rows_of(mix := {"type": "mix", "sets": sets}, "pairs")
    numbers = {name: {text.split()[-1] for text in each} for name, each in inputs(first).items()}
    assert len(numbers["val"]) == 10 and numbers["val"].isdisjoint(numbers["train"])
    assert inputs(rows_of(mix, "pairs", first.learnt())) == inputs(first)


@with_files
@given(
    joint=st.sampled_from(["\n", " "]),
    documents=st.sampled_from([None, "lines"]),
    before=st.integers(0, 30),
    after=st.integers(0, 30),
)
def test_a_grown_text_holds_out_only_what_is_new(text, joint, documents, before, after):
    joint, old = "\n" if documents else joint, lines(100)
    first = text(joint.join(old), documents=documents, **FRACTIONS)
    grown = joint.join([*lines(before, 1), *old[50:], *old[:50], *lines(after, 2)])
    second = text(grown, first.learnt, documents=documents, **FRACTIONS)
    held_out = text_of(second, "val") + text_of(second, "test")
    leaked = [line for line in old if line in text_of(first, "train") and line in held_out]
    assert not leaked and len(held_out) > 700
    again = text(grown, first.learnt.merged(second.learnt), documents=documents, **FRACTIONS)
    assert again.fingerprints == second.fingerprints


def test_running_text_is_split_alike_after_a_stage_on_other_text(text):
    first = text(content := "\n".join(lines(40)))
    history = first.learnt.merged(text("\n".join(lines(40, 1)), first.learnt).learnt)
    assert text(content, history).fingerprints == first.fingerprints
    with pytest.raises(TzooError, match="so only 0 can be held out"):
        text(content, history.merged(text(content, val=0).learnt))


@pytest.mark.parametrize("documents", [None, "lines"])
def test_a_copy_of_the_tail_is_not_trained_on(text, documents):
    texts = lines(50)
    data = text("\n".join([texts[-1].upper(), *texts]), documents=documents)
    trained, held_out = (texts[-1] in text_of(data, name).lower() for name in ("train", "val"))
    assert trained != held_out and data.counts["val/in_train"] == 0


def test_text_that_only_repeats_is_refused(text):
    with pytest.raises(TzooError, match="the text repeats itself"):
        text("the cat sat on the mat\na dog ran to the door\n" * 50)


@given(st.text("ab \n", max_size=30), st.integers(0, 2000), st.integers(1, 700))
def test_passages_spell_their_text_however_it_arrives(start, size, chunk):
    content = start + " ".join(lines(40))[:size]
    chunks = [content[at : at + chunk] for at in range(0, len(content), chunk)]
    assert list(passages(chunks)) == list(passages([content]))
    assert "".join(passages(chunks)) == content


@pytest.mark.parametrize("kind", ["images", "captions"])
def test_an_image_is_known_again_in_another_format(prepare, whole, write, kind):
    def data(suffix, numbers, history):
        for number in numbers:
            Image.new("L", (4, 4), number).save(stream := io.BytesIO(), suffix)
            write(f"{number}.{suffix}", stream.getvalue())
        rows = [(f"{number}.{suffix}", "ab"[number % 2], "a square") for number in numbers]
        options = {"type": kind, "train": write("a.csv", table(rows, "image,label,caption"))}
        found = prepare(options, "classes" if kind == "images" else kind, history=history)
        values = whole(found.splits["val"])["pixel_values"][:, 0, 0, 0]
        levels = (values * found.preprocess.std[0] + found.preprocess.mean[0]) * 255
        return found.learnt, sorted(levels.round().tolist())

    history, held_out = data("png", range(30), SeenData())
    assert data("bmp", range(29, -1, -1), history)[1] == held_out


def test_graphs_are_known_again(prepare, write):
    rows = [{"passages": [f"p{n}", "q"], "edges": [[0, 1]], "label": n % 2} for n in range(20)]
    options = {"type": "graphs", "train": write("a.json", json.dumps(rows))}
    first = prepare(options, "classes", hops=True)
    write("a.json", json.dumps(rows[1:] + rows[:1]))
    second = prepare(options, "classes", hops=True, history=first.learnt)
    assert np.array_equal(second.learnt.trained, first.learnt.trained)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train": "ds", "test": "ds/test.csv"}, {"train": "ab", "test": "t"}),
        ({"train": "ds/**/*.csv", "val": "ds/more"}, {"train": "at", "val": "b"}),
        ({"train": "ds/a.csv", "test": "ds"}, {"train": "a", "test": "bt"}),
        ({"train": "ds", "test": "link.csv"}, {"train": "ab", "test": "t"}),
    ],
)
def test_a_folder_or_glob_leaves_out_the_files_of_other_splits(write, tmp_path, files, expected):
    for name in ("a", "more/b", "test"):
        write(f"ds/{name}.csv", table([(name.removeprefix("more/")[0], 0)]))
    (tmp_path / "link.csv").symlink_to(tmp_path / "ds/test.csv")
    options = {"type": "table", "val": 0} | {name: tmp_path / at for name, at in files.items()}
    assert {k: "".join(v) for k, v in inputs(rows_of(options, "classes")).items()} == expected


@pytest.mark.parametrize(("kind", "form"), [("table", "classes"), ("text", "text")])
def test_one_file_for_two_splits_is_only_ever_scored(prepare, write, kind, form):
    file = write("a.csv", table([("a text", 0), ("another", 1)]))
    options = {"type": kind, "train": file, "val": 0, "test": file}
    with pytest.raises(TzooError, match=r"is named for both data\.train and data\.test"):
        prepare(options, form)
    for needs in ({"format": 1}, {"trains": False}):
        assert [notice.kind for notice in prepare(options, form, **needs).notices] == ["overlap"]


@pytest.mark.parametrize(
    ("options", "form", "amount"),
    [
        ({"type": "table"}, "classes", "2 of its 3 rows"),
        ({"type": "text"}, "text", "2 of its 3 documents"),
        ({"type": "text", "column": None}, "text", r"1\d\d of its \d+ characters"),
    ],
)
def test_a_given_file_is_scored_whole_with_its_overlap(prepare, write, options, form, amount):
    rows = list(zip(lines(5), "ababa", strict=True))
    train, test = write("a.csv", table(rows[:4])), write("b.csv", table(rows[2:]))
    now = prepare(options | {"train": train, "val": 0, "test": test, "tokenizer": "byte"}, form)
    brought = {"tokenizer": BYTES, "labels": ("a", "b"), "history": now.learnt}
    later = prepare(options | {"test": test}, form, **brought)
    for data, run in ((now, "of this run"), (later, "an earlier run")):
        [notice] = data.notices
        assert (notice.kind, notice.split, data.counts["test/in_train"]) == ("overlap", "test", 2)
        assert re.match(f"{amount} .*{run}", notice.text)


def fraud(prepare, write, count, format=2, **fractions):
    rows = [(text, "fraud" if n < count else "ok") for n, text in enumerate(lines(200))]
    options = {"type": "table", "train": write("a.csv", table(rows)), "tokenizer": "byte"}
    return prepare(options | fractions, "classes", format=format)


def test_a_rare_class_gets_a_row_in_each_split_if_it_can_spare_one(prepare, write, whole):
    data = fraud(prepare, write, 4, test=0.1)
    counts = {name: whole(it)["labels"].bincount().tolist() for name, it in data.splits.items()}
    assert counts == {"train": [2, 158], "val": [1, 19], "test": [1, 19]}
    assert not data.notices


@pytest.mark.parametrize(("count", "format"), [(1, 2), (4, 1)])
def test_a_class_that_a_split_lacks_is_named(prepare, write, count, format):
    [notice] = fraud(prepare, write, count, format).notices
    assert notice.split == "val" and "no example of 'fraud'" in notice.text


def test_a_draw_that_has_every_class_is_that_of_format_1(prepare, write):
    assert fraud(prepare, write, 30).fingerprints == fraud(prepare, write, 30, 1).fingerprints


def test_a_draw_that_takes_many_of_the_distinct_rows_says_so(prepare, write):
    rows = [("the usual", "a")] * 160 + [(text, "ab"[n % 2]) for n, text in enumerate(lines(40))]
    data = prepare({"type": "table", "train": write("a.csv", table(rows))}, "classes")
    [notice] = data.notices
    assert "49% of the distinct rows" in notice.text and "set val: 0, or give a file" in notice.text
