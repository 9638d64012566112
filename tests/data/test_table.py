import csv
import gzip
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.data.base import IGNORED, Needs
from tzoo.data.table import Table
from tzoo.data.tokenizer_types import Byte
from tzoo.training.config import read_run

ROWS = [("good, really", "NA"), ("很差; 真的", "no"), ("so-so", "1")]
CLEAN = 'text,label\n"good, really",NA\n很差; 真的,no\nso-so,1\n'
TABBED = "text\tlabel\ngood, really\tNA\n很差; 真的\tno\nso-so\t1\n"
SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old_mac.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\ntext;label;a, b\ngood, really;NA\n"很差; 真的";no;\nso-so;1;x\n',
    "header.CSV": CLEAN.replace("text,label", ' TEXT , "Label "'),
    "title.csv": "Reviews, with text and label\n\n,\n" + CLEAN,
    "empty_rows.csv": CLEAN.replace("\nso", "\n\n,\n  \nso") + ",,\n",
    "index.csv": ',label,text\n0,NA, "good, really"\n1, no ,很差; 真的\n2,1,so-so',
    "tabs.tsv": TABBED,
    "tabs.txt": TABBED,
    "zipped.tsv.gz": gzip.compress(TABBED.encode()),
    "rows.jsonl": "\n\n".join(
        json.dumps({"Text": t, "label": 1 if y == "1" else y}) for t, y in ROWS
    ),
}


def read(path, form="classes", **options):
    rows = Table(train=path, val=0, **options).examples(form)["train"]
    return [(*row.texts, row.answer) for row in rows]


def decoded(data, batch, key="input_ids"):
    tokenizer = (key == "target_ids" and data.target_tokenizer) or data.tokenizer
    keep = batch["attention_mask"] if key == "input_ids" else batch[key] != IGNORED
    return [tokenizer.decode(ids[real], False) for ids, real in zip(batch[key], keep, strict=True)]


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(write, name):
    assert read(write(name, SAVED[name])) == ROWS


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text("ab ,;\"\n你\u2028'").map(str.strip), min_size=1, max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_spreadsheet_writes_is_read_back(write, texts, separator, quoting):
    rows, stream = [(text, "x") for text in texts], io.StringIO()
    csv.writer(stream, delimiter=separator, quoting=quoting).writerows([("text", "label"), *rows])
    assert read(write("a.csv", stream.getvalue())) == rows


@pytest.mark.parametrize(
    "texts", [['"never closed', "b"], ['"Hi" she said', 'a 5" nail'], ['"opens', "b", 'closes"']]
)
def test_stray_quotes_in_a_tsv_file_are_text(write, texts):
    file = write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t0\n" for text in texts))
    assert read(file) == [(text, "0") for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"two\nlines",0\na, b,1\n', "a.csv:4: the header has 2 cells"),
        ("a.csv", "text,label\na,0\nb\n", "a.csv:3: the header has 2 cells"),
        ("a.csv", 'text,label\na,0\n"b,1\nc,0\n', "a.csv:3: a quote is not closed"),
        ("a.csv", "text,label\na,0\nb,\n", "a.csv:3: 'label' is empty"),
        ("a.csv", "text,label\na,0\ntext,label\n", "a.csv:3: repeats the header"),
        ("a.csv", "Title\ntexts,label\na,0\n", "a.csv:2: no column named 'text'. Did you mean"),
        ("a.csv", "text,label,label\na,0,1\n", "two columns are named 'label'"),
        ("a.csv", "text,label\na,yes\nb,no\nc,Yes\n", "a.csv:4: .*'Yes' is another spelling"),
        ("a.csv", "text,label\na,yes\nb,ｙｅｓ.\n", "a.csv:3: .* is another spelling"),
        ("a.csv", "text,label\na,yes\nb,yes\n", "every training label is 'yes'"),
        ("a.csv", "text,label\n,0\n,1\n", "holds no text"),
        ("a.csv", "text,label\n", "holds no text"),
        ("a.csv", "\n", "a.csv: is empty"),
        ("a.tsv", "text\tlabel\né\t0\n".encode("cp1252"), "a.tsv:2: not UTF-8.*encoding"),
        ("a.xlsx", b"PK", "Save the sheet as CSV"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": "b",\n', "a.jsonl:2: not JSON Lines"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 0}\n', "a.jsonl:1: .*surrogates"),
        ("a.jsonl", '{"text": [1, 2], "label": 0}\n', "a.jsonl:1: 'text' holds list"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(prepare, write, name, content, message):
    with pytest.raises(TzooError, match=message):
        prepare({"type": "table", "train": write(name, content), "val": 0}, "classes")


def test_a_label_unseen_in_training_is_an_error(prepare, write):
    files = {"train": write("a.csv", CLEAN), "val": write("b.csv", "text,label\na,no\nb,maybe\n")}
    with pytest.raises(TzooError, match=r"b.csv:3: the training data has no label 'maybe'"):
        prepare({"type": "table", **files}, "classes")


def test_numbers_as_labels_are_in_numeric_order(prepare, write, whole):
    file = write("a.csv", "text,label\na,10\nb,2\nc,-1\n")
    data = prepare({"type": "table", "train": file, "val": 0}, "classes")
    assert data.labels == ("-1", "2", "10")
    assert whole(data.splits["train"])["labels"].tolist() == [2, 1, 0]


def test_a_trained_model_keeps_its_labels_and_tokenizer(prepare, write, whole):
    options = {
        "type": "table",
        "val": write("a.csv", "text,label\na,0\n"),
        "label_names": {0: "bad"},
    }
    data = prepare(options, "classes", labels=("good", "bad"), tokenizer=Byte().fit(list))
    batch = whole(data.splits["val"])
    assert batch["labels"].tolist() == [1] and decoded(data, batch) == ["[START]a[END]"]


def test_fractions_are_a_fixed_stratified_draw(write):
    labels = ["common"] * 159 + ["rare"] * 40 + ["single"]
    file = write("a.csv", "text,label\n" + "".join(f"{i},{y}\n" for i, y in enumerate(labels)))
    splits = Table(train=file, val=0.1, test=0.2).examples("classes")
    rare = {name: sum(row.answer == "rare" for row in rows) for name, rows in splits.items()}
    assert rare == {"train": 28, "val": 4, "test": 8}
    assert [len(rows) for rows in splits.values()] == [140, 20, 40]
    assert len({row.texts for rows in splits.values() for row in rows}) == 200
    assert splits["train"][-1].answer == "single"
    assert Table(train=file, val=0.1).examples("classes")["val"] == splits["val"]


def test_too_few_rows_to_hold_out_are_refused(write):
    with pytest.raises(TzooError, match="3 rows are too few"):
        Table(train=write("a.csv", CLEAN)).examples("classes")


def test_sentence_pairs_are_cut_longer_first_and_everything_is_counted(prepare, write, whole):
    train = write("a.csv", "a,b,label\nxx,yyyyyyyy,0\nxxxxxxx,yyyyyyy,1\nx,y,1\n,y,0\n")
    val = write("b.csv", "a,b,label\nx,y,0\nzz,y,1\n")
    options = {"text": ["a", "b"], "tokenizer": "char", "length": 9, "train": train, "val": val}
    data = prepare({"type": "table", **options}, "classes")
    batch = whole(data.splits["train"])
    assert decoded(data, batch)[:2] == ["[START]xx[END]yyyy[END]", "[START]xxx[END]yyy[END]"]
    assert batch["token_type_ids"][2].tolist() == [0, 0, 0, 1, 1, 0, 0, 0, 0]
    assert data.token_types == 2 and data.splits["train"].lengths.tolist() == [9, 9, 5, 4]
    counted = {"train/truncated": 2, "train/empty": 1, "val/unknown": 2, "val/in_train": 1}
    assert counted.items() <= data.counts.items()


def test_numbers_follow_the_decimal_option(prepare, write, whole):
    options = {"type": "table", "train": write("a.csv", "text;label\na;1,5\nb;−2e1\n"), "val": 0}
    data = prepare(options | {"decimal": ","}, "numbers")
    assert whole(data.splits["train"])["labels"].tolist() == [1.5, -20]
    with pytest.raises(TzooError, match=r"a.csv:2: 'label' is '1,5'.*data\.decimal"):
        prepare(options, "numbers")


@pytest.mark.parametrize("written", ["nan", "inf", "1e999", "1_0", "5%"])
def test_what_is_no_finite_number_is_refused(write, written):
    with pytest.raises(TzooError, match=r"a.csv:2"):
        read(write("a.csv", f"text,label\na,{written}\n"), "numbers")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\nLi is in,PER O O\n"),
        ("a.jsonl", '{"text": ["Li", "is", "in"], "label": ["PER", "O", "O"]}'),
    ],
)
def test_tags_lie_on_the_first_piece_of_each_word(prepare, write, whole, name, content):
    options = {"train": write(name, content), "val": 0, "tokenizer": "char", "length": 7}
    data = prepare({"type": "table", **options}, "tags", format=1)
    batch, _ = whole(data.splits["train"]), IGNORED
    assert data.labels == ("O", "PER") and decoded(data, batch) == ["[START]Li is[END]"]
    assert batch["labels"].tolist() == [[_, 1, _, _, 0, _, _]]
    assert data.counts["train/truncated"] == 1


def test_words_and_tags_must_match(write):
    with pytest.raises(TzooError, match=r"a.csv:2: has 2 words and 1 tags"):
        read(write("a.csv", "text,label\na b,O\n"), "tags")


def test_a_mix_prefixes_its_sets_and_writes_classes_as_text(prepare, write, whole):
    table = {"type": "table", "train": write("a.csv", "text,label\nfun,1\n"), "val": 0}
    sides = [write("a.en", "cat\n"), write("a.de", "Katze\n")]
    copies = [write("b.en", "cat\n"), write("b.de", "Katze\n")]
    sets = [
        {"prefix": "review:", "data": table | {"label_names": {1: "good"}}, "repeat": 2},
        {"prefix": "German: ", "data": {"type": "parallel", "train": sides, "val": copies}},
    ]
    data = prepare({"type": "mix", "sets": sets}, "pairs")
    batch = whole(data.splits["train"])
    assert decoded(data, batch) == ["review: fun[END]"] * 2 + ["German: cat[END]"]
    assert decoded(data, batch, "target_ids") == ["good[END]"] * 2 + ["Katze[END]"]
    assert data.splits["val"].references([0]) == ["Katze"]


@pytest.mark.parametrize(
    ("data", "message"),
    [("mnist", "cannot be mixed"), ({"type": "multi30k", "length": 9}, "length: is shared")],
)
def test_a_mix_refuses_what_it_cannot_honour(prepare, data, message):
    with pytest.raises(TzooError, match=message):
        prepare({"type": "mix", "sets": [{"prefix": "", "data": data}]}, "pairs")


@pytest.mark.parametrize(
    ("written", "names", "expected"),
    [
        (["10", "10,000", "10.000"], {}, ["10", "10,000", "10.000"]),
        (["250", "250.0", "250.00"], {}, ["250", "250.0", "250.00"]),
        (["1.0", "1.5"], {}, ["1.0", "1.5"]),
        (["0.0", "1.0", "1", "NA"], {}, ["0", "1", "1", "NA"]),
        (["0.0", "1", "1,000"], {"0": "no", "1": "yes"}, ["no", "yes", "1,000"]),
    ],
)
def test_a_label_loses_its_zero_only_among_whole_numbers(write, written, names, expected):
    file = write("codes.tsv", "text\tlabel\n" + "".join(f"a\t{label}\n" for label in written))
    data = Table(train=file, val=0, tokenizer="char", label_names=names).prepare(Needs("classes"))
    assert [data.labels[index] for index in data.splits["train"].labels] == expected


def test_renamed_labels_may_hold_dots():
    names = {"sci": "science", "sci.med": "medicine", "comp.os.linux": "linux", "250.00": "code"}
    table = {"type": "table", "train": "a.csv", "label_names": names}
    run = read_run({"model": "encoder", "task": "classification", "data": table})
    assert run.data.label_names == names


def test_a_language_model_reads_the_texts_of_a_table_of_classes_as_before():
    rows = [(f"review number {n}", "ab"[n % 2]) for n in range(40)]
    needs = Needs("text", shifted=True)
    plain = choose("data", {"type": "table", "train": rows, "label": None}).prepare(needs)
    usual = choose("data", {"type": "table", "train": rows}).prepare(needs)
    asked = choose("data", {"type": "table", "train": rows, "text": ["text", "label"]}).prepare(
        needs
    )
    assert usual.fingerprints == plain.fingerprints != asked.fingerprints
    assert "holds classes" in usual.notices[0].text
    assert not any(notice.kind in ("unread", "changed") for notice in asked.notices)
