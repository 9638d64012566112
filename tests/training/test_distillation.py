"""Distillation wraps every task, with the papers' losses, and leaves a plain student."""

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open

import tzoo
from tests.tasks import test_contrastive
from tests.tasks.test_contrastive import folder  # noqa: F401
from tests.training.processes import on_ranks
from tests.training.runs import (
    TASKS,
    FirstGradients,
    assert_same_run,
    log,
    tiny,
    train,
    train_until,
    weights,
)
from tzoo import TzooError
from tzoo.analysis.cost.counting import run_cost
from tzoo.comparison.identity import run_key, scoring_keys
from tzoo.data.base import IGNORED
from tzoo.tasks.distillation import losses
from tzoo.tasks.distillation.teacher import Teacher
from tzoo.training.config import read_run
from tzoo.training.record import RunRecord
from tzoo.training.setup import prepare

DISTILLED = [task for task in TASKS if task != "masked_image"]
NARROW = {"model.dim": 8}
RECIPES = {
    "soft_targets": NARROW,
    "distilbert": {},
    "tinybert": NARROW,
}


@pytest.fixture(scope="module")
def teachers(data, tmp_path_factory):
    """For each task, an untrained model of four layers whose outputs are far from uniform."""
    saved = tmp_path_factory.mktemp("teachers")
    for task in DISTILLED:
        run = tiny(data, task, model__depth=4, model__init="xavier", model__dropout=0.3, seed=1)
        tzoo.save(prepare(run).build_model(), saved / task)
    return saved


def taught(data, teachers, task, recipe="soft_targets", changes=(), **train):
    document = tiny(data, task, **train).dump()
    wrapper = {"type": "distillation", "teacher": str(teachers / task), "recipe": recipe}
    sizes = RECIPES[recipe if isinstance(recipe, str) else recipe["type"]]
    document["task"] = wrapper | {"task": document["task"]}
    if "model.from" in changes:
        document["model"], sizes = {}, {}
    return read_run(document, sizes | dict(changes))


def first_batch(setup):
    return setup.batch("train", *setup.batches[0])


def outputs(model, task, batch):
    """The logits at the scored places, and every value, from a plain call."""
    inputs = task.inputs(model, batch) if task.predicts_tokens else batch
    with tzoo.record(model) as values:
        logits = model(**{key: value for key, value in inputs.items() if key != "targets"})
    return logits[batch["targets"] != IGNORED], values


def divergence(student, teacher, temperature):
    p, q = (F.softmax(logits / temperature, -1) for logits in (teacher, student))
    return (p * (p / q).log()).sum() * temperature**2


@pytest.mark.parametrize("task", [task for task in DISTILLED if task != "question_answering"])
def test_soft_targets_are_the_divergence_from_the_teacher(data, teachers, task, monkeypatch):
    monkeypatch.setattr(losses, "chunk_rows", lambda _: 5)
    setup = prepare(taught(data, teachers, task, {"type": "soft_targets", "temperature": 3}))
    student, batch, wrapper = setup.build_model(), first_batch(setup), setup.run.task
    ours, theirs = (
        outputs(model, wrapper.task, batch)[0] for model in (student, tzoo.load(teachers / task))
    )
    expected = divergence(ours, theirs, 3)
    if task == "regression":  # in deviations of the targets, as the task's own loss is
        expected = ((ours - theirs) / student.target_scale[1]).square().sum()
    if task == "multi_label":  # each label is a choice between two
        own, given = (torch.distributions.Bernoulli(logits=it / 3) for it in (ours, theirs))
        expected = 9 * torch.distributions.kl_divergence(given, own).sum() / len(student.labels)
    found = wrapper.loss(student, batch, None)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, list(student.parameters())) for loss in (found, expected)),
        rtol=1e-3,
        atol=1e-4,
    )


def test_a_dual_encoder_matches_its_teachers_choice_in_both_directions(folder, tmp_path):  # noqa: F811
    plain = test_contrastive.tiny(folder, seed=1)
    tzoo.save(teacher := prepare(plain).build_model(), tmp_path)
    task = {"type": "distillation", "task": "contrastive", "teacher": str(tmp_path)}
    setup = prepare(read_run(plain.dump() | {"task": task}, {"train.seed": 0}))
    student, batch = setup.build_model(), first_batch(setup)
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "pixel_values")}
    ours, theirs = student(**inputs), teacher(**inputs)
    expected = (divergence(ours, theirs, 2) + divergence(ours.T, theirs.T, 2)) / 2
    assert setup.run.task.loss(student, batch, None).item() == pytest.approx(expected.item(), 1e-4)
    copied = prepare(read_run(setup.run, {"task.recipe": "distilbert"}))
    loss = copied.run.task.loss(copied.build_model(), batch, None)
    assert loss.item() == pytest.approx(2 * plain.task.loss(teacher, batch, None).item(), 1e-4)


def one_by_one(setup, student, teacher):
    """Each example of the first batch alone, so without padding."""
    for row, seed in zip(*setup.batches[0], strict=True):
        batch = setup.batch("train", row[None], seed[None])
        yield batch, *(outputs(model, setup.run.task.task, batch) for model in (student, teacher))


def test_distilbert_weighs_three_losses_and_starts_from_alternate_layers(data, teachers):
    setup = prepare(taught(data, teachers, "classification", "distilbert"))
    student, teacher = setup.build_model(), tzoo.load(teachers / "classification")
    for name, weight in student.state_dict().items():
        assert weight.equal(teacher.state_dict()[name.replace("blocks.1", "blocks.2")])
    expected = 0
    for batch, (ours, own), (theirs, given) in one_by_one(setup, student, teacher):
        states = own["stack.output"][0], given["stack.output"][0]
        cosine = F.cosine_embedding_loss(*states, torch.ones(len(states[0])))
        hard = F.cross_entropy(ours, batch["targets"])
        expected += 5 * divergence(ours, theirs, 2) + 2 * hard + cosine
    found = setup.run.task.loss(student, first_batch(setup), None)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(("layers", "mapped"), [(None, (1, 3)), ((0, 2), (0, 2))])
def test_tinybert_matches_layers_and_then_soft_labels(data, teachers, layers, mapped):
    setup = prepare(
        taught(data, teachers, "classification", {"type": "tinybert", "layers": layers})
    )
    student, teacher = setup.build_model(), tzoo.load(teachers / "classification")
    project, first, second = student.scaffold.projections, 0, 0
    for _, (ours, own), (theirs, given) in one_by_one(setup, student, teacher):
        second += divergence(ours, theirs, 1)
        embedded = project["stack_embedding"](own["stack.embedding"])
        first += F.mse_loss(embedded, given["stack.embedding"])
        for a, b in enumerate(mapped):
            hidden = project["stack_hidden"](own[f"stack.{a}.hidden"])
            first += F.mse_loss(hidden, given[f"stack.{b}.hidden"])
            first += F.mse_loss(
                own[f"stack.{a}.attention.scores"], given[f"stack.{b}.attention.scores"]
            )
    batch = first_batch(setup)
    assert not batch["attention_mask"].all()
    found = [setup.run.task.at(done).loss(student, batch, None).item() for done in (0.49, 0.5)]
    assert found == pytest.approx([first.item(), second.item()], rel=1e-4)


@pytest.mark.parametrize("recipe", ["distilbert", "tinybert"])
@pytest.mark.parametrize("task", DISTILLED)
def test_the_parts_of_a_batch_add_up_to_the_whole(data, teachers, task, recipe):
    window = (
        {} if task == "images" else {"model.attention": {"type": "sliding_window", "window": 5}}
    )
    setup = prepare(taught(data, teachers, task, recipe, window))
    student, (rows, seeds), task = setup.build_model(), setup.batches[0], setup.run.task.at(0)
    whole, *parts = (
        task.loss(student, setup.batch("train", rows[part], seeds[part]), None)
        for part in (slice(None), slice(1), slice(1, 4), slice(4, None))
    )
    assert whole.item() == pytest.approx(sum(parts).item(), rel=1e-4)
    whole.backward()
    assert all(parameter.grad.isfinite().all() for parameter in student.parameters())


def outcome(data, teachers, out, **changes):
    sgd = {"steps": 4, "optimizer": {"type": "sgd", "lr": 0.01}}
    run, gradients = (
        taught(data, teachers, "seq2seq", "tinybert", **sgd | changes),
        FirstGradients(),
    )
    train(run, out, gradients)
    return gradients.found, weights(out), [row["train/loss"] for row in log(out)]


def on_both_strategies(data, teachers, out):
    return [outcome(data, teachers, out / it, strategy=it, accumulate=2) for it in ("ddp", "fsdp")]


@pytest.mark.slow
def test_devices_accumulation_and_recomputation_change_no_answer(data, teachers, tmp_path):
    expected = outcome(data, teachers, tmp_path / "one")
    assert expected[0]["scaffold.projections.decoder_hidden.weight"].any()
    split = outcome(data, teachers, tmp_path / "split", accumulate=3, activation_checkpointing=True)
    for found in [split, *on_ranks(2, on_both_strategies, data, teachers, tmp_path)]:
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_run_resumes_exactly_and_saves_a_plain_student(data, teachers, tmp_path):
    changes = {"model.dropout": 0.1, "task.teacher": str(tmp_path / "teacher")}
    tzoo.save(tzoo.load(teachers / "classification"), tmp_path / "teacher")
    run, out = taught(data, teachers, "classification", "tinybert", changes), tmp_path / "broken"
    result = train(run, tmp_path / "whole")
    train_until(3, run, out)
    (file,) = out.glob("checkpoints/*/*.safetensors")
    with safe_open(file, "pt") as stored:
        held = {name.removeprefix("model/") for name in stored.keys() if name[:6] == "model/"}  # noqa: SIM118
    train(run, out)
    assert_same_run(out, tmp_path / "whole")
    plain = prepare(tiny(data, "classification", model__dim=8)).outline.state_dict().keys()
    assert weights(out).keys() == plain
    assert {name.rsplit(".", 2)[0] for name in held - plain} == {"scaffold.projections"}
    curve = [row["train/loss"] for row in log(out)]
    assert min(curve[:4]) > 3 * max(curve[4:])  # the second phase
    (tmp_path / "teacher").rename(tmp_path / "gone")
    assert result.model.task["type"] == "classification"
    assert tzoo.evaluate(out)["val/loss"] == pytest.approx(result.metrics["val/loss"])


def test_a_student_learns_from_a_teacher_that_stays_as_it_was(data, teachers):
    setup = prepare(taught(data, teachers, "causal_lm"))
    student, batch = setup.build_model(), first_batch(setup)
    optimizer, curve = torch.optim.Adam(student.parameters(), 0.02), []
    for _ in range(30):
        curve.append(setup.run.task.loss(student.train(), batch, None))
        optimizer.zero_grad(), curve[-1].backward(), optimizer.step()
    assert curve[-1] < curve[0] / 2
    teacher = student.scaffold.teacher.model
    assert not any(module.training for module in teacher.modules())
    saved = tzoo.load(teachers / "causal_lm").state_dict()
    torch.testing.assert_close(teacher.state_dict(), saved, rtol=0, atol=0)


@pytest.mark.parametrize("task", ["classification", "seq2seq", "images"])
def test_a_cache_gives_the_same_loss_and_spares_the_teacher(data, teachers, task, monkeypatch):
    def loss(cache, done):
        setup = prepare(taught(data, teachers, task, "tinybert", {"task.cache": cache}))
        return setup.run.task.at(done).loss(setup.build_model(), first_batch(setup), None).item()

    expected = [loss(False, done) for done in (0, 0.9)]
    first = loss(True, 0)
    monkeypatch.setattr(Teacher, "_compute", None)
    assert [first, loss(True, 0.9)] == pytest.approx(expected, rel=1e-4)


def test_a_changed_teacher_makes_caches_and_trials_stale(data, teachers, tmp_path):
    teacher, found = tzoo.load(teachers / "classification"), []
    changes = {"task.cache": True, "task.teacher": str(tmp_path / "teacher")}
    for _ in range(2):
        teacher.stack.norm.weight.data.neg_()
        tzoo.save(teacher, tmp_path / "teacher")
        setup = prepare(taught(data, teachers, "classification", changes=changes))
        loss = setup.run.task.loss(setup.build_model(), first_batch(setup), None)
        found.append((loss.item(), run_key(RunRecord.of(setup))))
    assert all(before != after for before, after in zip(*found, strict=True))
    alone = prepare(tiny(data, "classification", model__dim=8))
    assert scoring_keys(setup, alone) == scoring_keys(alone, alone)


def test_training_flops_count_the_teacher_and_inference_flops_do_not(data, teachers):
    both = run_cost(prepare(taught(data, teachers, "classification")))
    student, teacher = (
        run_cost(prepare(tiny(data, "classification", **sizes)))
        for sizes in ({"model__dim": 8}, {"model__depth": 4})
    )
    assert both.forward_flops_per_token == student.forward_flops_per_token
    assert both.flops_per_token == student.flops_per_token + teacher.forward_flops_per_token
    alone = taught(data, teachers, "classification", changes={"task.recipe": "alone"})
    assert run_cost(prepare(alone)).flops_per_token == student.flops_per_token


def test_a_hugging_face_checkpoint_teaches(data, teachers, tmp_path):
    bert = {"type": "bert_base", "dim": 12, "heads": 2, "depth": 4}
    bert["head"] = {"type": "classifier", "transform": "tanh"}
    document = tiny(data, "classification").dump()
    tzoo.export(prepare(read_run(document | {"model": bert})).build_model(), tmp_path)
    task = {"type": "distillation", "task": "classification", "teacher": f"hf:{tmp_path}"}
    model, document["data"]["tokenizer"] = {"from": f"hf:{tmp_path}", "depth": 2}, None
    student = tzoo.build(document | {"model": model, "task": task | {"recipe": "distilbert"}})
    theirs = tzoo.load(f"hf:{tmp_path}").stack.blocks[2].state_dict()
    torch.testing.assert_close(student.stack.blocks[1].state_dict(), theirs)


def test_a_quantized_teacher_teaches_but_is_not_copied(data, teachers, tmp_path):
    tzoo.save(tzoo.quantize(tzoo.load(teachers / "causal_lm")), tmp_path)
    found = []
    for changes in ({}, {"task.teacher": str(tmp_path)}):
        setup = prepare(taught(data, teachers, "causal_lm", changes=changes))
        with torch.autocast("cpu", torch.bfloat16):
            found.append(setup.run.task.loss(setup.build_model(), first_batch(setup), None).item())
    assert found[1] == pytest.approx(found[0], rel=0.05)
    with pytest.raises(TzooError, match="is quantized"):
        prepare(taught(data, teachers, "causal_lm", "distilbert", changes))


def test_a_trained_student_with_another_vocabulary_is_refused(data, teachers, tmp_path):
    tzoo.save(prepare(tiny(data, data__tokenizer="byte")).build_model(), tmp_path)
    changes = {"model.from": str(tmp_path), "data.tokenizer": None}
    with pytest.raises(TzooError, match="vocabulary differs"):
        prepare(taught(data, teachers, "causal_lm", changes=changes))


@pytest.mark.parametrize(
    ("task", "recipe", "changes", "message"),
    [
        ("causal_lm", "soft_targets", {"data.tokenizer": "byte"}, "brings another tokenizer"),
        ("classification", "soft_targets", {"data.label_names.no": "nay"}, "no label 'nay'"),
        ("classification", "soft_targets", {"task.teacher": "regression"}, "labels .* differ"),
        ("classification", "soft_targets", {"task.teacher": "masked_lm"}, "its head is 'lm'"),
        ("causal_lm", "soft_targets", {"task.teacher": "masked_lm"}, "is of type encoder"),
        ("causal_lm", "soft_targets", {"task.teacher": "nowhere"}, "task.teacher: .* no such"),
        ("masked_lm", "soft_targets", {"task.cache": True}, "differ each time"),
        ("classification", "distilbert", NARROW, "copy_layers=false"),
        ("classification", "distilbert", {"task.recipe.layers": [0, 4]}, "from 0 to 3"),
        ("classification", "distilbert", {"model.from": "regression"}, "would replace"),
        ("classification", "tinybert", {"model.heads": 1}, "head by head"),
        ("classification", "tinybert", {"model.attention": "linear"}, "has no stack.0.attention"),
        ("images", "tinybert", {"model.patch_size": 2}, "other tokens"),
        ("images", "soft_targets", {"task.recipe.soft": 0}, "nothing is learnt"),
    ],
)
def test_a_misfit_is_refused_before_training(data, teachers, task, recipe, changes, message):
    sources = {
        key: str(teachers / it) for key, it in changes.items() if key[-4:] in ("cher", "from")
    }
    with pytest.raises(TzooError, match=message):
        prepare(taught(data, teachers, task, recipe, changes | sources))
