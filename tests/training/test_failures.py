"""What goes wrong ends the run promptly, says why, and leaves the last checkpoint whole."""

import os
import pickle
import resource
import signal
import sys

import pytest
import torch

from tests.training.processes import Child, start_job
from tests.training.runs import After, assert_same_run, log, tiny, train, train_until
from tzoo.core.errors import TzooError
from tzoo.training.failures import Diverged
from tzoo.training.lightning import build_lightning
from tzoo.training.memory import host_limit, refuse_if_too_big
from tzoo.training.scoring import Scorer
from tzoo.training.setup import Setup, prepare


@pytest.fixture(scope="module")
def run(data):
    return tiny(data, model__dropout=0.1, checkpoint_every=2)


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    return train(run, tmp_path_factory.mktemp("unbroken")).folder


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def assert_recovers(run, out, unbroken):
    assert saved(out) == ["step-00000002", "step-00000004"]
    train(run, out)
    assert_same_run(out, unbroken)


def fill_disk(_):
    """Writes past 2 KB now fail part way, as they do when a disk fills."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048))


def block_log(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))


@pytest.mark.parametrize(
    ("fault", "message"),
    [(fill_disk, "step-00000006: cannot save the checkpoint"), (block_log, "csv: cannot write")],
)
def test_a_full_disk(fault, message, run, tmp_path, unbroken):
    error = Child(train, run, tmp_path, After(5, fault)).outcome()
    assert isinstance(error, TzooError) and message in str(error)
    assert_recovers(run, tmp_path, unbroken)


def test_a_full_disk_under_one_rank_stops_all(data, tmp_path):
    run = tiny(data, checkpoint_every=2, strategy="fsdp")
    for child in start_job(2, train, run, tmp_path, After(5, fill_disk, rank=1)):
        assert "cannot save the checkpoint" in str(child.outcome())
    assert saved(tmp_path) == ["step-00000002", "step-00000004"]


def test_a_refused_write_is_not_swallowed(run, tmp_path, unbroken, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    lock_out = After(5, lambda _: monkeypatch.setattr("safetensors.torch.save", refuse))
    with pytest.raises(TzooError, match="cannot save the checkpoint: Permission denied"):
        train(run, tmp_path, lock_out)
    monkeypatch.undo()
    assert_recovers(run, tmp_path, unbroken)


@pytest.mark.parametrize("name", ["*.safetensors", "state.json", "extras.pt"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_checkpoint(name, share, run, tmp_path, unbroken):
    train_until(5, run, tmp_path)
    damaged = tmp_path / "checkpoints" / "step-00000005"
    (file,) = damaged.glob(name)
    os.truncate(file, int(share * file.stat().st_size))
    with pytest.raises(TzooError, match=r"step-00000005: .*truncated.*resume from step 4"):
        train(run, tmp_path)
    damaged.rename(tmp_path / "damaged")
    train(run, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_checkpoint_that_lacks_a_file(run, tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr("tzoo.training.tensor_files._LEAST_BYTES", 10_000)
    train_until(5, run, tmp_path)
    files = sorted((tmp_path / "checkpoints" / "step-00000005").glob("*.safetensors"))
    assert len(files) > 2
    aside = files[-1].rename(tmp_path / "aside")
    with pytest.raises(TzooError, match=f"{files[-1].name} is missing"):
        train(run, tmp_path)
    aside.rename(files[-1])
    train(run, tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_checkpoint_never_runs_code(run, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    train_until(2, run, tmp_path)
    (tmp_path / "checkpoints" / "step-00000002" / ".metadata").write_bytes(pickle.dumps(Payload()))
    train_until(4, run, tmp_path)  # which is where torch.distributed.checkpoint keeps a pickle
    torch.save(Payload(), tmp_path / "checkpoints" / "step-00000004" / "extras.pt")
    with pytest.raises(TzooError, match="damaged"):
        train(run, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_non_finite_loss(run, tmp_path, unbroken):
    def poison(module):
        next(module.model.parameters()).data.fill_(float("nan"))

    with pytest.raises(Diverged, match=r"step 6: .*non-finite"):
        train(run, tmp_path, After(5, poison))
    assert len(log(tmp_path)) == 5
    assert_recovers(run, tmp_path, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse or swap by themselves")
def test_running_out_of_memory_is_an_error_before_the_system_kills(run, tmp_path, unbroken):
    def overreach(_):
        # Untouched pages, each of which the system would grant on its own.
        return [torch.empty(host_limit() // 4, dtype=torch.uint8) for _ in range(400)]

    limit = resource.getrlimit(resource.RLIMIT_DATA)
    with pytest.raises(TzooError, match=r"out of memory.*train\.accumulate"):
        train(run, tmp_path, After(5, overreach))
    assert resource.getrlimit(resource.RLIMIT_DATA) == limit
    assert_recovers(run, tmp_path, unbroken)


def test_a_failure_in_the_final_generation_loses_no_training(data, tmp_path, monkeypatch):
    def exhausted(scorer, micro_batch, add=Scorer.add):
        if scorer.final:
            raise MemoryError
        add(scorer, micro_batch)

    with monkeypatch.context() as patch, pytest.raises(TzooError, match="out of memory"):
        patch.setattr(Scorer, "add", exhausted)
        train(tiny(data, "seq2seq"), tmp_path)
    assert saved(tmp_path) == ["step-00000008"]
    assert "test/bleu" in train(tiny(data, "seq2seq"), tmp_path).metrics


def test_a_checkpoint_of_a_block_that_has_since_changed(run, tmp_path, monkeypatch):
    train_until(2, run, tmp_path)
    build = Setup.build_model

    def with_another_weight(setup):
        model = build(setup)
        model.gain = torch.nn.Parameter(torch.ones(1))
        return model

    monkeypatch.setattr(Setup, "build_model", with_another_weight)
    with pytest.raises(TzooError, match="does not fit the model at model/gain"):
        train(run, tmp_path)


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_the_survivors_of_a_killed_rank_say_so(run, tmp_path):
    survivor, killed = start_job(2, train, run, tmp_path, After(5, die, rank=1))
    assert "lost contact with another rank" in str(survivor.outcome())
    assert killed.outcome() is None
    assert saved(tmp_path) == ["step-00000002", "step-00000004"]


def test_a_model_that_cannot_fit_is_refused_before_allocation(data, tmp_path):
    huge = tiny(data, model__dim=2**17, model__depth=8)
    with pytest.raises(TzooError, match=r"parameters need [\d,.]+ GiB .* optimizer state"):
        train(huge, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(TzooError, match="parameters need"):
        build_lightning(huge)


def test_the_refusal_counts_gradients_and_optimizer_state(data, monkeypatch):
    weights = sum(p.nbytes for p in build_lightning(tiny(data))[0].parameters())
    monkeypatch.setattr("tzoo.training.memory.host_limit", lambda: 3.5 * weights)
    adamw, cpu = prepare(tiny(data)), torch.device("cpu")
    with pytest.raises(TzooError, match="parameters need"):
        refuse_if_too_big(adamw, cpu, trains=True)
    refuse_if_too_big(adamw, cpu, trains=False)
    refuse_if_too_big(prepare(tiny(data, optimizer="sgd")), cpu, trains=True)
    refuse_if_too_big(prepare(tiny(data, strategy="fsdp")), cpu, trains=True, ranks=2)
