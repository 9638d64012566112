"""A running average of the trained weights, which is what is validated and saved.

Each rank averages the shards that it holds, in at least float32. Frozen weights and buffers are
those of the model itself.
"""

from abc import ABC, abstractmethod
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tzoo.ops import shards

# For each parameter of a checkpoint: its `raw` weights, the `count` of updates, and the `exact`
# average if the parameter's own type would round it.
Stored = dict[str, dict[str, Any]]


class WeightAverage(ABC):
    def __init__(self) -> None:
        self.count = 0
        """Updates so far. Until the first, the model's own weights stand for the average."""
        self._restored: dict[str, Tensor] = {}
        self._raw: list[Tensor] = []

    @abstractmethod
    def _allocate(self, trainer: Trainer) -> list[Tensor]:
        """A tensor like each of `_current`, for `update` to average into."""

    @abstractmethod
    def update(self, trainer: Trainer) -> None:
        """Takes in the weights after an optimizer step."""

    @torch.no_grad()
    def start(self, model: nn.Module, trainer: Trainer) -> None:
        self._model = model
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.count = self.count if self._restored else 0
        self._averages = self._allocate(trainer)
        for (name, parameter), average in zip(
            self._parameters.items(), self._averages, strict=True
        ):
            if name in self._restored:
                average.copy_(shards.own_part(parameter, self._restored.pop(name)))

    @torch.no_grad()
    def swap_in(self) -> None:
        """Puts the average into the model, until `swap_out`."""
        if self.count:
            weights = [shards.local(parameter) for parameter in self._parameters.values()]
            self._raw = [weight.clone() for weight in weights]
            for weight, average in zip(weights, self._averages, strict=True):
                weight.copy_(average)

    @torch.no_grad()
    def swap_out(self) -> None:
        for parameter, raw in zip(self._parameters.values(), self._raw, strict=False):
            shards.local(parameter).copy_(raw)
        self._raw = []

    def keep(self) -> None:
        """Leaves the average in the model, and frees what only training needed."""
        self.swap_in()
        self.count, self._raw, self._averages = 0, [], []

    @torch.no_grad()
    def save(self, checkpoint: dict[str, Any], gather: bool) -> None:
        """As in Lightning's own averaging, the checkpoint's `state_dict` becomes the average."""
        if not self.count:
            return
        stored: Stored = {}
        averaged = {}
        for (name, raw), local in zip(self._parameters.items(), self._averages, strict=True):
            average = shards.from_part(raw, local)
            tensors = {"raw": raw.detach()} | (
                {} if local.dtype == raw.dtype else {"exact": average}
            )
            if gather:
                tensors = {key: shards.whole(tensor).cpu() for key, tensor in tensors.items()}
            stored[name], averaged[raw] = tensors | {"count": self.count}, average.to(raw.dtype)
        state = checkpoint["state_dict"]
        for name, parameter in self._model.named_parameters("model", remove_duplicate=False):
            if parameter in averaged and name in state:
                whole = not shards.is_sharded(state[name])
                state[name] = shards.whole(averaged[parameter]) if whole else averaged[parameter]
        checkpoint["average"] = stored

    def restore(self, stored: Stored, state: dict[str, Tensor]) -> None:
        """Notes a checkpoint's average, from the model's `state` as it was saved, for `start`."""
        for name, values in stored.items():
            self._restored[name] = values.get("exact", state[f"model.{name}"]).clone()
            self.count = values["count"]

    @torch.no_grad()
    def _current(self) -> list[Tensor]:
        weights = (shards.local(parameter).detach() for parameter in self._parameters.values())
        return [weight.to(torch.promote_types(weight.dtype, torch.float32)) for weight in weights]


@torch.no_grad()
def restore_raw_weights(stored: Stored, state: dict[str, Tensor], model: nn.Module) -> None:
    """Puts the weights that training goes on from back into a checkpoint's `state`."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if values := stored.get(first[parameter]):
            target = state[f"model.{name}"]
            shards.local(target).copy_(shards.own_part(target, values["raw"]))


class Ema(WeightAverage):
    """An exponential average. Early on it spans about the last tenth of the steps so far."""

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay

    def _allocate(self, trainer: Trainer) -> list[Tensor]:
        return [weight.clone() for weight in self._current()]

    def update(self, trainer: Trainer) -> None:
        # At its full decay from the start, a short run would end near its initial weights.
        decay = min(self.decay, self.count / (self.count + 9))
        get_ema_multi_avg_fn(decay)(self._averages, self._current(), self.count)
        self.count += 1


class CallbackAverage(WeightAverage):
    """The average that one of Lightning's `WeightAveraging` callbacks defines.

    The callback sees a plain module of this rank's shards, since it cannot handle a sharded model,
    and would round the average of a bfloat16 one.
    """

    def __init__(self, callback: WeightAveraging) -> None:
        super().__init__()
        self.callback = callback

    def _allocate(self, trainer: Trainer) -> list[Tensor]:
        self._shards = LightningModule().to(trainer.strategy.root_device)
        for index, weight in enumerate(self._current()):
            self._shards.register_parameter(str(index), nn.Parameter(weight, requires_grad=False))
        self.callback.setup(trainer, self._shards, "fit")
        self.callback.load_state_dict({"latest_update_step": trainer.global_step})
        # The callback puts its live tensors into a checkpoint, not copies, which exposes them.
        exposed: dict[str, Any] = {"state_dict": {}}
        self.callback.on_save_checkpoint(trainer, self._shards, exposed)
        self._count = exposed["averaging_state"]["n_averaged"].fill_(self.count)
        return list(exposed["state_dict"].values())

    def update(self, trainer: Trainer) -> None:
        for shown, weight in zip(self._shards.parameters(), self._current(), strict=True):
            shown.data = weight
        self.callback.on_train_batch_end(trainer, self._shards, None, None, trainer.global_step)
        self.count = int(self._count)
