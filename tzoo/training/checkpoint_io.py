"""Lets Lightning save and resume a run's checkpoints, through `ckpt_path`.

Lightning numbers an optimizer's parameters, and counts micro-batches. Both depend on the strategy
and the accumulation, so a checkpoint stores parameters by name and progress as a step.
"""

from collections import defaultdict
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from tzoo.models.base import Model
from tzoo.training import ranks
from tzoo.training.budget import Progress
from tzoo.training.checkpoints import Checkpoints, weights_of
from tzoo.training.lightning import RunModule

# Sections of a checkpoint that hold, for each parameter, a mapping of tensors and numbers.
_PER_PARAMETER = ("optimizer", "average")
_REBUILT = ("state_dict", "optimizer_states", "average", "loops", "progress")


class RunCheckpointIO(TorchCheckpointIO):
    """Other paths than the run's, such as those of a `ModelCheckpoint`, get Lightning's files."""

    def __init__(self, checkpoints: Checkpoints, module: RunModule) -> None:
        super().__init__()
        self.checkpoints, self.module = checkpoints, module

    def owns(self, path: str | Path) -> bool:
        return self.checkpoints.step_of(path) is not None

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if not self.owns(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        state, names = checkpoint["state_dict"], self._optimized()
        tensors = {f"model/{name}": state[f"model.{name}"] for name in weights_of(self._model)}
        sections = {
            "optimizer": {
                names[key] if isinstance(key, int) else key.removeprefix("model."): values
                for key, values in checkpoint["optimizer_states"][0].get("state", {}).items()
            },
            "average": checkpoint.get("average", {}),
        }
        numbers: dict[str, Any] = {}
        for section, parameters in sections.items():
            for name, values in parameters.items():
                for key, value in values.items():
                    (tensors if torch.is_tensor(value) else numbers)[f"{section}/{name}/{key}"] = (
                        value
                    )
        extras = {
            "trainer": {key: value for key, value in checkpoint.items() if key not in _REBUILT},
            "optimizer": numbers,
            "modules": {key: value for key, value in state.items() if not torch.is_tensor(value)},
        }
        progress = Progress.stored(checkpoint["progress"])
        return self.checkpoints.save(progress, tensors, extras, self._model)

    def load_checkpoint(self, path: Any, *options: Any, **named: Any) -> dict[str, Any]:
        step = self.checkpoints.step_of(path)
        if step is None:
            return super().load_checkpoint(path, *options, **named)
        loaded: dict[str, Any] = {}
        ranks.together(partial(self._load, step, loaded))
        return loaded

    def _load(self, step: int, checkpoint: dict[str, Any]) -> None:
        trainer, (version, extras) = self.module.trainer, self.checkpoints.extras(step)
        sections: dict[str, Any] = {section: defaultdict(dict) for section in _PER_PARAMETER}
        for full_name, value in (self._read_tensors(step) | extras["optimizer"]).items():
            section, name, key = full_name.split("/", 2)
            sections[section][name][key] = value
        places = {name: place for place, name in enumerate(self._optimized())}
        state = {places[name]: values for name, values in sections["optimizer"].items()}
        checkpoint |= (
            _from_format_1(extras["trainer"], trainer) if version == 1 else extras["trainer"]
        )
        checkpoint |= {
            "state_dict": self.module.state_dict() | extras.get("modules", {}),
            "optimizer_states": [trainer.optimizers[0].state_dict() | {"state": state}],
            "average": dict(sections["average"]),
            "loops": {"fit_loop": _loop_state(step, trainer.accumulate_grad_batches)},
            "progress": asdict(self.checkpoints.progress(step).under(self.module.prepared)),
        }

    def _read_tensors(self, step: int) -> dict[str, torch.Tensor]:
        """Fills the model in place, and returns the other tensors, sharded as their parameters."""
        weights, others = weights_of(self._model), {}
        with self.checkpoints.opened(step, self._model) as stored:
            for name, outline in stored.outlines.items():
                if name.startswith(_PER_PARAMETER):
                    parameter = weights[name.split("/")[1]]
                    others[name] = (
                        torch.empty_like(parameter, dtype=outline.dtype)
                        if outline.shape == parameter.shape
                        else torch.empty_like(outline, device="cpu")
                    )
            stored.fill({f"model/{name}": tensor for name, tensor in weights.items()} | others)
        return others

    @property
    def _model(self) -> Model:
        return self.module.model

    def _optimized(self) -> list[str]:
        """The names of the optimizer's parameters, in the order in which torch numbers them."""
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        groups = self.module.trainer.optimizers[0].param_groups
        return [names[parameter] for group in groups for parameter in group["params"]]


def _loop_state(step: int, accumulate: int) -> dict[str, Any]:
    """Lightning's counters after `step` steps. Loggers and the validation interval go by them."""

    def counted(count: int, *stages: str) -> dict[str, Any]:
        counts = dict.fromkeys(("ready", "completed", *stages), count)
        return {"total": counts, "current": counts}

    passes = counted(step * accumulate, "started", "processed") | {"is_last_batch": False}
    optimizer = {"step": counted(step), "zero_grad": counted(step, "started")}
    return {
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": passes,
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
    }


def _from_format_1(states: dict[str, Any], trainer: pl.Trainer) -> dict[str, Any]:
    """Format 1 kept only the states of the callbacks and of the loss scaler."""
    scaler = states.pop(f"precision {trainer.precision}", None)
    return {
        "pytorch-lightning_version": pl.__version__,
        "callbacks": {key: state for key, state in states.items() if state},
        "lr_schedulers": [],  # the schedule follows from the run's progress
        **({type(trainer.precision_plugin).__qualname__: scaler} if scaler else {}),
    }
