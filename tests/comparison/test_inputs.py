"""A trial counts only if all that it rests on is what the plan says."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import tzoo
from tzoo import TzooError
from tzoo.comparison import assessing
from tzoo.comparison.job import Job
from tzoo.tasks.causal_lm import CausalLm
from tzoo.training.failures import explained

TWO = {"a": {}, "b": {"model.position": "alibi"}}


def folders(found):
    return {trial.folder for row in found.results.rows for trial in row.trials}


def test_a_file_that_is_edited_while_trials_run_is_never_mixed_in(compare, base, monkeypatch):
    file = Path(base["data"]["train"])
    text = file.read_text()

    def work(job, original=Job._work):
        outcome = original(job)
        file.write_text(text.replace("times", "by"))
        return outcome

    with monkeypatch.context() as patched:
        patched.setattr(Job, "_work", work)
        first = compare(variants=TWO)
    (failure,) = first.failures
    assert failure["variant"] == "b" and "the data has changed" in failure["why"]
    edited = compare(variants=TWO)
    assert not edited.failures and not folders(edited) & folders(first)
    file.write_text(text)
    restored = compare(variants=TWO)
    assert not restored.failures and folders(restored) == folders(first)
    assert len({it["trials"][0]["data"]["fingerprint"] for it in restored.variants}) == 1


def test_trials_from_before_an_edit_to_tzoo_are_not_reused(compare, monkeypatch):
    before = folders(compare(variants=TWO))
    monkeypatch.setattr("tzoo.training.record._library_hash", lambda: "edited")
    assert not folders(compare(variants=TWO)) & before


def test_a_moved_project_resumes_with_its_stages(base, launched, tmp_path):
    def run(project, **more):
        launched.clear()
        base["data"]["train"] = str(project / "input.txt")
        variants = {"a": {"stages": [{"train.steps": 3}, {}]}}
        experiment = {"base": base, "variants": variants, "seeds": 1, **more}
        return tzoo.compare(experiment, project / "out")

    (first := tmp_path / "first").mkdir()
    shutil.move(base["data"]["train"], first)
    found = run(first)
    last = first / "out" / found.results.rows[0].trials[0].folder
    for name in ("result.json", "trial.json"):  # as if stopped after the last checkpoint
        (last / name).unlink()
    moved = run(first.rename(tmp_path / "second"), eval_lengths=[8])
    assert not moved.failures and [job.title for job in launched] == ["a, seed 0, stage 2"]
    assert moved.variants[0]["mean"] == found.variants[0]["mean"]
    assert 8 in moved.results.rows[0].lengths


@pytest.mark.parametrize("killed", [False, True])
def test_running_out_of_memory_at_one_length_loses_only_that_cell(compare, monkeypatch, killed):
    def assess(folder, changes, original=assessing.assess):
        if changes["data.length"] == 64 and "b-" in folder.name:
            with explained():
                raise SystemExit if killed else torch.OutOfMemoryError("CUDA out of memory.")
        return original(folder, changes)

    def call(job, original=Job.__call__):
        with suppress(SystemExit):  # as the system's killing it, this leaves no last word
            original(job)

    experiment = {"variants": TWO, "eval_lengths": [8, 64], "seeds": 2}
    with monkeypatch.context() as patched:
        patched.setattr(assessing, "assess", assess)
        patched.setattr(Job, "__call__", call)
        found = compare(**experiment)
    a, b = found.results.rows
    assert not found.failures and b.verdict
    assert (list(a.lengths), list(b.lengths)) == ([8, 64], [8])
    assert "memory" in b.trials[0].outcome.unscored["64"]
    assert killed or "| out of memory |" in found.paths["markdown"].read_text()
    assert list(compare(**experiment).results.rows[1].lengths) == [8, 64]


class Peeking(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.convolution = nn.Conv1d(dim, dim, 3, padding=1)

    def forward(self, x):
        return self.convolution(x.mT).mT


def test_a_block_that_sees_the_future_is_refused_before_any_training(compare, launched, tmp_path):
    tzoo.register("attention", "peeking", Peeking)
    with pytest.raises(TzooError, match=r"'peeking' sees later tokens.*In the variant 'b'"):
        compare(variants={"a": {}, "b": {"model.attention": "peeking"}})
    assert not launched and not (tmp_path / "out").exists()


class Inverting(nn.Module):
    def forward(self, x):
        return x @ torch.linalg.inv(torch.eye(x.shape[-1]))


def test_a_budget_of_flops_is_refused_for_a_block_that_cannot_be_counted(compare, launched):
    tzoo.register("feedforward", "inverting", Inverting)
    variants = {"a": {}, "b": {"model.feedforward": "inverting"}}
    with pytest.raises(TzooError, match=r"linalg_inv_ex cannot be counted.*In the variant 'b'"):
        compare(variants=variants, budget="flops")
    assert not launched and not compare(variants=variants, budget="tokens").failures


class Scaled(CausalLm):
    weight: float = 2

    def loss(self, model, batch, aux_losses):
        return self.weight * super().loss(model, batch, aux_losses)


def test_a_task_that_changes_only_the_training_loss_is_ranked(compare):
    tzoo.register("task", "scaled", Scaled)
    found = compare(variants={"a": {}, "b": {"task": {"type": "scaled", "weight": 3}}}, seeds=2)
    assert found.results.rows[1].verdict and not found.results.rows[1].obstacle


def test_another_masking_rate_or_objective_is_not_ranked(compare, base):
    base |= {"task": "masked_lm", "model": base["model"] | {"type": "encoder"}}
    causal = {"task": "causal_lm", "model.type": "decoder"}
    found = compare(variants={"a": {}, "rate": {"task.rate": 0.4}, "causal": causal})
    assert [row.obstacle for row in found.results.rows] == [None, *["other targets"] * 2]
