"""A run's schedule as a torch scheduler."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class BudgetLR(LRScheduler):
    """Sets each rate to its peak times `factor()`, which follows the run's progress.

    It counts nothing itself, since a budget of tokens or seconds has no fixed number of steps.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[], float]) -> None:
        self.factor = factor
        super().__init__(optimizer)
        for group in optimizer.param_groups:
            del group["initial_lr"]  # a sharded checkpoint loads only into groups with its own keys

    def get_lr(self) -> list[Any]:
        factor = self.factor()
        return [peak * factor for peak in self.base_lrs]

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr

    def state_dict(self) -> dict[str, Any]:
        return {"base_lrs": self.base_lrs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base_lrs = state_dict.get("base_lrs", self.base_lrs)
        self.step()
