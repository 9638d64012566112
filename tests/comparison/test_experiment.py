import pytest

from tzoo import TzooError
from tzoo.comparison.experiment import read_experiment
from tzoo.core.documents import parse_overrides
from tzoo.core.shipped import ROOT
from tzoo.training.config import read_run

BASE = "base: {model: decoder, task: causal_lm, data: copy}\n"


def written(tmp_path, text):
    (tmp_path / "experiment.yaml").write_text(text)
    return tmp_path / "experiment.yaml"


def test_the_baseline_is_the_first_variant_at_the_first_value_of_each_factor(tmp_path):
    text = "variants: {b: , a: {model.depth: 1}}\ngrid: {model.dim: [8, 4], train.clip: [null]}"
    cells = read_experiment(written(tmp_path, BASE + text)).cells()
    assert [cell.name for cell in cells] == [
        f"{variant} (dim={dim} clip=null)" for variant in "ba" for dim in (8, 4)
    ]
    assert cells[-1].stages == [{"model.depth": 1, "model.dim": 4, "train.clip": None}]


def test_a_base_and_its_paths_are_found_beside_the_file_that_names_them(tmp_path):
    (tmp_path / "runs").mkdir()
    run = "model: decoder\ntask: causal_lm\ndata: {type: text, train: input.txt}"
    (tmp_path / "runs/run.yaml").write_text(run)
    experiment = read_experiment(written(tmp_path, "base: runs/run.yaml\nvariants: {a: {}}"))
    assert str(tmp_path / "runs/input.txt") in str(read_run(experiment.base).data.train)


def test_overrides_reach_the_experiment_its_grid_and_its_base():
    given = ["seeds=[4, 7]", "train.steps=5", "base.model.dim=8", "grid.model.position=[none]"]
    experiment = read_experiment("quickstart", parse_overrides(given))
    assert experiment.seeds == (4, 7)
    assert experiment.grid == {"model.position": ["none"]}
    assert (experiment.base["train"]["steps"], experiment.base["model"]["dim"]) == (5, 8)


def test_an_override_of_the_duration_replaces_the_bases():
    base = read_experiment("quickstart", {"train.tokens": 500}).base
    assert (read_run(base).train.steps, read_run(base).train.tokens) == (None, 500)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/comparisons/*.yaml")), ids=str)
def test_a_shipped_experiment_is_valid_and_survives_being_stored(path):
    experiment = read_experiment(path.stem)
    assert read_experiment(experiment.as_written()) == experiment
    for cell in experiment.cells():
        read_run(experiment.base, cell.sizes | cell.stages[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("varaints: {a: {}}", r"yaml:2: varaints: .*Did you mean 'variants'"),
        ("seeds: 2", "nothing to compare"),
        ("variants: [a, b]", r"yaml:2: variants: expected a valid dict"),
        ("variants: {a: dense}", r"yaml:2: variants.a: expected a valid dict"),
        ('variants: {"a\\e[2J": {}}', "visible name"),
        ("variants: {a: {stages: 2}}", "yaml:2: stages: expected a list"),
        ("grid: {model.dim: 8}", r"yaml:2: grid.model.dim: expected a valid list"),
        ("grid: {model.dim: []}", r"yaml:2: grid.model.dim: .*at least 1"),
        ("grid: {model.dim: [8, 8]}", "yaml:2: model.dim: a value is listed twice"),
        ("grid: {train.seed: [1, 2]}", "yaml:2: train.seed: 'seeds' sets this too"),
        ("grid: {model.dim: [8]}\nvariants: {a: {model: {dim: 4}}}", "yaml:3: .*'grid' sets this"),
        ("grid: {model.norm: [rms_norm]}\nvariants: {a: {model.norm: {type: b}}}", "'grid' sets"),
        ("budget: tokens\nvariants: {a: {train.steps: 4}}", "yaml:3: .*'budget' sets this"),
        ("budget: {tokens: 1, flops: 1}\nvariants: {a: }", "yaml:2: budget: hold one thing equal"),
        ("budget: joules\nvariants: {a: }", "yaml:2: budget.*'tokens', 'flops' or 'seconds'"),
        (
            "budget: {tokens_per_parameter: 20, flops: 1}\nvariants: {a: }",
            "yaml:2: budget: .*beside",
        ),
        ("budget: {tokens_per_parameter: 0}\nvariants: {a: }", "yaml:2: budget.*greater than 0"),
        ("scales: [64, 128]", "yaml:2: scales: expected a valid dict"),
        ("scales: {a: 64}", "yaml:2: scales.a: expected changes"),
        ('scales: {" ": {}}', "give each scale a visible name"),
        ("scales: {a: {budget: joules}}", "yaml:2: scales.a.budget.*'tokens', 'flops'"),
        ("scales: {a: {model.dim: 8}}\ngrid: {model.dim: [4]}", "yaml:2: model.dim: 'grid' sets"),
        ("scales: {a: {model.dim: 8}}\nvariants: {b: {model.dim: 4}}", "yaml:3: .*'scales' sets"),
        ("scales: {a: {train.steps: 8}}\nbudget: {tokens: 9}", "yaml:2: train.steps: 'budget'"),
        ("scales: {a: {variants: {dep: {}}}}\nvariants: {deep: }", "yaml:2: dep: no such.*deep"),
        ("seeds: 0\nvariants: {a: }", "yaml:2: seeds: expected a number of seeds"),
        ("seeds: 1e99\nvariants: {a: }", "yaml:2: seeds: expected a number of seeds"),
        ("seeds: [1, 1]\nvariants: {a: }", "yaml:2: seeds: list different seeds"),
        ("margin: -1\nvariants: {a: }", "yaml:2: margin: expected greater than 0"),
        ("grid: {" + ", ".join(f"k{n}: [0, 1]" for n in range(40)) + "}", "the most is 10,000"),
    ],
)
def test_a_wrong_experiment_is_refused_with_its_place(tmp_path, text, message):
    with pytest.raises(TzooError, match=message):
        read_experiment(written(tmp_path, BASE + text))


def test_an_override_that_every_scale_would_undo_is_refused():
    with pytest.raises(TzooError, match=r"every scale sets this\. Write scales\.NAME\.model\.dim"):
        read_experiment("scaling_ladder", {"model.dim": 8})
    with pytest.raises(TzooError, match="'budget' sets this"):
        read_experiment("scaling_ladder", {"train.steps": 8})
    changed = read_experiment("scaling_ladder", {"scales.tiny.model.dim": 8})
    assert read_run(changed.base, changed.cells()[0].sizes).model.dim == 8


def test_an_override_of_a_variant_wins_over_its_own_dotted_key():
    window = read_experiment("long_text", {"variants.window.model.attention.window": 8})
    assert read_run(window.base, window.cells()[1].stages[0]).model.attention[0].window == 8


def test_a_run_is_not_taken_for_an_experiment(tmp_path):
    with pytest.raises(TzooError, match="this is a run"):
        read_experiment(written(tmp_path, "model: decoder"))
