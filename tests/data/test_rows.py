"""Tables as people have them: without a header, nested, or with labels that are none."""

import csv
import json
from types import SimpleNamespace

import pandas
import pyarrow.parquet
import pytest

from tzoo.core.errors import TzooError
from tzoo.core.options import choose
from tzoo.data.inputs import fitting_layout, input_of, input_rows, read_inputs
from tzoo.data.table import Table
from tzoo.data.tokenizer_types import Byte

ROWS = [("good, really", "1"), ("bad", "2"), ("so; so", "1")]


def read(path, form="classes", **options):
    return [
        (*r.texts, r.answer) for r in Table(train=path, val=0, **options).examples(form)["train"]
    ]


def labelled(labels):
    return "text\tlabel\n" + "".join(f"row {n}\t{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '"1","good, really"\n"2","bad"\n"1","so; so"\n'),
        ("a.csv", '\ufeff1;good, really\r\n\r\n2;bad\r\n1;"so; so"'),
        ("a.csv", 'Reviews,\n\n1,"good, really"\n2,bad\n1,so; so\n'),
        ("a.txt", "1\tgood, really\tx\n2\tbad\tx\n1\tso; so\tx\n"),
    ],
)
def test_without_a_header_columns_are_numbers(write, name, content):
    file = write(name, content)
    assert read(file, header=False, text=1, label=0) == ROWS
    with pytest.raises(TzooError, match=r"data\.header=false .* by number"):
        read(file)
    with pytest.raises(TzooError, match="the columns are the numbers 0 to"):
        read(file, header=False)


@pytest.mark.parametrize("name", ["array.json", "pretty.json", "lines.jsonl", "a.parquet"])
def test_nested_fields_are_named_with_dots(write, name):
    rows = [{"pair": {"en": text}, "gold.all": [label]} for text, label in ROWS]
    text = json.dumps(rows, indent=2 if name == "pretty.json" else None)
    file = write(name, "\n".join(map(json.dumps, rows)) if name == "lines.jsonl" else text)
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    assert read(file, text="pair.en", label="gold.all.0") == ROWS
    with pytest.raises(TzooError, match=r"such as 'pair\.en'"):
        read(file, text="pair", label="gold.all.0")


@pytest.mark.parametrize(
    "labels",
    [
        ["joy", "fear", "joy,fear"],
        ["4", "27", "4, 27"],
        ["a|b", "a|c", "b|c"],
        ["['c']", "['a', 'b']"],
        ["1", "2", "3", "1 2", "2 3"],
        ["0 1", "1 2", "0 1 2"],
        ["[1]", "[2]", "[]"],
        ["joy", "anger", "joy,fear"],
        ["joy, fear", "joy, anger", "fear, anger"],
    ],
)
def test_lists_of_labels_are_classes_only_if_named(write, labels):
    with pytest.raises(TzooError, match=r"a\.tsv:\d: 'label' holds a list of labels"):
        read(file := write("a.tsv", labelled(labels)))
    assert [y for _, y in read(file, label_names={labels[-1]: labels[-1]})] == labels


@pytest.mark.parametrize(
    "labels",
    [
        ["tench, Tinca tinca", "maillot", "maillot, tank suit"],
        ["good", "very good", "Sci/Tech"],
        ["(0, 10]", "(10, 20]", "(20, 30]"],
        ["[0,10]", "(10,20]"],
        ["Yes", "Yes, definitely", "Yes, maybe", "No, definitely", "No, maybe"],
        ["Portland, OR", "Portland, ME", "Salem, OR", "Augusta, ME"],
        ["under $10,000", "$10,000-$20,000", "over $20,000"],
        ["[bug]", "[feature]"],
    ],
)
def test_names_with_commas_or_spaces_are_classes(write, labels):
    assert [label for _, label in read(write("a.tsv", labelled(labels)))] == labels


@pytest.mark.parametrize("labels", [[n / 7 for n in range(9)], range(1000, 1030)])
def test_continuous_labels_point_to_regression(write, labels):
    with pytest.raises(TzooError, match="Use task: regression"):
        read(write("a.tsv", labelled(labels)))


@pytest.mark.parametrize("line", ["{0},{1}", "{1},{0}"])
def test_two_stray_quotes_swallow_no_rows(write, line):
    texts = ["one", "two", '"Great', "four", "five", 'a screen of 15"', "seven"]
    rows = [("text", "label"), *zip(texts, "abababa", strict=True)]
    with pytest.raises(TzooError, match=r"a\.csv:4: a quote opens here and closes on line 7"):
        read(write("a.csv", "".join(line.format(*row) + "\n" for row in rows)))
    rows[3:7] = [('"Dear Ada,\nthanks, and bye\nBo"', "b")]
    assert len(read(write("a.csv", "".join(line.format(*row) + "\n" for row in rows)))) == 4


class WithFeatures(list):
    features = {"text": None, "label": SimpleNamespace(names=["0", "1"])}  # noqa: RUF012


@pytest.mark.parametrize("source", ["data set", "parquet", "option"])
def test_a_marker_for_no_label_is_no_class(prepare, write, source):
    rows = [{"text": f"row {n}", "label": label} for n, label in enumerate([0, -1, 1])]
    options = {"train": write("a.json", json.dumps(rows)), "no_label": -1}
    assert (
        prepare({"type": "table", "train": options["train"], "val": 0}, "classes").labels[0] == "-1"
    )
    if source == "data set":
        options = {"train": WithFeatures(rows)}
    elif source == "parquet":
        about = {"info": {"features": {"label": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
        options = {"train": write("a.parquet", "")}
        stored = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(about)})
        pyarrow.parquet.write_table(stored, options["train"])
    data = prepare({"type": "table", "val": 0, **options}, "classes")
    assert data.labels == ("0", "1") and "1 of its 3 rows have no label" in data.notices[0].text
    assert len(prepare({"type": "table", "val": 0, **options}, "classes", format=1).labels) == 3


def test_classes_of_one_name_are_told_apart_by_index(prepare, write):
    brought = {"labels": ("crane", "cat", "crane"), "tokenizer": Byte().fit(list)}
    options = {"type": "table", "test": write("a.tsv", labelled(["crane (0)", "2", "cat"]))}
    assert prepare(options, "classes", **brought).splits["test"].labels.tolist() == [0, 2, 1]
    write("a.tsv", labelled(["cat", "crane"]))
    with pytest.raises(TzooError, match=r"a\.tsv:3: .* 'crane \(0\)' or 'crane \(2\)'"):
        prepare(options, "classes", **brought)


def test_regression_targets_keep_every_digit(prepare, write, whole):
    times = range(1_700_000_000, 1_700_000_060)
    data = prepare({"type": "table", "train": write("a.tsv", labelled(times)), "val": 0}, "numbers")
    assert whole(data.splits["train"])["labels"].tolist() == list(times)


def test_a_total_is_no_target(write):
    with pytest.raises(TzooError, match=r"a\.tsv:5: is the total"):
        read(write("a.tsv", labelled([1, 2, 4]) + "Total\t7\n"), "numbers")
    assert len(read(write("a.tsv", labelled([1, 2, 4]) + "Total\t3\n"), "numbers")) == 4


def test_a_huge_cell_is_read_and_the_limit_of_csv_stays(write):
    before = csv.field_size_limit()
    assert len(read(write("a.csv", f"text,label\n{'x' * 2 * before},a\n"))[0][0]) == 2 * before
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val": "0.2"}, "val: '0.2' is text"),
        ({"test": "10%"}, "test: '10%' is text"),
        ({"val": 5}, "val: 5 is no fraction"),
        ({"length": 10**20}, "length: expected less than or equal to 1048576"),
        ({"type": "images", "size": 100_000}, "size: expected less than or equal to 4096"),
    ],
)
def test_a_number_that_cannot_be_meant_names_its_cause(options, message):
    with pytest.raises(TzooError, match=message):
        choose("data", {"type": "table", "train": "a.csv"} | options)


@pytest.mark.parametrize(
    ("form", "expected"), [("classes", ("café", "y")), ("pairs", "a: café b: y")]
)
def test_new_rows_are_read_as_training_read_its_own(prepare, write, form, expected):
    train = write("a.csv", "a,b,label\né,x,0\ne,x,1\n".encode("cp1252"))
    options = {"type": "table", "train": train, "val": 0, "text": ["a", "b"], "encoding": "cp1252"}
    layouts = prepare(options, form).layouts
    row = {"id": "7", "B": "y", "A": "café"}
    for new in (write("new.csv", "id;B;A\n7;y;café\n".encode("cp1252")), pandas.DataFrame([row])):
        assert read_inputs(new, layouts) == ([expected], [row])
    with pytest.raises(TzooError, match="no column named 'b'"):
        read_inputs(pandas.DataFrame({"a": ["x"]}), layouts)


def test_the_columns_or_a_prefix_choose_the_set_of_a_mix(prepare, write):
    table = {"type": "table", "train": write("a.csv", "en,de,label\ncat,Katze,0\n"), "val": 0}
    named = {"to de:": "en", "to en:": "de", "rate:": "en"}
    sets = [{"prefix": prefix, "data": table | {"text": text}} for prefix, text in named.items()]
    layouts = prepare({"type": "mix", "sets": sets}, "pairs").layouts
    german, english = write("de.csv", "de\nHund\n"), write("en.csv", "en\ndog\n")
    assert read_inputs(german, layouts).inputs == ["to en: Hund"]
    chosen = fitting_layout(english, layouts, prefix="rate:")
    assert [input_of(row, chosen) for row in input_rows(english, chosen)] == ["rate: dog"]
    with pytest.raises(TzooError, match="any of the prefixes 'to de:', 'rate:'"):
        read_inputs(english, layouts)


@pytest.mark.parametrize("empty", ["", ",", " , "])
def test_new_rows_keep_their_places_among_empty_ones(write, empty):
    file = write("new.csv", "\n".join(["id,text", "1,a", empty, empty, "4,b", empty, empty]))
    assert read_inputs(file).inputs == ["a", "", "", "b"]
