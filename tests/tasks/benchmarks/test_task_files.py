"""Faulty benchmarks are refused early, and no task file runs code unless it is trusted."""

import json
import os

import pytest
import yaml

import tzoo
from tests.tasks.benchmarks.conftest import CHOICE, write_task
from tzoo.tasks.benchmarks import catalogue
from tzoo.tasks.benchmarks.options import Benchmark
from tzoo.tasks.benchmarks.suite import Suite
from tzoo.tasks.benchmarks.task_files import TRUST


@pytest.fixture
def few_shipped(monkeypatch):
    """Stands in for the index of the harness's own tasks, which takes a while to make."""
    monkeypatch.setattr(catalogue, "_shipped_index", lambda: {"hellaswag": ["TASK", None, []]})


def suite(*benchmarks):
    return Suite([Benchmark.model_validate(each) for each in benchmarks])


def test_a_misspelt_task_is_refused_before_training(run, tmp_path, few_shipped):
    file = tmp_path / "run.yaml"
    file.write_text("benchmarks: [helaswag]\n" + yaml.safe_dump(run))
    with pytest.raises(tzoo.TzooError, match=r"run.yaml:1: .*'helaswag'. Did you mean 'hellaswag'"):
        tzoo.train(file, tmp_path / "out", {"train.steps": 5})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"doc_to_text": "{{qestion}}"}, {}, "'qestion' is undefined.* column that the data lacks"),
        ({"doc_to_target": None}, {}, "faulty.yaml: doc_to_target: is missing"),
        ({"dataset_kwargs": {"data_files": "/no/such.jsonl"}}, {}, "cannot run .*such.jsonl"),
        ({"metric_lst": []}, {}, "metric_lst"),
        ({"task": "val"}, {}, "is a split's name"),
        ({}, {"num_fewshot": 6}, "there are 5 examples to draw"),
        ({"doc_to_text": "qestion"}, {}, "no column 'qestion'. Did you mean 'question'"),
        ({"doc_to_target": "answr"}, {}, "doc_to_target: the data has no column 'answr'"),
        ({"metric_list": [{"metric": "perplexity"}]}, {}, "task has no 'perplexity'"),
        ({"num_fewshot": 0}, {"num_fewshot": 2}, "is defined without examples"),
        ({"output_type": "generate_until", "generation_kwargs": {"top_q": 1}}, {}, "top_q"),
        ({"include": "faulty.yaml"}, {}, "include each other"),
        ({}, {"limit": 0}, "benchmarks.0.limit: expected greater than 0"),
    ],
)
def test_a_faulty_task_is_refused_before_training(run, tasks, changes, options, message):
    path = write_task(tasks, "faulty", **CHOICE | changes)
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.train(run, tasks / "out", {"benchmarks": [{"path": path} | options]})
    assert not (tasks / "out").exists()


def write_examples(folder, *changes):
    rows = ({"question": "q", "choices": ["a", "b"], "answer": 0} | it for it in changes)
    text = "\n".join(map(json.dumps, rows))
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(text)
        os.utime(folder / f"{split}.jsonl", (1e9, 1e9))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"answer": 1}, {"answer": 2}, "its answer 2 is none of the choices"),
        ({}, {"answer": -1}, "its answer -1 is none"),
        ({"answer": "a"}, {"answer": "B"}, "its answer 'B' is none"),
        ({"answer": "a"}, {"answer": "1"}, "its answer '1' is none"),
        ({"answer": [0]}, {"answer": [0, 2]}, "its answer 2 is none"),
        ({}, {"answer": None}, "it has no value for doc_to_target"),
        ({}, {"question": None}, "it lacks a value that a template writes"),
        ({}, {"choices": []}, "doc_to_choice: expected a list of texts"),
    ],
)
def test_an_example_that_cannot_be_scored_is_named(tasks, first, second, message):
    write_examples(tasks, first, second)
    path = write_task(tasks, "mine", **CHOICE)
    assert suite({"path": path, "limit": 1}).loaded
    with pytest.raises(tzoo.TzooError, match=f"mine: example 2: {message}"):
        _ = suite(path).loaded


@pytest.mark.parametrize(
    ("last", "message"), [("", "example 2: it has no value"), ("1.0", "0.0 is none .* whole")]
)
def test_answers_that_a_csv_file_turns_into_floats(tasks, last, message):
    (tasks / "test.csv").write_text(f"question;answer\nq;0\nq;{last}\n")
    data = {"data_files": {"test": "test.csv"}, "delimiter": ";"}
    changes = {"dataset_path": "csv", "dataset_kwargs": data, "doc_to_choice": ["a", "b"]}
    with pytest.raises(tzoo.TzooError, match=message):
        _ = suite(write_task(tasks, "mine", **CHOICE | changes | {"fewshot_split": None})).loaded


def test_broken_data_is_refused_with_its_cause(tasks):
    with (tasks / "test.jsonl").open("a") as file:
        file.write('\n{"question": ')
    with pytest.raises(tzoo.TzooError, match="JSON parse error"):
        _ = suite(tasks / "quiz.yaml").loaded


def test_a_template_may_ask_for_a_missing_value(tasks):
    write_examples(tasks, {"hint": "h"}, {})
    text = "{% if hint %}{{hint}} {% endif %}{{question}}"
    assert suite(write_task(tasks, "mine", **CHOICE | {"doc_to_text": text})).loaded


def test_data_that_changed_under_the_same_date_is_read_again(tasks):
    for answer in (0, 1):
        write_examples(tasks, {"answer": answer})
        ((_, loaded),) = suite(tasks / "quiz.yaml").loaded
        assert loaded["tasks"]["quiz"].eval_docs[0]["answer"] == answer


@pytest.mark.parametrize(
    ("members", "message"),
    [(["quiz", "shorts"], "'shorts', which the group 'all' lists"), (["all"], "holds itself")],
)
def test_a_faulty_group_is_refused(tasks, members, message, few_shipped):
    (tasks / "all.yaml").write_text(yaml.safe_dump({"group": "all", "task": members}))
    with pytest.raises(tzoo.TzooError, match=message):
        suite(tasks / "all.yaml")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.head": "none"}, "they score a decoder with the head 'lm'"),
        ({"model.position": "learned", "benchmarks.0.max_length": 5000}, "positions end at"),
        ({"train.batch_size": 2}, "benchmarks would not read it"),
        ({"benchmarks.1": "missing.yaml"}, "missing.yaml: cannot be read"),
        ({}, "'quiz' is listed twice"),
    ],
)
def test_a_request_that_cannot_be_honoured_is_refused(saved, tasks, overrides, message):
    asked = [{"path": tasks / name} for name in ("quiz.yaml", "quizzes.yaml")]
    with pytest.raises(tzoo.TzooError, match=message):
        tzoo.evaluate(saved, {"benchmarks": asked} | overrides)


@pytest.fixture
def with_code(tasks):
    """A task whose function's module leaves the file `ran` when it is imported."""
    code = f"open({str(tasks / 'ran')!r}, 'w').close()\ndef ask(doc):\n    return doc['question']\n"
    (tasks / "own.py").write_text(code)
    (tasks / "template").write_text("\ndoc_to_text: !function own.ask\n")
    own = {key: value for key, value in CHOICE.items() if key != "doc_to_text"}
    return write_task(tasks, "coded", **own, include="template")


def test_a_function_runs_only_if_the_environment_trusts_it(saved, tasks, with_code, monkeypatch):
    plain = tzoo.evaluate(saved, {"benchmarks": {"name": "quiz", "path": tasks}})
    with pytest.raises(tzoo.TzooError, match=f"template:2: !function own.ask .*{TRUST}=1"):
        tzoo.evaluate(saved, {"benchmarks": with_code})
    assert not (tasks / "ran").exists()
    monkeypatch.setenv(TRUST, "1")
    assert tzoo.evaluate(saved, {"benchmarks": with_code}).records["coded"] == plain.records["quiz"]
    before = suite(with_code).key
    (tasks / "own.py").write_text("def ask(doc):\n    return 'Why?'\n")
    assert suite(with_code).key != before


@pytest.mark.parametrize(
    "changes",
    [
        {"unsafe_code": True},
        {"dataset_path": "pandas"},
        {"dataset_kwargs": {"trust_remote_code": True}},
        {"use_prompt": "prompts.yaml:first"},
        {"metric_list": [{"metric": "./own_script"}]},
        {"metric_list": [{"metric": "./own_script"}], "process_results": None},
        {"metric_list": [{"metric": "acc", "hf_evaluate": True}]},
    ],
    ids=str,
)
@pytest.mark.parametrize("in_group", [False, True])
def test_other_ways_to_run_code_are_refused(tasks, changes, in_group):
    path = write_task(tasks, "risky", **CHOICE | changes)
    if in_group:
        path.write_text(yaml.safe_dump({"group": "risky", "task": [{"task": "quiz"} | changes]}))
    with pytest.raises(tzoo.TzooError, match=TRUST):
        suite(path)


def test_a_python_tag_is_no_valid_yaml(tasks):
    (tasks / "tagged.yaml").write_text("task: tagged\ndoc_to_text: !!python/name:builtins.print\n")
    with pytest.raises(tzoo.TzooError, match=r"no valid task file: .*line 2"):
        suite(tasks / "tagged.yaml")


@pytest.mark.parametrize("key", ["doc_to_text", "description"])
def test_a_template_cannot_reach_python(saved, tasks, key):
    from lm_eval import utils

    usual, template = utils.env, "{{ lipsum['__glob' ~ 'als__'] | length }}"
    with pytest.raises(tzoo.TzooError, match="SecurityError"):
        tzoo.evaluate(saved, {"benchmarks": write_task(tasks, "risky", **CHOICE | {key: template})})
    assert utils.env is usual


def test_the_key_follows_content_and_not_place(tasks):
    loaded = suite(tasks)
    before = loaded.loaded and loaded.key
    moved = tasks.rename(tasks.with_name("moved"))
    assert suite(moved).key == before != suite({"path": moved, "limit": 3}).key
    with (moved / "test.jsonl").open("a") as file:
        file.write("\n")
    assert suite(moved).key != before


@pytest.mark.slow
def test_the_harness_own_tasks_are_found_without_their_data(tasks):
    assert len(suite("mmlu").selections[0].entries) > 57
    (tasks / "mixed.yaml").write_text("group: mixed\ntask: [quiz, arc_easy]")
    assert suite(tasks / "mixed.yaml").selections[0].entries.keys() == {"mixed", "quiz", "arc_easy"}
    with pytest.raises(tzoo.TzooError, match="Did you mean 'hellaswag'"):
        suite("helaswag")
    with pytest.raises(tzoo.TzooError, match=f"runs the code that the model writes.*{TRUST}"):
        suite("humaneval")
