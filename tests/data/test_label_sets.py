"""However a table stores several labels, it gives the same ones."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tzoo import TzooError
from tzoo.core.options import choose
from tzoo.data.base import Needs

NAMES = ["art", "law", "war"]
SETS = [["art", "law"], [], ["war"], ["art", "law", "war"], ["law"], ["art"], ["law", "war"]]
CELLS = {
    "json": json.dumps,
    "python": repr,
    "tuple": lambda labels: repr(tuple(labels)),
    "set": lambda labels: repr(set(labels)),
    "numpy": lambda labels: str(np.array(labels)),
    "numpy_scalars": lambda labels: str(list(np.array(labels))),
    "postgres": lambda labels: "{" + ",".join(labels) + "}",
    "mapping": lambda labels: json.dumps({name: name in labels for name in NAMES}),
    **{repr(mark): mark.join for mark in ["|", "; ", ",", ", ", " ", "\n"]},
}


def as_csv(header, rows):
    csv.writer(stream := io.StringIO()).writerows([header, *rows])
    return stream.getvalue()


def cells(values, column="label"):
    return as_csv(["text", column], [[f"row {n}", value] for n, value in enumerate(values)])


def sets_in(file, needs=None, **options):
    source = choose("data", {"type": "table", "train": file, "val": 0} | options)
    return [list(row.answer) for row in source.pool(needs or Needs("label_sets")).splits["train"]]


@pytest.mark.parametrize("form", CELLS)
def test_a_cell_holds_labels_as_people_and_programs_write_them(write, form):
    assert sets_in(write("a.csv", cells(map(CELLS[form], SETS), "Labels"))) == SETS


@pytest.mark.parametrize(("yes", "no"), [(1, 0), ("TRUE", "false"), ("x", ""), (1.0, 0.0)])
def test_each_label_may_have_a_column(write, yes, no):
    rows = [
        [n, f"row {n}", *(yes if it in own else no for it in NAMES)] for n, own in enumerate(SETS)
    ]
    file = write("a.csv", as_csv(["id", "text", *NAMES], rows))
    assert sets_in(file) == sets_in(file, label=NAMES) == SETS
    assert sets_in(file, label=NAMES[:2]) == [[it for it in own if it != "war"] for own in SETS]


def test_lists_hold_names_numbers_or_flags(tmp_path):
    def read(labels, **options):
        frame = pd.DataFrame({"text": [f"row {n}" for n in range(len(SETS))], "label": labels})
        frame.to_parquet(tmp_path / "a.parquet")
        return sets_in(tmp_path / "a.parquet", **options)

    names = dict(enumerate(NAMES))
    flags = [[float(name in own) for name in NAMES] for own in SETS]
    assert read(SETS) == SETS
    assert read([[NAMES.index(it) for it in own] for own in SETS], label_names=names) == SETS
    assert read(flags, label_names=names) == SETS
    assert read(flags, needs=Needs("label_sets", labels=tuple(NAMES), trains=False)) == SETS


LABELS = (
    st.text(st.sampled_from("ab ,;|'\"\\é[]"), min_size=1, max_size=5).map(str.strip).filter(bool)
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.sets(LABELS, min_size=1), min_size=1, max_size=4), st.sampled_from([*CELLS][:5]))
def test_a_written_list_keeps_any_name(tmp_path_factory, sets, form):
    (file := tmp_path_factory.mktemp("lists") / "a.csv").write_text(
        cells(CELLS[form](sorted(each)) for each in sets), encoding="utf-8", newline=""
    )
    assert sets_in(file) == [sorted(each) for each in sets]


def test_names_may_hold_spaces_and_commas(write):
    file = write("a.csv", cells(["Arts, crafts|hip hop", "hip hop", "Arts, crafts"]))
    assert sets_in(file) == [["Arts, crafts", "hip hop"], ["hip hop"], ["Arts, crafts"]]
    file = write("b.csv", cells(["Arts, crafts", "hip hop"]))
    trained = Needs("label_sets", labels=("Arts, crafts", "hip hop"), trains=False)
    expected = [["Arts, crafts"], ["hip hop"]]
    assert sets_in(file, trained) == sets_in(file, label_separator="|") == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (cells(["a;b", "a,b", "b"]), {}, "a.csv:3: 'a,b' may be one label or several"),
        (cells(["red car", "red bus"]), {}, "a.csv:2: 'red car' may be one label or several"),
        (cells(["a/b", "a", "b", "c", "b/c"]), {}, "may be one label or several"),
        (cells(["", ""]), {}, "no row has a label"),
        ("text,a,b\nu,1,0\nv,,1\nw,0,1\n", {}, "a.csv:3: 'a' is '', not 0 or 1"),
        ("text,a,b\nu,1,0\nv,-1,1\n", {"label": ["a", "b"]}, r'no_label=\["-1"\]'),
        ("text,a,b,c\nu,1,0,0\nv,#N/A,1,0\nw,0,0,1\n", {}, "a.csv:3: 'a' is '#N/A'"),
        ("text,topic\nu,a\n", {}, "no column named 'label'"),
    ],
)
def test_what_could_be_misread_is_refused(write, content, options, message):
    with pytest.raises(TzooError, match=message):
        sets_in(write("a.csv", content), **options)


def test_rows_that_nobody_labelled_are_left_out(write):
    file = write("a.csv", "text,a,b\nu,1,0\nv,-1,-1\nw,0,1\n")
    assert sets_in(file, no_label=-1) == [["a"], ["b"]]


def test_a_scored_file_needs_a_column_for_each_label_of_the_model(write):
    trained = Needs("label_sets", labels=("a", "b", "c"), trains=False)
    assert sets_in(write("a.csv", "text,c,spam,a,b\nu,1,1,0,\n"), trained) == [["c"]]
    with pytest.raises(TzooError, match="'c' has no column"):
        sets_in(write("b.csv", "text,a,b\nu,1,0\n"), trained)


def test_a_drawn_split_takes_its_share_of_a_rare_label(prepare, write):
    values = ["a|rare" if n % 20 == 3 else "ab"[n % 2] for n in range(200)]
    options = {"type": "table", "train": write("a.csv", cells(values)), "tokenizer": "char"}
    data = prepare(options | {"val": 0.2}, "label_sets")
    assert data.labels == ("a", "b", "rare")
    assert data.splits["val"].batch(np.arange(40), np.arange(40))["labels"][:, 2].sum() == 2


def test_a_table_of_images_holds_labels_in_the_same_ways(prepare, write, tmp_path):
    for number in range(len(SETS)):
        Image.fromarray(np.full((8, 8), number, np.uint8)).save(tmp_path / f"{number}.png")
    rows = [[f"{n}.png", *(int(it in own) for it in NAMES)] for n, own in enumerate(SETS)]
    file = write("a.csv", as_csv(["image", *NAMES], rows))
    split = prepare({"type": "images", "train": file, "val": 0}, "label_sets").splits["train"]
    assert split.batch(np.arange(7), np.arange(7))["labels"].tolist() == [it[1:] for it in rows]


def test_parquet_from_hugging_face_names_its_numbers(tmp_path):
    feature = {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "Sequence"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"labels": feature}}})}
    numbers = [[NAMES.index(it) for it in own] for own in SETS]
    table = pa.table({"text": [*"abcdefg"], "labels": numbers}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    assert sets_in(tmp_path / "a.parquet") == SETS


def test_other_tasks_point_to_multi_label(prepare, write):
    table = {"type": "table", "train": write("a.csv", cells(["a|b", "a", "b"])), "val": 0}
    for options in (table, table | {"label": ["a", "b"]}):
        with pytest.raises(TzooError, match="multi_label"):
            prepare(options, "classes")
