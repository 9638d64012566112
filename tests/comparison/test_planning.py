import shutil

import pytest
import torch

import tzoo
from tzoo import TzooError
from tzoo.comparison.experiment import read_experiment
from tzoo.comparison.planning import Planner
from tzoo.training.config import read_run
from tzoo.training.setup import prepare

BLOCK = """
from reaches import REACH
from tzoo.blocks.patterns.base import Pattern

class Near(Pattern):
    def allows(self, q, k, causal):
        return (q.position - k.position).abs() <= REACH
"""


def plan_of(base, **experiment):
    return Planner(read_experiment({"base": base, **experiment}), None, local=True).plan()


def names(plan):
    return [recipe.stages[-1].name for recipe in plan.recipes]


@pytest.mark.parametrize(
    ("experiment", "message"),
    [
        ({"variants": {"a": {}, "b": {"model.position": "rotery"}}}, "'rotary'.*variant 'b'"),
        ({"variants": {"a": {}, "b": {"data.train": "nowhere.txt"}}}, "nowhere.txt.*variant 'b'"),
        ({"tune": {"train.optimizer.lr": [0.1, -1]}}, "train.optimizer.lr: expected greater"),
        ({"variants": {"a": {"stages": [{}, {"task": "masked_lm"}]}}}, "masked_lm trains a model"),
        ({"variants": {"a": {}, "b": {"train.precision": "bf16"}}}, "All variants use one"),
        ({"variants": {"a": {"data.val": None}}}, "data.val: a comparison needs it"),
        ({"metric": "los"}, "Did you mean 'loss'"),
        ({"metric": "loss@64"}, "needs 64 among eval_lengths"),
        ({"budget": "seconds"}, "give an amount"),
        ({"grid": {"data.tokenizer": ["char", "byte"]}, "margin": 0.1}, "margin: The tokenizers"),
        ({"grid": {"model.depth": [1, 9]}, "match": "parameters"}, "within 2%; the nearest"),
        ({"grid": {"model.depth": [1, 2]}, "match": {"width": "model.wide"}}, "no option named"),
    ],
)
def test_every_trial_is_validated_before_anything_is_written(
    base, launched, tmp_path, experiment, message
):
    with pytest.raises(TzooError, match=message):
        tzoo.compare({"base": base, "variants": {"a": {}}, **experiment}, tmp_path / "out")
    assert not launched
    assert not (tmp_path / "out").exists()


def test_a_fault_in_a_variant_names_its_line(tmp_path):
    file = tmp_path / "e.yaml"
    file.write_text("base: {model: decoder, task: causal_lm, data: copy}\ngrid:\n  model.dm: [8]")
    with pytest.raises(TzooError, match=r"e.yaml:3: model.dm: .*Did you mean 'dim'"):
        Planner(read_experiment(file), None, local=True).plan()


@pytest.mark.parametrize(
    ("match", "change"),
    [
        ("parameters", {"model.depth": 3}),
        ("parameters", {"model.feedforward": ["gated", "moe"]}),
        ({"width": "model.dim"}, {"model.depth": 8, "model.head_dim": 8}),
    ],
)
def test_matching_brings_sizes_within_two_percent(base, match, change):
    base["model"] |= {"dim": 128, "depth": 2}
    plan = plan_of(base, match=match, variants={"a": {}, "b": change})
    models = [tzoo.build(recipe.stages[0].config["model"]) for recipe in plan.recipes]
    sizes = [sum(p.numel() for p in model.parameters()) for model in models]
    assert sizes == [recipe.parameters for recipe in plan.recipes]
    assert sizes[1] == pytest.approx(sizes[0], rel=0.02)


def test_a_budget_counts_earlier_stages(base):
    variants = {"a": {}, "b": {"stages": [{"train.steps": 3}, {}]}}
    a, b = plan_of(base, variants=variants, budget={"tokens": 640}).recipes
    assert a.stages[-1].config["train"]["tokens"] == 640
    assert b.stages[-1].config["train"]["tokens"] == 640 - 3 * 4 * 16
    with pytest.raises(TzooError, match="no tokens are left"):
        plan_of(base, variants=variants, budget={"tokens": 100})


def test_a_seed_gives_all_variants_the_same_batches_and_masks(base):
    base |= {"task": "masked_lm", "model": base["model"] | {"type": "encoder"}}
    plan = plan_of(base, variants={"a": {}, "b": {"model.dim": 32, "model.dropout": 0.5}})

    def batch(recipe, seed):
        setup = prepare(read_run(recipe.stages[0].config, {"train.seed": seed}))
        return setup.batch("train", *setup.batches[1])["targets"]

    a, b = plan.recipes
    assert a.order == b.order
    assert torch.equal(batch(a, 0), batch(b, 0))
    assert not torch.equal(batch(a, 0), batch(a, 1))


def test_scores_of_other_targets_or_data_are_told_apart(base):
    variants = {
        "a": {},
        "longer": {"data.length": 32},
        "prefix": {"model.attention": {"type": "prefix", "length": 4}},
        "other data": {"data.val": 0.2},
    }
    a, longer, prefix, other = plan_of(base, variants=variants).recipes
    assert longer.scoring == a.scoring
    assert longer.context != a.context
    assert prefix.scoring["task"] != a.scoring["task"]
    assert other.scoring["val"] != a.scoring["val"]


def test_a_model_that_is_only_scored_takes_the_precision_of_those_that_train(base, monkeypatch):
    monkeypatch.setattr("tzoo.training.choices.has_fast_bf16", lambda device: True)
    del base["train"]["precision"]
    untrained, _ = plan_of(base, grid={"train.steps": [0, 2]}).recipes
    assert untrained.stages[0].config["train"]["precision"] == "bf16-mixed"


def test_a_trials_identity_follows_the_datas_content_and_not_its_place(base, tmp_path):
    before = names(plan_of(base, variants={"a": {}}))
    base["data"]["train"] = shutil.copy(base["data"]["train"], str(tmp_path / "moved.txt"))
    assert names(plan_of(base, variants={"a": {}})) == before
    with (tmp_path / "moved.txt").open("a") as file:
        file.write("1")
    assert names(plan_of(base, variants={"a": {}})) != before


@pytest.mark.parametrize("edited", ["near.py", "reaches.py"])
def test_editing_a_users_block_makes_its_trials_stale_and_no_others(base, tmp_path, edited):
    (tmp_path / "near.py").write_text(BLOCK)
    (tmp_path / "reaches.py").write_text("REACH = 2\n")
    (tmp_path / "registry.yaml").write_text("attention: {near: {target: 'near:Near'}}")
    tzoo.add_registry(tmp_path / "registry.yaml")
    grid = {"model.attention": ["dense", "near"]}
    before = names(plan_of(base, grid=grid))
    with (tmp_path / edited).open("a") as file:
        file.write("REACH = 3\n")
    after = names(plan_of(base, grid=grid))
    assert [old == new for old, new in zip(before, after, strict=True)] == [True, False]


def test_a_scored_model_has_luck_of_its_own_only_if_some_weights_are_drawn(base, tmp_path):
    base["model"] |= {"position": "learned", "max_length": 32, "depth": 2}
    trained = tzoo.train(base, tmp_path / "trained", progress=False)
    changes = {
        "as it is": ({}, False),
        "window": ({"model.attention": "sliding_window"}, False),
        "dropped": ({"model.depth": 1}, False),
        "resampled": ({"model.max_length": 64}, False),
        "gated": ({"model.feedforward": "gated"}, True),
        "deeper": ({"model.depth": 3}, True),
    }
    later = {"kept": ({}, False), "added": ({"model.feedforward": "gated"}, True)}
    changes |= {name: ({"stages": [{}, it]}, draws) for name, (it, draws) in later.items()}
    base |= {"model": {"from": str(trained.folder)}, "train": {"steps": 0}}
    plan = plan_of(base, variants={name: change for name, (change, _) in changes.items()})
    assert [recipe.trained for recipe in plan.recipes] == [draws for _, draws in changes.values()]
