"""What the simulated device shows about waiting, asked of a real card by torch's own detector."""

import pytest
import torch
from lightning.pytorch import Callback

from tests.training.runs import TASKS, log, tiny, train

pytestmark = pytest.mark.gpu


class NoWaiting(Callback):
    """After the first step, a wait in a forward or backward pass raises."""

    def on_train_batch_start(self, trainer, module, *_):
        torch.cuda.set_sync_debug_mode("error" if module.progress.step else "default")

    def on_after_backward(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_after_backward


@pytest.mark.parametrize("task", TASKS)
def test_a_pass_never_waits_and_gives_the_loss_of_a_cpu(task, data, tmp_path):
    shared = {"model__dim": 32, "steps": 3} | ({"data__augment": True} if task == "images" else {})
    on_gpu = tiny(data, task, **shared, accelerator="cuda", devices=1, precision="auto", workers=1)
    train(on_gpu, tmp_path / "gpu", NoWaiting())
    train(tiny(data, task, **shared), tmp_path / "cpu")
    ours, expected = ([row["train/loss"] for row in log(tmp_path / it)] for it in ("gpu", "cpu"))
    assert ours == pytest.approx(expected, rel=0.03)
