"""Run on two ranks, first by release 0.1 to `write` checkpoints, then by today's code to `resume`.

Each ends by storing the final weights of every case, in `write.pt` or `resume.pt`.
"""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import tzoo

STOPPER = {"type": "EarlyStopping", "monitor": "val/loss", "min_delta": 10, "patience": 2}
RUNS = {
    "fsdp": {"strategy": "fsdp", "optimizer": "muon"},
    "lora-stopped": {"lora": True, "callbacks": [STOPPER]},
    "swa": {"callbacks": [{"type": "StochasticWeightAveraging", "swa_lrs": 0.1}]},
}


def run(data, **train):
    files = {split: str(data / f"{split}.txt") for split in ("train", "val")}
    return {
        "model": {"type": "decoder", "dim": 14, "depth": 2, "heads": 1, "dropout": 0.1},
        "task": "causal_lm",
        "data": {"type": "text", "length": 16, "tokenizer": "char", **files},
        "train": {"steps": 8, "batch_size": 6, "precision": "32-true", "eval_every": 2, **train},
    }


def interrupt(trainer, *_):
    if trainer.global_step == 3:
        signal.raise_signal(signal.SIGTERM)


def with_train(data, name, writes):
    config = run(data, accelerator="cpu", **RUNS[name])
    if writes:
        with suppress(SystemExit):
            tzoo.train(config, name, callbacks=[LambdaCallback(on_train_batch_end=interrupt)])
    return tzoo.train(config, f"whole-{name}" if writes else name).model.state_dict()


def with_a_trainer(data, name, writes):
    module, datamodule = tzoo.build_lightning(run(data, optimizer="muon") | {"format": 1})
    saving = [ModelCheckpoint(name, "{step}", every_n_train_steps=5)] * writes
    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ModelParallelStrategy(2, 1) if name == "sharded" else "ddp",
        callbacks=[EMAWeightAveraging(decay=0.5)] * (name == "averaged") + saving,
        enable_checkpointing=writes,
        logger=False,
    ).fit(module, datamodule, ckpt_path=None if writes else f"{name}/step=5.ckpt")
    state = module.model.state_dict()
    return {key: it.full_tensor() if name == "sharded" else it for key, it in state.items()}


if __name__ == "__main__":
    role, data = sys.argv[1], Path(sys.argv[2])
    found = {name: with_train(data, name, role == "write") for name in RUNS}
    for name in ("plain", "sharded", "averaged"):
        found[name] = with_a_trainer(data, name, role == "write")
    if torch.distributed.get_rank() == 0:
        torch.save(found, f"{role}.pt")
