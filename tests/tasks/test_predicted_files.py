"""`tzoo predict --out`: the same rows come back, with their predictions."""

import csv
import datetime
import decimal
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import tzoo
from tzoo import TzooError
from tzoo.tasks.input_files import rows_of
from tzoo.tasks.predicted_files import predict_file


@pytest.fixture(scope="module")
def model(case):
    model = case("classification", {"model.init": {"type": "normal", "std": 0.5}}).model
    return model.requires_grad_(False)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(model, source, out, **options):
    return predict_file(
        model, rows_of(model, source, seen_from=Path(out).parent, **options), Path(out)
    )


def answers(model, inputs):
    found = tzoo.predict(model, inputs)
    return [
        (it["label"], pytest.approx(max(it["probabilities"].values()), abs=1e-5)) for it in found
    ]


def test_a_csv_file_keeps_every_byte(model):
    lines = [
        "\ufeffReviews of May\r\n",
        "id;text;note;\r\n",
        '007;"the cat; it\r\nsat";"1.50"\r\n',
        "\r\n",
        ";;\r\n",
        "1e3; a dog ;NA;;\r\n",
        "=A1;on a mat",
    ]
    Path("in.csv").write_bytes("".join(lines).encode())
    assert written(model, "in.csv", "out.csv").columns == ["label", "probability"]
    text = Path("out.csv").read_bytes().decode()
    rows = [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=";") if any(row)][2:]
    assert [(row[3], float(row[4])) for row in rows] == answers(
        model, ["the cat; it\nsat", "a dog", "on a mat"]
    )
    new = [";".join(row[3:]) for row in rows]
    assert text == (
        "\ufeffReviews of May\r\nid;text;note;label;probability\r\n"
        f'007;"the cat; it\r\nsat";"1.50";{new[0]}\r\n\r\n;;;;\r\n'
        f"1e3; a dog ;NA;{new[1]}\r\n=A1;on a mat;;{new[2]}"
    )


def test_a_byte_order_mark_does_not_hide_the_quotes_of_the_first_name(model):
    Path("in.csv").write_text('"a, b",text\n1,cat\n', encoding="utf-8-sig")
    written(model, "in.csv", "out.csv")
    assert [*pd.read_csv("out.csv")] == ["a, b", "text", "label", "probability"]


CELLS = st.text(st.sampled_from('a0 ,;"\n\té'), max_size=6)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from([0, 1]))
def test_any_cells_come_back_beside_their_own_predictions(model, tmp_path_factory, cells, quoting):
    folder = tmp_path_factory.mktemp("cells")
    rows = [[first, f"cat {number}", last] for number, (first, last) in enumerate(cells)]
    with (folder / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=quoting).writerows([["a", "text", "b"], *rows])
    written(model, folder / "in.csv", folder / "out.csv")
    with (folder / "out.csv").open(newline="", encoding="utf-8") as file:
        found = list(csv.reader(file))[1:]
    assert [row[:3] for row in found] == rows
    assert [(row[3], float(row[4])) for row in found] == answers(model, [row[1] for row in rows])


@pytest.mark.parametrize("out", ["a.tsv", "a.jsonl", "a.json", "a.parquet", "a.csv.gz"])
def test_ids_stay_text_in_every_format_and_no_column_is_overwritten(model, out):
    Path("in.csv").write_text('id,text,Label,predicted_label\n007,"a, cat",,x\n1.0,a dog,no,\n')
    assert written(model, "in.csv", out).columns == ["predicted_label_2", "probability"]
    if "json" in out:
        frame = pd.read_json(out, lines=out.endswith("l"), dtype=False)
    elif "parquet" in out:
        frame = pd.read_parquet(out)
    else:
        frame = pd.read_csv(out, sep="\t" if "tsv" in out else ",", dtype=str, na_filter=False)
    assert frame.iloc[:, :4].values.tolist() == [
        ["007", "a, cat", "", "x"],
        ["1.0", "a dog", "no", ""],
    ]
    found = zip(frame["predicted_label_2"], map(float, frame["probability"]), strict=True)
    assert list(found) == answers(model, ["a, cat", "a dog"])


def test_parquet_keeps_its_types(model):
    table = pa.table(
        {
            "id": pa.array([2**62 + 1, None, 3], pa.uint64()),
            "text": pa.array(["a cat", "a dog", "a cat"]).dictionary_encode(),
            "price": [decimal.Decimal("1.50"), None, None],
            "day": [datetime.date(2020, 1, 2)] * 3,
        }
    )
    pq.write_table(table, "in.parquet", row_group_size=2)
    written(model, "in.parquet", "out.parquet")
    assert pq.read_table("out.parquet", columns=table.column_names) == pq.read_table("in.parquet")
    written(model, "in.parquet", "out.csv")
    assert f"\n{2**62 + 1},a cat,1.50,2020-01-02," in Path("out.csv").read_text()


def test_a_key_that_only_a_late_row_has_is_kept(model):
    rows = [{"text": "cat", "n": 1}] * 2100 + [{"text": "dog", "n": 0.5, "label": {"a": [1]}}]
    with gzip.open("in.jsonl.gz", "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    written(model, "in.jsonl.gz", "out.parquet")
    last = pq.read_table("out.parquet").to_pylist()[-1]
    assert (last.pop("predicted_label"), last.pop("probability")) == answers(model, ["dog"])[0]
    assert last == rows[-1]


def test_only_an_unedited_table_of_predictions_is_replaced(model):
    Path("in.csv").write_text("text\ncat\n")
    with pytest.raises(TzooError, match="exists, and is not"):
        written(model, "in.csv", "in.csv")
    written(model, "in.csv", "out.csv")
    written(model, ["a dog"], "out.csv")
    Path("out.csv").write_text(edited := Path("out.csv").read_text() + "mine,,\n")
    with pytest.raises(TzooError, match="exists, and is not"):
        written(model, "in.csv", "out.csv")
    assert Path("out.csv").read_text() == edited and "a dog" in edited


def test_a_faulty_row_is_named_and_nothing_is_written(model, case):
    Path("in.csv").write_text("id,text\n1,a [MASK]\n2,no gap\n3,[MASK]\n")
    with pytest.raises(TzooError, match=r"in.csv:3: holds no \[MASK\]"):
        written(case("masked_lm").model, "in.csv", "out.csv")
    with pytest.raises(TzooError, match="the suffix tells the format"):
        tzoo.predict_file(model, "in.csv", "out.xlsx")
    assert [file.name for file in Path().iterdir()] == ["in.csv"]


def test_what_is_empty_or_unknown_is_counted(model):
    Path("in.csv").write_text("id,text\n1,\n2,cat\n3,🙂\n", encoding="utf-8")
    empty, unknown = map(str, written(model, "in.csv", "out.csv").notices)
    assert empty.startswith("1 of 3 rows have an empty text") and empty.endswith("in.csv:2.")
    assert unknown.endswith("in.csv:4.")


def test_a_folder_of_images_becomes_a_table_that_outlives_a_damaged_one(case):
    model = case("images").model
    names = ["photos/a/1.png", "photos/b.JPG", "photos/c.png"]
    Path("photos/a").mkdir(parents=True)
    for number, name in enumerate(names):
        Image.fromarray(np.full((9, 9), 99 * number, np.uint8)).save(name)
    for other in ("photos/bad.png", "photos/notes.txt", "photos/._c.png"):
        Path(other).write_text("no image")
    (notice,) = written(model, "photos", "tables/out.csv").notices
    assert "1 of 4 rows got no prediction" in notice.text and "bad.png" in notice.text
    frame = pd.read_csv("tables/out.csv").dropna()
    assert [*frame["image"]] == [f"../{name}" for name in names]
    assert [*zip(frame["label"], frame["probability"], strict=True)] == answers(model, names)
    written(model, "tables/out.csv", "again.csv")
    assert pd.read_csv("again.csv").dropna().eval("label == predicted_label").all()
    Path("paths.csv").write_text("image\nlost.png\n")
    with pytest.raises(TzooError, match=r"paths.csv:2: no image at 'lost.png'"):
        written(model, "paths.csv", "none.csv")


def test_tags_and_numbers_get_columns_of_their_own(case):
    tagger, regressor = (case(name).model for name in ("token_classification", "regression"))
    written(tagger, ["the cat sat"], "tags.parquet")
    (row,), (expected,) = (
        pq.read_table("tags.parquet").to_pylist(),
        tzoo.predict(tagger, "the cat sat"),
    )
    assert row["label"] == [word["label"] for word in expected["words"]]
    assert row["entities"] == expected["entities"]
    written(regressor, ["the cat"], "values.csv")
    value = tzoo.predict(regressor, "the cat")[0]["value"]
    assert Path("values.csv").read_text() == f"text,value\nthe cat,{value}\n"


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(model):
    def peak(rows):
        Path("in.csv").write_text("text,note\n" + f"the cat,{'x' * 200}\n" * rows)
        tracemalloc.start()
        written(model, "in.csv", "out.csv")
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(30_000) < 1.2 * peak(3000)
