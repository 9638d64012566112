import json

import pytest
import transformers

import tzoo
from tests.hub.checkpoints import load_or_skip, with_tokenizer
from tzoo.decoding.texts import complete
from tzoo.training.config import read_run
from tzoo.training.scoring import score
from tzoo.training.setup import prepare

ADVICE = {"prefix": "sum: ", "num_beams": 2, "min_length": 9, "max_length": 12}
ROWS = [{"article": f"the cat sat on the mat {n} times", "summary": "cat"} for n in range(8)]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder, advice = tmp_path_factory.mktemp("t5"), {"summarization": ADVICE}
    return with_tokenizer("T5ForConditionalGeneration", folder, task_specific_params=advice)


def setup_of(source, task="summarization", **data):
    run = {"model": {"from": f"hf:{source}"}, "task": task, "data": {"type": "table", **data}}
    return prepare(read_run(run | {"train": {"steps": int("train" in data)}}))


def written_by_transformers(name, texts, advice):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model, advice = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), dict(advice)
    prefix = advice.pop("prefix")
    written = (
        model.generate(**tokenizer(prefix + it, return_tensors="pt"), **advice) for it in texts
    )
    return [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in written]


def test_a_checkpoints_advice_is_scored_and_stays_with_the_model(t5, tmp_path):
    setup, texts = setup_of(t5, test=ROWS[:2]), [row["article"] for row in ROWS[:2]]
    model = setup.build_model()
    scored = [record["hypothesis"] for record in score(model, setup, "test").records]
    assert scored == written_by_transformers(t5, texts, ADVICE)
    tzoo.save(model, tmp_path / "saved")
    tzoo.export(tzoo.load(tmp_path / "saved"), tmp_path / "out")
    assert json.loads((tmp_path / "out" / "config.json").read_text())["prefix"] == "sum: "
    with pytest.warns(UserWarning):  # random weights write until the limit
        assert complete(tzoo.load(f"hf:{tmp_path / 'out'}"), texts) == scored
        assert complete(model, [f"sum: {text}" for text in texts]) == scored


def test_training_drops_limits_that_its_summaries_break(t5):
    short = setup_of(t5, train=ROWS).build_model()
    assert short.generation == {"num_beams": 2, "max_length": 12}
    task = {"type": "summarization", "prefix": "", "generation": {"num_beams": 3}}
    long = setup_of(t5, task, train=[row | {"summary": "a cat " * 9} for row in ROWS]).build_model()
    assert (long.generation, long.prefix) == ({"num_beams": 3, "min_length": 9}, "")


@pytest.mark.parametrize("task", ["seq2seq", "summarization"])
def test_a_mix_replaces_a_summarizers_prefix_and_least_length(t5, task, tmp_path):
    long = [row | {"summary": "a cat " * 9} for row in ROWS]
    tzoo.save(setup_of(t5, train=long).build_model(), tmp_path / "summarizer")
    table = {"type": "table", "train": ROWS, "text": "article", "label": "summary"}

    def start(prefix, task=task):
        data = {"type": "mix", "sets": [{"prefix": prefix, "data": table}]}
        run = {"model": {"from": str(tmp_path / "summarizer")}, "task": task, "data": data}
        return prepare(read_run(run | {"train": {"steps": 1}})).build_model()

    model = start("animal:")
    assert (model.prefix, model.generation) == ("", {"num_beams": 2})
    assert start("").prefix == "sum:"
    assert start("animal:", {"type": task, "prefix": "a"}).prefix == "a"


def test_a_teacher_reads_sources_after_the_prefix_that_it_learnt(t5, tmp_path):
    teacher = setup_of(t5, train=ROWS).build_model()
    tzoo.save(teacher, tmp_path / "teacher")
    task = {"type": "distillation", "teacher": str(tmp_path / "teacher"), "task": "summarization"}
    run = {"model": {"type": "seq2seq", "dim": 8, "depth": 1, "heads": 1}, "task": task}
    setup = prepare(read_run(run | {"data": {"type": "table", "train": ROWS}}))
    assert setup.data.prefix == teacher.prefix == "sum:"
    assert setup.outline.special.start == setup.data.tokenizer.pad_id


def test_rows_of_one_source_are_its_references(t5):
    listed = [
        {"article": "the cat", "summary": ["a", "b", "c"]},
        {"article": "a", "summary": ["d"]},
    ]
    repeated = [row | {"summary": one} for row in listed for one in row["summary"]]
    for rows in (listed, repeated):
        setup = setup_of(t5, test=rows)
        records = score(setup.build_model(), setup, "test").records
        assert [it["references"] for it in records] == [["a", "b", "c"]] * 3 + [["d"]]
        assert [(it["group"], it["weight"]) for it in records] == [(0, 1 / 3)] * 3 + [(3, 1)]


@pytest.mark.slow
def test_t5_small_writes_the_summary_of_transformers():
    name = "google-t5/t5-small"
    advice = load_or_skip(name).origin.extras["task_specific_params"]["summarization"]
    article = " ".join(
        f"On day {day} the river rose by {day * 3} centimetres, and the council of the town sent "
        "more sandbags to the streets near the old bridge."
        for day in range(1, 21)
    )
    setup = setup_of(name, test=[{"article": article, "highlights": "The river rose."}])
    assert setup.data.length > 512
    [record] = score(setup.build_model(), setup, "test").records
    assert [record["hypothesis"]] == written_by_transformers(name, [article], advice)
