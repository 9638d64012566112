"""How fast a run trains, from its first steps alone. Nothing is validated or saved."""

from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from tzoo.training.callbacks import make_callbacks
from tzoo.training.choices import Choices, pick_device
from tzoo.training.datamodule import RunDataModule
from tzoo.training.lightning import RunModule
from tzoo.training.setup import Setup

WARM_UP_STEPS, LEAST_STEPS, SECONDS = 5, 20, 2.0


class _Stopwatch(pl.Callback):
    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, *_: Any) -> None:
        progress = module.progress
        # A run that ends sooner keeps the usual rule, which leaves out only its first step.
        if progress.step == WARM_UP_STEPS and not progress.finished(module.prepared):
            progress.cold_tokens, progress.cold_seconds = progress.tokens, progress.seconds
        if progress.step >= LEAST_STEPS and progress.seconds - progress.cold_seconds >= SECONDS:
            trainer.should_stop = True


def tokens_per_second(setup: Setup, choices: Choices) -> float:
    """On one device, with the precision and compilation that the whole run had."""
    device, (_, average) = pick_device(setup.run.train), make_callbacks(setup)
    module = RunModule(setup, choices.compile, average)
    module.logs_to_lightning = False
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=1,
        strategy=SingleDeviceStrategy(device),
        plugins=[LightningEnvironment()],
        precision=choices.precision,  # type: ignore[arg-type]
        max_epochs=1,
        limit_val_batches=0,
        callbacks=[_Stopwatch()],
        barebones=True,
    )
    trainer.fit(module, datamodule=RunDataModule(setup))
    return module.progress.tokens_per_second
